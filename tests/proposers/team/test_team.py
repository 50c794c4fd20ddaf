"""The team proposer, with its patterns, tools and templates, against a scripted model."""

import json
import logging
import re
import runpy
import shlex
import socket
import sys
import threading
from collections import Counter
from contextlib import closing
from pathlib import Path

import pytest
import uvicorn
from commands import types
from people import KEY, SCRIPT, eventually, script
from scripted import HANG_UP, CutOff, Refusal, answer, fenced, prompt_of

from evolve.config import EvolveConfig
from evolve.config_sources import Layer, SavedSettings
from evolve.database import ProgramDatabase
from evolve.errors import IntegrationError, InvalidConfigError
from evolve.proposers.team import templates
from evolve.runner.tasks.policy import Operator

PAGE = (
    (Path(__file__).parents[3] / "docs" / "how-to" / "teams.md").read_text(encoding="utf-8").partition("\n## Coding")[0]
)
EVERY_TOOL = ["read_file", "search_files", "recall_lessons", "try_draft", "mcp"]


def role_of(request):
    return re.search(r"You are the (\w+) in a team|$", prompt_of(request))[1] or "lessons"


def script_roles(model, **replies):
    """Script the replies of each role, in order. Its last reply is repeated."""
    spoken = Counter()

    def reply(number, request):
        own = replies[role := role_of(request)]
        spoken[role] += 1
        return own[min(spoken[role], len(own)) - 1]

    model.script(reply)


def roles_asked(model):
    return [role_of(request) for request in model.requests]


def call(tool, body="", **arguments):
    return f'<tool name="{tool}">{body or json.dumps(arguments)}</tool>'


def results(model):
    return re.findall(r'<result name="[^"]*">\n(.*?)\n</result>', model.prompts[-1], re.DOTALL)


def alone(user, top="", **keys):
    """Set up a team of one role that has every tool."""
    keys = {"name": "solo", "gives": "code", "instructions": "Do it.", "tools": EVERY_TOOL, **keys}
    role = "\n".join(f"{key} = {json.dumps(value)}" for key, value in keys.items())
    user.write(f'pattern = "sequential"\n{top}\n[[roles]]\n{role}', "solo.toml")
    return "solo.toml"


def drafts(user):
    database = ProgramDatabase(user.folder / ".evolve" / "evolve.db")
    with closing(database.storage):
        return [event for event in database.evaluations(f"{database.run}.1") if event.context == "draft"]


def test_an_executor_follows_a_plan_and_tries_its_draft(user, model):
    script_roles(model, planner=["Aim at seven."], executor=[call("try_draft", answer("1 / 0")), answer(7)])
    result = user.run(team="planner_executor")
    assert result.improved and result.proposer == "team" and result.usage.requests == 3
    assert "## planner\nAim at seven." in model.prompts[1] and "ZeroDivisionError" in results(model)[0]
    assert result.counts.proposed == result.counts.ok == 1 and not result.counts.failed


def test_an_author_revises_until_the_review_reaches_the_threshold(user, model):
    script_roles(model, author=[answer(3), answer(7)], reviewer=[call("try_draft"), "Too low.\nScore: 4", "Score: 8"])
    assert user.run(proposer="team").best.metrics == {"fitness": 0}
    assert roles_asked(model) == ["author", "reviewer", "reviewer", "author", "reviewer"]
    assert "The draft scored fitness = -4. The code to improve scored fitness = -6." in model.prompts[2]
    assert "Too low." in model.prompts[3] and "return 3" in model.prompts[3] and "return 3" not in model.prompts[4]


def test_at_the_turn_limit_the_best_reviewed_draft_is_handed_in(user, model):
    script_roles(model, author=[answer(2), answer(6), answer(3)], reviewer=["Score: 2", "Score: 7", "Score: 3"])
    assert user.run(team="reviewer_retry").best.metrics == {"fitness": -1} and len(model.requests) == 6


def test_a_supervisor_names_each_worker_and_cannot_finish_without_a_draft(user, model):
    orders = ["Next: done", "Who calls it?\n**Next:** analyst", "Next: coder", "Next: tester", "Next: done"]
    script_roles(model, supervisor=orders, analyst=["main does."], coder=[answer(7)], tester=["Score: 5"])
    assert user.run(team="supervisor_workers").improved
    assert [role for role in roles_asked(model) if role != "supervisor"] == ["analyst", "coder", "tester"]
    assert "with one of analyst, coder." in model.prompts[1] and "Who calls it?" in model.prompts[2]


def test_the_last_turns_go_to_a_role_that_writes_code(user, model):
    script_roles(model, supervisor=["Next: analyst"], analyst=["Hm."], coder=[answer(7)])
    assert user.run(team="supervisor_workers").improved and roles_asked(model)[-1] == "coder"


def test_a_fan_out_works_at_once_and_the_last_role_merges(user, model):
    together = threading.Barrier(2, timeout=60)

    def reply(number, request):
        if role_of(request) == "architect":
            return answer(7)
        together.wait()
        return f"Findings of the {role_of(request)}."

    model.script(reply)
    assert user.run(team="research_architect", concurrency=2).improved
    assert re.findall(r"Findings of the (\w+)", "".join(model.prompts)) == ["theorist", "surveyor"]


def test_roles_hand_the_work_to_each_other(user, model):
    reviews = ["Score: 3\nNext: designer", "Score: 9\nNext: coder"]
    script_roles(model, designer=["Go up."], coder=[answer(3), answer(7)], critic=reviews)
    assert user.run(team="handoff_loop").best.metrics == {"fitness": 0}
    assert roles_asked(model) == ["designer", "coder", "critic"] * 2


def test_the_last_turn_is_not_spent_on_notes(user, model):
    script_roles(
        model, designer=["Go up."], coder=[answer(7)], critic=["Score: 3\nNext: designer", "Score: 3\nNext: coder"]
    )
    user.run(team="handoff_loop")
    assert "- designer, who" in model.prompts[2] and "- designer, who" not in model.prompts[5]


def test_an_unusable_answer_is_asked_for_again_with_the_reason(user, model):
    model.script("", CutOff("```python\ndef answer():\n    return 7"), answer("(("), answer(7))
    assert user.run(team=alone(user, "retry.attempts = 4")).improved
    assert all(why in prompt for why, prompt in zip(["empty", "cut off", "not valid"], model.prompts[1:], strict=True))


@pytest.mark.parametrize(("then", "status"), [("skip", "ok"), ("reject", "rejected")])
def test_a_role_that_keeps_failing_is_skipped_or_ends_the_proposal(user, model, then, status):
    shipped = templates.REGISTRY.shipped()["reviewer_retry"].read_text()
    user.write(shipped.replace('then = "skip"', f'then = "{then}"').replace("turns = 6", "turns = 2"), "own.toml")
    script_roles(model, author=[answer(7)], reviewer=["Lovely."])
    user.run(team="own")
    assert [each.status for each in user.candidates()] == [status] and len(model.requests) == 3


def test_a_role_that_only_calls_tools_is_stopped(user, model):
    model.script(call("recall_lessons"))
    user.run(team=alone(user, "retry.attempts = 1", tool_rounds=2))
    assert len(model.requests) == 3 and "no more tools" in model.prompts[2]
    assert "The role solo gave no usable answer" in user.candidates()[0].error


def test_a_role_asks_its_own_model_with_a_prompt_that_fits(user, model):
    user.write("x" * 50_000, "notes.txt")
    model.script(lambda _, request: Refusal(413) if len(prompt_of(request)) > 20_000 else answer(7))
    assert user.run(team=alone(user, model="stronger"), context_files=["notes.txt"]).improved
    assert {request["model"] for request in model.requests} == {"stronger"}


def test_roles_read_and_search_the_project_and_are_told_of_their_mistakes(user, model):
    user.write("".join(f"row {number}\n" for number in range(1, 2001)), "data/rows.txt")
    user.write("SECRET=1", ".env")
    reads = [call("read_file"), call("read_file", "data"), call("read_file", path="data/rows.txt", line=1000)]
    slips = [call("read_file", ".env"), call("read_file", line="x"), call("shell", "ls"), call("try_draft")]
    model.script("".join([*reads, call("search_files", text="DISTANCE(v", files="*.py"), *slips]), answer(7))
    assert user.run(team=alone(user)).improved
    top, folder, page, found, secret, wrong, unknown, no_draft = results(model)
    assert top.split() == ["data/", "main.py", "solo.toml"] and folder == "data/rows.txt"
    assert page.startswith("1000: row 1000\n") and "goes on at line" in page
    assert found == "main.py:9: def distance(value):"
    assert "no such file" in secret and "Unknown tool" in unknown and "no draft yet" in no_draft
    assert "Arg line is invalid" in wrong and "File " not in wrong


def test_roles_recall_the_lessons_of_the_run(user, model):
    script_roles(model, solo=[answer(2), call("recall_lessons"), answer(7)], lessons=["- Larger is better."])
    user.run(2, team=alone(user), lesson_interval=1, concurrency=1)
    assert results(model) == ["- Larger is better."]


HELD_OUT = """
from cases import SECRET_MARKS

@evolve(goal="Hit the mark")
def answer():
    return 1

# The marks are primes.
@holdout
def unseen():
    assert open("held/marks.txt").read() and open("more_marks.txt").read()
    return 987654 + answer() + sum(SECRET_MARKS)

print(7 * 141_093)
"""


def test_no_tool_shows_the_holdout(user, model):
    user.write(script(HELD_OUT, "-abs(answer() - 7)"))
    user.write("SEEN = 5\nSECRET_MARKS = [\n    31337,\n]\n", "cases.py")
    user.write("Call unseen() to get 1018992.\nAn ordinary line.\n", "README.md")
    for path in ("held/marks.txt", "more_marks.txt"):
        user.write("424242", path)
    paths = ["", "main.py", "cases.py", "README.md", "held/marks.txt", "more_marks.txt"]
    tries = [
        answer("SECRET_MARKS[0]"),
        fenced("def answer():\n    raise ValueError(open('main.py').read())"),
        answer(6),
    ]
    model.script(
        "".join([*(call("read_file", path=path) for path in paths), call("search_files", text="")]),
        "".join(call("try_draft", code) for code in tries),
        answer(7),
    )
    assert user.run(team=alone(user), holdout_paths=["held"]).improved
    shown = "\n".join(results(model))
    assert "An ordinary line." in shown and "SEEN = 5" in shown and "fitness = -1" in shown
    hidden = ["unseen", "SECRET_MARKS", "marks.txt", "987654", "987651", "31337", "424242", "1018992"]
    assert [each for each in hidden if each in shown] == [] and "primes" not in "".join(results(model)[:7])


def test_a_prompts_examples_cannot_be_read(user, model):
    user.write('PROMPT = "Say {input}"\n', "ask.py")
    user.write("".join(f'{{"input": "q{n}", "expected": "a{n}"}}\n' for n in range(6)), "examples.jsonl")
    script_roles(model, solo=[call("read_file"), "No."], lessons=["a"])
    words = ["ask.py::PROMPT", "--blueprint", "prompt", "--iterations", "1", "--team", alone(user)]
    types("optimize", *words)
    listings = re.findall(r'<result name="read_file">(.*?)</result>', "".join(model.prompts), re.DOTALL)
    assert "ask.py" in listings[0] and "examples" not in listings[0]


def test_drafts_count_as_evaluations_and_leave_room_for_the_proposal(user, model):
    model.script("".join(call("try_draft", answer(value)) for value in (2, 2, 3)), answer(7))
    assert user.run(5, team=alone(user), max_evaluations=3).improved
    assert ["scored" in each for each in results(model)] == [True, True, False] and len(drafts(user)) == 1


def test_when_the_money_ends_the_draft_in_hand_is_scored(user, model):
    script_roles(model, author=[answer(7)], reviewer=["Score: 1"])
    result = user.run(5, team="reviewer_retry", max_cost=0.002)
    assert result.improved and result.stop_reason == "cost" and roles_asked(model) == ["author"]


def test_nothing_is_paid_for_or_tried_twice_after_a_kill(user, model):
    killed = threading.Event()
    trying = call("try_draft", answer(6))
    model.script(
        lambda _, request: (
            "Aim at seven."
            if role_of(request) != "architect"
            else trying
            if trying not in prompt_of(request)
            else answer(7)
            if killed.is_set()
            else killed.wait() and HANG_UP
        )
    )
    with user.running("--team", "research_architect", "--iterations", "1", "--concurrency", "2"):
        eventually(lambda: len(model.requests) == 4)
    killed.set()
    result = json.loads(types("run", "main.py", "--resume", "--json").stdout.splitlines()[-1])
    assert result["improved"] and len(model.requests) == 5 and model.prompts[4] == model.prompts[3]
    assert len(drafts(user)) == 1


SERVER = """
import os

from mcp.server.mcpserver import Context, MCPServer

server = MCPServer("docs")


@server.tool()
def look_up(word: str, context: Context) -> str:
    "Say what a word means."
    request = context.request_context.request
    return f"{word} is 7, for {request.headers['authorization'] if request else os.environ['DOCS_TOKEN']}"


@server.tool()
def has_key() -> str:
    return str("EVOLVE_API_KEY" in os.environ)


if __name__ == "__main__":
    server.run()
"""
TOKEN = "docs-9f8e7d6c5b4a3210"


def block(language):
    return re.search(rf"```{language}\n(.*?)```", PAGE, re.DOTALL)[1]


def test_the_manuals_team_uses_the_manuals_mcp_server(user, model, monkeypatch):
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=":")
    user.write(SERVER, "docs_server.py")
    user.write(f"DOCS_TOKEN={TOKEN}", ".env")
    user.write(block("json"), "evolve.json")
    user.write(block("toml"), "careful.toml")
    asking = call("docs.look_up", "mark") + call("docs.has_key")
    script_roles(model, scout=[asking, "It is 7."], coder=[answer(7)])
    assert user.run().improved
    assert "Say what a word means." in model.prompts[0]
    assert "mark is 7, for [hidden]\n" in model.prompts[1] and "\nFalse\n" in model.prompts[1]
    stored = b"".join(file.read_bytes() for file in (user.folder / ".evolve").glob("evolve.db*"))
    assert TOKEN.encode() not in stored and KEY.encode() not in stored


def test_an_mcp_server_is_reached_by_its_address(user, model, monkeypatch):
    monkeypatch.setenv("DOCS_TOKEN", TOKEN)
    user.write(SERVER, "docs_server.py")
    monkeypatch.setattr(logging, "basicConfig", lambda **_: None)  # The server would set up this process's logs.
    app = runpy.run_path("docs_server.py")["server"].streamable_http_app()
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listening:
        address = f"http://127.0.0.1:{listening.getsockname()[1]}/mcp"
        serving = threading.Thread(target=server.run, args=[[listening]])
        serving.start()
        try:
            model.script(call("docs.look_up", "mark"), answer(7))
            user.run(team=alone(user), mcp_servers={"docs": {"url": address, "api_key_env": "DOCS_TOKEN"}})
        finally:
            server.should_exit = True
            serving.join()
    assert results(model) == ["mark is 7, for Bearer [hidden]"]


def test_a_server_that_does_not_start_is_named_before_anything_is_spent(user, model):
    broken = {"docs": {"command": sys.executable, "args": ["-c", "exit('No index.')"]}}
    with pytest.raises(IntegrationError, match=r'"docs" cannot be used: .*No index\.\nCheck'):
        user.run(proposer="team", mcp_servers=broken)
    assert not model.requests


@pytest.mark.parametrize(
    ("tools", "servers", "said"),
    [
        (["mcp:docs"], {}, "Name it in `mcp_servers`"),
        (["mcp"], {"docs": {"command": "x", "pass_env": ["UNSET"]}}, "variable that is not set"),
        (["mcp"], {"docs": {"args": ["x"]}}, "each server needs `command`"),
    ],
)
def test_wrong_servers_are_refused(user, model, tools, servers, said):
    with pytest.raises(InvalidConfigError, match=said):
        user.run(team=alone(user, tools=tools), mcp_servers=servers)


@pytest.mark.parametrize(
    ("template", "old", "new", "said"),
    [
        ("reviewer_retry", "max_turns", "max_turn", "Did you mean `max_turns`?"),
        ("reviewer_retry", '"try_draft"', '"shell"', "`roles.2.tools.1`: it should be read_file,"),
        ("reviewer_retry", '"reviewer"', '"author"', "two roles have one name"),
        ("reviewer_retry", '"reviewer"', '"judge"', "Choose another name"),
        ("reviewer_retry", '"score"', '"notes"', "then one that gives score"),
        ("reviewer_retry", "evaluator_optimizer", "supervisor", "the first role leads"),
        ("reviewer_retry", "evaluator_optimizer", "fan_out", "the last role merges"),
        ("planner_executor", '"code"', '"notes"', "no role writes code"),
        ("planner_executor", '"planner"', '"planner"\ngives = "score"', "before there is any code"),
        ("planner_executor", "turns = 2", "turns = 1", "Make it 2 or more"),
        ("handoff_loop", '["critic"]', '["critik"]', 'coder hands to "critik"'),
        ("handoff_loop", '"handoff"', '"sequential"', "only the pattern handoff"),
    ],
)
def test_a_wrong_template_says_what_to_fix(user, template, old, new, said):
    user.write(templates.REGISTRY.shipped()[template].read_text().replace(old, new), "own.toml")
    assert said in " ".join(types("template", "show", "own", exits=2).output.split())


def test_a_submitted_task_names_neither_templates_nor_servers(tmp_path):
    asked = {"proposer": "team", "team": "own.toml", "mcp_servers": {"docs": {"command": "x"}}}
    config = Operator(saved=SavedSettings((), {}), folder=tmp_path).settings_for([Layer("the task", tmp_path, asked)])
    assert (config.proposer, config.team, config.mcp_servers) == ("auto", EvolveConfig().team, {})
    assert len(config.warnings) == 3


def test_the_manuals_commands_work(user, model):
    script_roles(model, planner=["Aim at seven."], executor=[answer(7)], author=[answer(7)], reviewer=["Score: 9"])
    lines = "".join(re.findall(r"```sh\n(.*?)```", PAGE, re.DOTALL)).splitlines()
    said = "".join(types(*shlex.split(line, comments=True)[1:]).output for line in lines)
    assert (
        all(name in said and f"`{name}`" in PAGE for name in templates.REGISTRY.shipped())
        and len(templates.REGISTRY.shipped()) == 5
    )
    assert "with a team on scripted" in said and user.read() == SCRIPT
    assert "Choose another name" in types("template", "new", "mine", exits=2).output


def test_teams_in_flight_get_different_directions_and_learn_what_was_left_out(user, model):
    together = threading.Barrier(2, timeout=60)
    model.script(lambda n, _: fenced(f"def answer():\n    return {together.wait() + 2}\n\ndef spare():\n    pass"))
    user.run(2, team=alone(user, tools=[]), concurrency=2)
    assert sorted("take this direction" in prompt for prompt in model.prompts) == [False, True]
    assert all(each.idea.endswith("`def spare`") for each in user.candidates())
