"""What the release with format 1 stored opens and resumes.

Each archive in `1/` is a project with its `.evolve` folder. That release was killed while it waited for a reply.
"""

import asyncio
import json
import shutil
from pathlib import Path

import pytest
from commands import types
from people import SCRIPT
from scripted import fenced

from evolve import Engine
from evolve.runner.history import History

SAMPLES = Path(__file__).with_name("1")
IGNORES_THE_KEY = """
def unique(items: Iterable[int], key: Callable[[int], int] = abs) -> list[int]:
    return list(dict.fromkeys(items))
"""


@pytest.fixture
def unpack(user):
    def unpack(name):
        (user.folder / "main.py").unlink()
        shutil.unpack_archive(SAMPLES / f"{name}.zip", user.folder)

    return unpack


def statuses():
    return [json.loads(line)["status"] for line in types("export").stdout.splitlines()]


def test_a_finished_run_opens_whole(user):
    (user.folder / ".evolve").mkdir()
    shutil.copy(SAMPLES / "finished.db", user.folder / ".evolve" / "evolve.db")
    programs = user.exported()
    assert [program["status"] for program in programs] == ["ok", "failed", "rejected", "ok", "duplicate"]
    assert "Hit the mark" in types("show", programs[3]["id"]).stdout
    types("apply")
    assert user.read() == SCRIPT.replace("return 1", "return 7")


def test_a_plain_run_resumes(user, model, unpack):
    unpack("plain")
    assert statuses() == ["ok", "ok", "ok"]
    result = json.loads(types("run", "main.py", "--resume", "--json").stdout)
    assert (result["counts"]["proposed"], result["usage"]["requests"], len(model.requests)) == (3, 3, 1)
    types("apply")
    assert user.read() == SCRIPT.replace("return 1", "return 7")


def test_an_optimize_run_resumes_with_the_inputs_that_it_stored(user, model, unpack):
    unpack("optimize")
    assert statuses() == ["ok", "failed"]
    model.script(fenced(IGNORES_THE_KEY))
    done = types("optimize", "--resume")
    assert "557 inputs" in done.stderr and "recording" not in done.stderr and len(model.requests) == 1
    assert "where the original's is" in user.candidates()[1].error


def test_a_plan_resumes_in_its_second_stage(user, model, unpack):
    unpack("plan")
    assert "second" in types("show").stdout
    first = json.loads(types("show", "--json").stdout)["stages"][0]
    account = History().account(first["runs"][0])
    assert (account.stage_name, account.best) == ("first", first["metrics"]["fitness"])
    types("report")
    result = json.loads(types("run", "main.py", "--plan", "plan.toml", "--resume", "--json").stdout)
    assert [(stage["name"], stage["candidates"]) for stage in result["stages"]] == [("first", 1), ("second", 2)]
    assert result["best"]["metrics"]["fitness"] == 0 and len(model.requests) == 1


def test_a_task_goes_on_in_a_new_engine(user, model, unpack):
    async def finish():
        async with Engine(iterations=3) as engine:
            (task,) = await engine.list_tasks()
            return await engine.get_task_results(task)

    unpack("task")
    assert "return 7" in asyncio.run(finish()).code and len(model.requests) == 1
    assert "dashboard" in types("token", "list").stdout
