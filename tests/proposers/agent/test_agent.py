"""The agent proposer, with small programs in place of coding agents, and with the real Aider."""

import json
import os
import re
import shlex
import sys
import textwrap
from pathlib import Path

import pytest
from commands import types
from manual import ROOT, snippets
from people import KEY, script
from scripted import edit

from evolve.config import EvolveConfig
from evolve.config_sources import Layer, read_saved_settings
from evolve.database import ProgramDatabase
from evolve.database.tally import Tally
from evolve.errors import AgentError, ConfigurationError
from evolve.events import Answered, Unanswered
from evolve.program import Usage
from evolve.proposers.agent import find_agent
from evolve.proposers.agent.command import find_installed_paths
from evolve.proposers.agent.presets import PRESETS
from evolve.proposers.agent.proposer import AgentAnswer
from evolve.proposers.agent.sandbox import AgentFolder
from evolve.proposers.model.left_out import describe_left_out_of_files
from evolve.ranking import Ranking
from evolve.runner.builders.proposer import build_briefing
from evolve.runner.tasks.policy import Operator
from evolve.source.holdout_filter import HoldoutFilter

OWN_KEY = "sk-agent-7d793037a0760186"
PAGE = "docs/how-to/agents.md"
COMMANDS = [shlex.split(line) for block in snippets(PAGE, "sh") for line in block.splitlines()]
OPENING = """\
import json, os, sys, time
from pathlib import Path

def change(old, new):
    Path("main.py").write_text(Path("main.py").read_text().replace(old, new))
"""
RESULT = {"type": "result", "subtype": "success", "is_error": False, "result": "Aim at seven."}
CLAUDE = {
    **RESULT,
    "total_cost_usd": 1.25,
    "usage": {"input_tokens": 1, "output_tokens": 1},
    "modelUsage": {"a": {"inputTokens": 10, "cacheReadInputTokens": 90, "outputTokens": 5}, "b": {"outputTokens": 2}},
}
CODEX = [
    {"type": "turn.started"},
    {"type": "item.completed", "item": {"id": "item_0", "type": "agent_message", "text": "Aim at seven."}},
    {"type": "turn.completed", "usage": {"input_tokens": 499_000, "cached_input_tokens": 9, "output_tokens": 1000}},
]


@pytest.fixture
def install(tmp_path, monkeypatch):
    """Put a small program on PATH, in an agent's place."""
    folder = tmp_path / "bin"
    folder.mkdir()
    monkeypatch.setenv("PATH", f"{folder}{os.pathsep}{os.environ['PATH']}")

    def install(body, name="fake-agent"):
        (folder / name).write_text(f"#!{sys.executable}\n{OPENING}\n{textwrap.dedent(body)}\n")
        (folder / name).chmod(0o755)
        return name

    return install


def from_the_manual(start):
    """Return the settings that one of the commands in the manual gives."""
    [flags] = [words[3:] for words in COMMANDS if words[4].startswith(start)]
    return {flag[2:].replace("-", "_"): value for flag, value in zip(flags[::2], flags[1::2], strict=True)}


def exchange(user):
    database = ProgramDatabase(user.folder / ".evolve" / "evolve.db")
    try:
        return database.exchanges(f"{database.run}.1")[0]
    finally:
        database.storage.close()


def test_the_real_aider_proposes(user, model, monkeypatch, tmp_path):
    model.script("Aim at seven.\n\n" + edit("    return 1", "    return 7"))
    price = {"litellm_provider": "openai", "mode": "chat", "input_cost_per_token": 1e-3, "output_cost_per_token": 2e-3}
    (tmp_path / "prices.json").write_text(
        json.dumps(dict.fromkeys(("gpt-5.2", "gpt-5-nano"), price))
    )  # Or it fetches them.
    for name, value in {"OPENAI_API_KEY": OWN_KEY, "https_proxy": model.url, "no_proxy": "127.0.0.1"}.items():
        monkeypatch.setenv(name, value)
    settings = from_the_manual("aider")
    settings["agent"] += f" --openai-api-base {model.url} --model-metadata-file {tmp_path / 'prices.json'}"
    result = user.run(**settings)
    assert result.improved and user.candidates()[0].idea == "Aim at seven."
    assert (result.usage.input_tokens, result.usage.output_tokens) == (20, 10) and result.usage.cost_usd > 0
    assert model.authorizations == [f"Bearer {OWN_KEY}"] and "Hit the mark" in model.prompts[0]


@pytest.mark.parametrize(
    "name, printed, last_flags, spent, stop",
    [
        ("claude", [CLAUDE], ["--max-budget-usd", "2.0000"], (100, 7, 1.25), "cost"),
        ("codex", CODEX, ["--model", "gpt-6.2-sol"], (499_000, 1000, None), "tokens"),
    ],
)
def test_what_a_preset_reports_ends_the_run(user, install, monkeypatch, name, printed, last_flags, spent, stop):
    preset = PRESETS[name]
    monkeypatch.setenv(preset.credential, OWN_KEY)
    lines = "\n".join(map(json.dumps, printed))
    body = f"""
        assert "Hit the mark" in sys.stdin.read() and os.environ["{preset.credential}"]
        change("return 1", f"return 7  # {{sys.argv[1:]}}")
        print({lines!r})
    """
    install(body, preset.program)
    result = user.run(9, concurrency=1, **from_the_manual(name))
    usage, first = result.usage, user.candidates()[0]
    assert result.improved and first.idea == "Aim at seven." and str(preset.flags.split() + last_flags) in first.code
    assert (usage.input_tokens, usage.output_tokens, usage.cost_usd) == spent and result.stop_reason == stop
    assert f"`{preset.program} {preset.flags}`" in (ROOT / PAGE).read_text(encoding="utf-8")


def test_cursor_gets_the_prompt_as_one_argument_that_no_shell_has_seen(user, install, monkeypatch):
    monkeypatch.setenv("CURSOR_API_KEY", OWN_KEY)
    words = "Mind `pwd`, $(pwd), '\"; and {prompt_file}."
    edit = "if '--force' in sys.argv: change('return 1', 'return 7')"  # Otherwise it only proposes.
    body = f"assert {words!r} in sys.argv[-1]\n{edit}\nprint({json.dumps(RESULT)!r})"
    install(body, "cursor-agent")
    result = user.run(agent="cursor", instructions=words)
    assert result.improved and result.usage.cost_usd is None


def test_the_manuals_own_agent_works_from_the_terminal(user):
    user.write(snippets(PAGE)[0], "my_agent.py")
    user.write(f"MY_AGENT_KEY={OWN_KEY}", ".env")
    result = json.loads(user.types(*COMMANDS[-1], "--iterations", 1, "--json").stdout.splitlines()[-1])
    assert result["improved"] and result["usage"]["cost_usd"] == 0.01
    assert "Reply\nAim at seven.\n\nChange from the original" in types("show", result["best"]["id"]).stdout


def test_the_agent_sees_no_holdout_and_no_other_key_and_only_targets_come_back(user, install, monkeypatch):
    source = script(
        """
        import math, zlib

        UNSEEN = [314159, zlib]

        @holdout
        def exam():
            return answer() + UNSEEN[0] + len(open("held.txt").read())

        @evolve
        def answer():
            return 1

        def weight():
            return 2
        """,
        "math.prod([answer(), weight()])",
    )
    user.write(source)
    for path in ("held.txt", ".claude/settings.json", "notes.txt"):
        user.write(f"inside {path}", path)
    for name, value in {"OPENROUTER_API_KEY": KEY, "OWN": OWN_KEY, "FOR_SCORING": "passed-to-candidates"}.items():
        monkeypatch.setenv(name, value)
    agent = install("""
        print({path: path.read_text() for path in Path().rglob("*") if path.is_file()}, dict(os.environ))
        change("return 1", "return more()\\n\\ndef more():\\n    return 5")
        change("return 2", "return 200")
    """)
    result = user.run(agent=agent, agent_env="OWN", holdout_paths="held.txt", pass_env="FOR_SCORING")
    assert result.improved and result.best.metrics == {"fitness": 10} and user.read() == source
    seen = exchange(user).reply
    assert "inside notes.txt" in seen and "'OWN': '[hidden]'" in seen and "import math" in seen
    unseen = ("314159", "zlib", "def exam", "held.txt", ".claude", "OPENROUTER", "FOR_SCORING", OWN_KEY)
    assert [text for text in unseen if text in seen] == []


@pytest.mark.parametrize("edited, is_rejected", [("weight", True), ("unused", False)])
def test_an_edit_to_a_file_without_targets_is_rejected_if_the_target_uses_it(user, install, edited, is_rejected):
    user.write(script("import util\n\n@evolve\ndef answer():\n    return 1\n", "answer()"))
    user.write("def weight():\n    return 2\n\ndef unused():\n    return 2\n", "util.py")
    agent = install(f"""
        change("return 1", "return util.weight()")
        Path("util.py").write_text(Path("util.py").read_text().replace("{edited}():", "{edited}():\\n    return 9"))
    """)
    assert user.run(agent=agent).improved is not is_rejected
    assert ("changes `weight` in util.py" in (user.candidates()[0].error or "")) is is_rejected


def test_what_the_holdout_filter_hides_is_neither_in_the_copy_nor_a_context_file(user, tmp_path):
    user.write("{}", "examples.jsonl")
    user.write("7", "answers.txt")
    exam = "# exam wants seven\n\n# Seven again.\n@holdout\ndef exam():\n    return len(open('answers.txt').read())\n"
    user.write(f"from evolve import holdout\n{user.read()}\n# This stays.\n\n{exam}")
    holdout_filter = HoldoutFilter(user.load()[1], [user.folder / "examples.jsonl"])
    copy = AgentFolder(holdout_filter, tmp_path / "copy")
    assert os.listdir(copy.folder) == ["main.py"]
    assert (copy.folder / "main.py").read_text().split()[-3:] == ["#", "This", "stays."]
    with pytest.raises(ConfigurationError, match=r"examples\.jsonl holds held-out data"):
        build_briefing(EvolveConfig(context_files=[str(user.folder / "examples.jsonl")]), holdout_filter, Ranking(), [])


def test_its_credential_never_comes_back(user, install, monkeypatch):
    monkeypatch.setenv("OWN", OWN_KEY)
    agent = install("""
        change("return 1", f"return 7  # {os.environ['OWN']}")
        print(os.environ["OWN"])
    """)
    user.run(agent=agent, agent_env="OWN")
    assert "wrote its credential into main.py" in user.candidates()[0].error
    assert not any(OWN_KEY.encode() in file.read_bytes() for file in user.folder.rglob("*") if file.is_file())


def test_a_resumed_run_does_not_pay_again(user, install, monkeypatch):
    agent = install(f"change('return 1', 'return 7')\nprint({json.dumps(CLAUDE)!r})")
    with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
        patch.setattr(AgentAnswer, "to_proposal", lambda answer: 1 / 0)
        user.run(agent=agent)
    install("sys.exit(1)")
    result = user.run(resume=True)
    assert result.improved and (result.usage.requests, result.usage.cost_usd) == (1, 1.25)


@pytest.mark.parametrize(
    "body, seconds, error",
    [
        ("print('It is fine as it is.')", 900, "changed no file that holds a target. It said: It is fine as it is."),
        ("time.sleep(900)", 0.1, "was stopped after 0.1 s (`agent_timeout`)"),
        ("os.remove('main.py'); os.symlink(sys.argv[0], 'main.py')", 900, "not a source file"),
    ],
)
def test_work_that_brings_nothing_is_rejected_with_its_cause(user, install, body, seconds, error):
    assert not user.run(agent=install(body), agent_timeout=seconds).improved
    assert error in user.candidates()[0].error


def test_the_cost_is_unknown_until_a_request_is_answered():
    tally = Tally()
    tally.add(Unanswered(timed_out=True))
    assert tally.usage == Usage(requests=1, cost_usd=None, estimated=1)
    tally.add(Answered(program="a.1", parent="a.0", model="m", kind="agent", usage=Usage(requests=1, cost_usd=0.5)))
    tally.add(Unanswered(timed_out=True))
    assert tally.usage == Usage(requests=3, cost_usd=1, estimated=2)


@pytest.mark.parametrize("indent", [None, 2, "\t"])
def test_a_report_is_read_among_other_words_however_it_is_indented(indent):
    printed = json.dumps({**CLAUDE, "steps": [{"usage": {}}]}, indent=indent)
    report = PRESETS["claude"].read(f"{{ is no JSON\nHere:\n{printed}\nDone.\n", "")
    assert (report.message, report.usage.cost_usd) == ("Aim at seven.", 1.25)


def test_an_agent_that_keeps_failing_ends_the_run(user, install):
    agent = install("change('return 1', 'return 7')\nsys.exit('Invalid key')")
    with pytest.raises(AgentError, match=r"3 proposals in a row failed.*exited with code 1. Invalid key"):
        user.run(9, agent=agent, concurrency=1)
    assert {program.status for program in user.candidates()} == {"rejected"}


@pytest.mark.parametrize(
    "name, output",
    [
        ("claude", json.dumps({**RESULT, "is_error": True, "result": "No credit", "total_cost_usd": float("nan")})),
        ("codex", json.dumps({"type": "turn.failed", "error": {"message": "No credit"}})),
        ("aider", "Aider v0.86.2\nAdded main.py to the chat.\nNo credit"),
    ],
)
def test_a_failure_is_read_whatever_the_exit_code(name, output):
    report = PRESETS[name].read(output, "")
    assert (report.failed, report.message, report.usage) == (True, "No credit", None)


@pytest.mark.parametrize(
    "settings, message",
    [
        ({"proposer": "agent"}, "no agent is named"),
        ({"agent": "no-such-agent {prompt}"}, "`no-such-agent` was not found on PATH"),
        ({"agent": "python 'open"}, "cannot be split"),
        ({"agent": "claude"}, "needs ANTHROPIC_API_KEY"),
        ({"agent": "aider"}, "Name the variable"),
        ({"agent": "aider", "agent_env": "EVOLVE_API_KEY"}, "a key of its own"),
        ({"agent": "codex", "max_cost": 1}, "`max_cost` cannot be enforced"),
        ({"agent": "claude", "targets": ".aider.conf.yml"}, "could reconfigure the agent"),
    ],
)
def test_a_wrong_setup_is_refused_before_anything_starts(user, install, settings, message):
    install("", "claude")
    user.write("model: other\n", ".aider.conf.yml")
    with pytest.raises(ConfigurationError, match=message):
        user.run(**settings)
    assert not (user.folder / ".evolve").exists()


def test_a_submitted_task_chooses_neither_the_agent_nor_its_command(user, tmp_path):
    asked = {"proposer": "agent", "agent": "python theirs.py", "agent_env": ["HOME"], "agent_timeout": 9999}
    task = [Layer("the task", tmp_path / "task", asked)]
    plain = Operator(saved=read_saved_settings(user.folder), folder=user.folder).settings_for(task)
    assert (plain.proposer, plain.agent) == ("auto", None)
    user.write('{"agent": "python ours.py"}', "evolve.json")
    user.write("", "ours.py")
    config = Operator(saved=read_saved_settings(user.folder), folder=user.folder).settings_for(task)
    agent = find_agent(config, tmp_path / "task")
    assert (agent.template, agent.variables) == ((str(user.folder / "ours.py"),), {})
    assert agent.timeout == EvolveConfig().agent_timeout


def test_an_installation_is_granted_without_the_folders_around_it(tmp_path):
    bundles = {"lib/node_modules/a/cli.js": "lib/node_modules", "share/versions/1/agent": "share/versions/1"}
    for number, (path, bundle) in enumerate(bundles.items()):
        (program := tmp_path / path).parent.mkdir(parents=True)
        program.touch()
        (link := tmp_path / str(number)).symlink_to(program)
        assert set(filter(Path.is_dir, find_installed_paths(link))) == {tmp_path / bundle}


def test_the_idea_names_the_agents_own_changes_that_were_left_out(user):
    held = "@evolve\ndef answer():\n    return 1\n\n@holdout\ndef exam():\n    return answer()"
    user.write(script(held, "answer()") + "\nif __name__ == '__main__':\n    print(exam())\n    main()\n")
    project = user.load()[1]
    shown = HoldoutFilter(project)
    code = {"main.py": shown.document("main.py").text().replace("return 1", "return 7") + "def spare(): pass\n"}
    note = describe_left_out_of_files(shown, project.sources.original(""), code, ["other.py"])
    stored = AgentAnswer(message="Seven.", code=code, left_out=note).to_reply()
    assert re.findall("`(.*?)`", AgentAnswer.from_reply(stored).to_proposal().idea) == ["def spare", "other.py"]
