"""The commands and snippets of the README and the docs. Whole scripts are run in `test_docs.py`."""

import inspect
import json
import re
import shlex
import subprocess
from functools import cache

import pytest
import tomlkit
import typer
from commands import types
from manual import PAGES as ALL_PAGES
from manual import ROOT, snippets
from people import SCRIPT

from evolve.cli.app import app
from evolve.cli.flags import collect_settings
from evolve.config import EvolveConfig
from evolve.config_sources import read_saved_settings
from evolve.scorers import blueprints

WITH_THEIR_OWN_TESTS = ("docs/how-to/plans.md", "docs/how-to/teams.md", "docs/how-to/agents.md")
GENERATED = ("docs/reference/commands.md",)
PAGES = [page for page in ALL_PAGES if page not in WITH_THEIR_OWN_TESTS + GENERATED]
ONLY_PARSED = {
    r"--model |--iterations 30|^design |evolve_sorting|--blueprint prompt": "needs a model",
    r"--executor (ray|modal)|--modal-gpu": "needs a cluster or an account",
    r"^(serve|mcp|github)\b": "stays up, or needs GitHub",
    r"^optimize |^eval --against latest$": "times code for many seconds, which `test_optimize.py` pays for",
    r"^(guide|pause|continue|stop)\b": "needs a live run, as in `test_steering.py`",
    r"pkg.bench|^(design|optimize|eval|run|token|db|db delete)$": "is a mention, with no files or arguments of its own",
    r"knapsack.py": "is the tutorial's script, which `test_docs.py` runs with fewer iterations",
    r"^(run|eval) (\S*/|FOLDER)": "needs another tool's task, as in `scorers/task_folder`",
    r"--command ": "needs a benchmark's files, as in `scorers/command`",
    r"^doctor|short_or_good": "is run in `test_plugins.py`, with the plugins installed",
}
"""Of other programs' commands, the shell's syntax is checked, and the names that they take from this repository."""

DISTANCE = "EXPECTED = 7\n\n\ndef distance(value):\n    return abs(value - EXPECTED)"
SEVEN = """\
from evolve.proposers import Proposal, Proposer

class Seven(Proposer):
    async def propose(self, request):
        return Proposal(code="def answer():\\n    return 7")
"""


def text_of(page):
    return (ROOT / page).read_text(encoding="utf-8")


def words_of(line):
    """What follows `evolve`. `--evolve` takes the flags of `evolve run`, which needs no process of its own."""
    line = re.sub(r"^python (?:-m )?(\S+) +--evolve", r"evolve run \1", line)
    found = re.search(r"(?:^|\$\(|exec (?:-T )?evolve )evolve ([^)]*)", line)
    return found and shlex.split(found[1], comments=True)


def fenced_commands(page):
    lines = "".join(snippets(page, "sh")).replace("\\\n", "").splitlines()
    return [words for line in lines if (words := words_of(line))]


def inline_commands(page):
    """Without their optional parts, and with a value for each placeholder that the parser checks."""
    spans = re.findall(r"`((?:evolve|python) [^`\n]*)`", text_of(page))
    lines = (re.sub(r" \[.*?]", "", span).replace("ROLE", "viewer") for span in spans)
    return [words for line in lines if (words := words_of(line))]


def is_only_parsed(words):
    return any(re.search(pattern, " ".join(words)) for pattern in ONLY_PARSED)


@cache
def parser():
    return typer.main.get_command(app)


def parse(words, *, may_be_a_mention=False):
    command, rest = parser(), list(words)
    while rest and hasattr(command, "commands"):
        command = command.commands[rest.pop(0)]
    if rest or not may_be_a_mention:
        flags = command.make_context("evolve", rest).params
        settings = collect_settings(
            {key: list(value) if type(value) is tuple else value for key, value in flags.items()}
        )
        if "short_or_good" not in words:
            EvolveConfig(read_saved_settings(settings.folder), [settings])


@pytest.fixture
def earlier_run(user, monkeypatch):
    """A project with the files that the pages name, and the id of a run of it that found a gain."""
    script = SCRIPT.replace('{"fitness"', '{"accuracy": answer(), "calls": 1, "fitness"')
    script = script.replace("def distance(value):\n    return abs(value - 7)", DISTANCE)
    for path, content in {"main.py": script, "bench.py": script, "seven.py": SEVEN, "grader.py": ""}.items():
        user.write(content, path)
    user.write("def answer():\n    return 3\n", "ideas/heap.py")
    for name, value in {"PROPOSER": "seven:Seven", "ITERATIONS": "1", "WORKERS": "1"}.items():
        monkeypatch.setenv(f"EVOLVE_{name}", value)
    return user.run().run


@pytest.mark.parametrize("page", PAGES)
def test_every_command_and_snippet_parses(user, page):
    for words in fenced_commands(page):
        parse(words)
    for words in inline_commands(page):
        parse(words, may_be_a_mention=True)
    if shell := "".join(snippets(page, "sh")):
        subprocess.run(["bash", "-n"], input=shell, encoding="utf-8", check=True)
    for code in snippets(page):
        compile(code, page, "exec")
    for settings in map(json.loads, snippets(page, "json")):
        assert EvolveConfig(**settings).model_fields_set >= settings.keys()


def test_every_make_target_extra_and_script_that_is_named_exists():
    text = "".join(map(text_of, PAGES))
    targets = re.findall(r"^([\w-]+):", text_of("Makefile"), re.MULTILINE)
    extras = tomlkit.parse(text_of("pyproject.toml"))["project"]["optional-dependencies"]
    assert set(re.findall(r"(?:^|`)make ([\w-]+)(?:`|$| +#)", text, re.MULTILINE)) <= set(targets)
    assert set(re.findall(r'pip install "\.\[(\w+)]"', text)) <= set(extras)
    assert all((ROOT / path).is_file() for path in re.findall(r"`python (\w+/\S+\.py)", text))


def test_the_cheap_commands_run(user, earlier_run):
    """In one project, whose script is put back after each `apply`."""
    script = user.read()
    for words in (words for page in PAGES for words in fenced_commands(page) if not is_only_parsed(words)):
        if words[-2:] == ["--against", "a1b2"]:
            types("apply", earlier_run)
        types(*(word.replace("a1b2", earlier_run) for word in words))
        user.write(script)


def test_the_commands_in_the_text_run(earlier_run):
    meanings = {"RUN": earlier_run, "RUN.N": f"{earlier_run}.1", "FILE": "backup.db"}
    commands = {tuple(words): None for page in PAGES for words in inline_commands(page) if not is_only_parsed(words)}
    for words in sorted(commands, key=lambda words: ("delete" in words, words[0] in ("run", "init"), words)):
        types(*(meanings.get(word, word) for word in words))


def test_the_blueprint_of_the_optimize_page_reads(user):
    user.write(snippets("docs/how-to/optimize.md", "toml")[0], "mine.toml")
    assert [stage.name for stage in blueprints.REGISTRY.read(user.folder / "mine.toml").stages] == ["explore", "refine"]


def test_the_small_functions_do_what_their_pages_say():
    names = {}
    exec(snippets("docs/how-to/write-a-script.md")[1] + snippets("docs/how-to/optimize.md")[0], names)
    assert names["combined"](1, 0.01)["fitness"] == 1 and names["dedupe"]([2, 1, 2]) == [2, 1]


def test_the_function_of_the_tutorial_passes_its_test():
    function, test = snippets("docs/tutorials/faster-function.md")
    names = {}
    exec(function + test.replace("from text import dedupe", ""), names)
    names["test_repeats_are_removed"]()
    assert names["dedupe"]([1, 0]) == [1, 0]


def test_the_call_of_the_github_page_fits_the_handler(monkeypatch):
    """Carrying it out needs an account."""
    from evolve.integrations.github import IssueHandler

    class Rehearsal:
        state = comment_url = ""

        def __init__(self, **settings):
            EvolveConfig(**settings)

        async def process_comment(self, *arguments, **keywords):
            inspect.signature(IssueHandler.process_comment).bind(self, *arguments, **keywords)
            return self

    monkeypatch.setattr("evolve.integrations.github.IssueHandler", Rehearsal)
    exec(snippets("docs/how-to/github.md")[0], {})
