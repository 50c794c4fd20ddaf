import re

import pytest
from typer.testing import CliRunner

from evolve.cli.app import app
from evolve.config import SECRETS, SETTING_GROUPS


def sections_of(*command):
    output = CliRunner().invoke(app, [*command, "--help"], terminal_width=100).stdout
    return dict(re.findall(r"^(\w.*):\n((?: .*\n)+)", output, re.MULTILINE))


@pytest.mark.parametrize("command", ["run", "optimize"])
def test_each_setting_is_under_its_heading_and_the_common_ones_come_first(command):
    sections = sections_of(command)
    assert list(sections)[:2] == ["Arguments", "Common options"]
    sections["Common settings"] = sections["Common options"]
    for heading, group in SETTING_GROUPS.items():
        flags = re.findall(r"^  --([\w-]+)", sections[heading], re.MULTILINE)
        assert {flag.replace("-", "_") for flag in flags} >= set(group) - set(SECRETS)


def test_the_common_flags_of_a_run_fit_on_one_screen():
    assert len(sections_of("run")["Common options"].splitlines()) <= 16


def test_the_commands_are_listed_by_task():
    sections = sections_of()
    assert "  optimize " in sections["Improve code"] and "  db " in sections["Manage"]
