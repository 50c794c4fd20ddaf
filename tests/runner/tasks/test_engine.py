import asyncio
import json
import threading

import pytest
from people import SCRIPT, eventually
from scripted import Refusal, answer

from evolve import Engine, errors
from evolve.database import ProgramDatabase
from evolve.search.evaluator import Slots


def using(work, **settings):
    async def main():
        async with Engine(**settings) as engine:
            return await work(engine)

    return asyncio.run(main())


async def reaches(engine, task, stage):
    async def wait():
        while (await engine.get_task_status(task)).stage != stage:
            await asyncio.sleep(0.02)

    await asyncio.wait_for(wait(), 300)


def test_tasks_run_at_once_and_give_their_code(user, model):
    async def work(engine):
        tasks = [await engine.start_task(code=SCRIPT, goal=f"Goal number {n}") for n in range(3)]
        assert await engine.list_tasks() == tasks
        return [await engine.get_task_results(task) for task in tasks], await engine.get_task_status(tasks[0])

    results, status = using(work, iterations=1)
    assert all(each.improved and "return 7" in each.code and each.metrics.improvement == 100 for each in results)
    assert (status.stage, status.progress, user.read()) == ("completed", 100, SCRIPT)
    assert sorted(n for n in range(3) for prompt in model.prompts if f"Goal number {n}" in prompt) == [0, 1, 2]


def test_a_queued_task_is_idle_and_can_be_guided_or_cancelled(user, model):
    model.script(lambda number, request: answer(100 + number))

    async def work(engine):
        first, second, third = [await engine.start_task(SCRIPT, iterations=count) for count in (10_000, 1, 1)]
        await reaches(engine, first, "running")
        await engine.pause_task(first)
        assert [(await engine.get_task_status(task)).stage for task in (first, second)] == ["paused", "idle"]
        assert "when it begins" in await engine.provide_guidance(task_id=second, guidance="Try a heap")
        await engine.cancel_task(third)
        await engine.cancel_task(first)
        with pytest.raises(errors.EvolveError, match="cancelled while it waited"):
            await engine.get_task_results(third)
        return [await engine.get_task_results(task) for task in (first, second)]

    first, second = using(work, max_tasks=1, iterations=10_000)
    assert (first.stop_reason, second.code, second.metrics.improvement) == ("stopped", SCRIPT, 0)
    assert "Try a heap" in model.prompts[-1]


def test_a_task_goes_on_after_a_restart_and_stays_paused(user, model):
    release = threading.Event()
    model.script(answer(3), lambda *asked: release.wait() and answer(7))

    async def begin(engine):
        task = await engine.start_task(SCRIPT, iterations=2, concurrency=1)
        await asyncio.to_thread(eventually, lambda: len(model.requests) == 2)
        await engine.pause_task(task)
        return task

    async def finish(engine):
        await reaches(engine, task, "paused")
        release.set()
        await engine.continue_task(task)
        return await engine.get_task_results(task)

    task = using(begin)
    result = using(finish)
    assert (result.run, result.counts.ok, result.improved, len(model.requests)) == (task, 2, True, 3)


def paused_task(code=SCRIPT, **settings):
    async def begin(engine):
        task = await engine.start_task(code, iterations=50)
        await engine.pause_task(task)
        await reaches(engine, task, "paused")
        return task

    return using(begin, **settings)


def test_a_later_engine_gives_a_task_no_more_than_it_was_taken_in_with(user, model, monkeypatch):
    model.script(lambda number, request: answer(100 + number))
    monkeypatch.setenv("GRANTED", "later")
    task = paused_task(
        "import os\n" + SCRIPT.replace('{"fitness"', '{"sees": "GRANTED" in os.environ, "fitness"'), max_cost=0.006
    )

    async def decline(engine):
        with pytest.raises(errors.EvolveError, match=r"has not ended yet\. .*(sandbox|model is needed|`database`)"):
            await engine.get_task_results(task)

    async def finish(engine):
        await engine.continue_task(task)
        return await engine.get_task_results(task)

    using(decline, executor="unsandboxed")
    using(decline, database="other.db")
    with monkeypatch.context() as keyless:
        for name in ("EVOLVE_API_KEY", "EVOLVE_API_BASE", "EVOLVE_MODEL"):
            keyless.delenv(name)
        using(decline)
    result = using(finish, pass_env=["GRANTED"])
    assert (result.stop_reason, result.counts.proposed, result.best.metrics["sees"]) == ("cost", 3, False)
    assert not any(each.metrics["sees"] for each in ProgramDatabase(".evolve/evolve.db", task).programs()[1:])


def test_a_cancelled_task_that_waits_after_a_restart_stays_cancelled(user, model):
    first, second = paused_task(), paused_task()

    async def work(engine):
        await reaches(engine, first, "paused")
        await engine.cancel_task(second)
        with pytest.raises(errors.EvolveError, match="has ended"):
            await engine.continue_task(second)

    using(work, max_tasks=1)


def test_a_task_that_its_provider_failed_can_be_continued(user, model):
    model.script(Refusal(402), answer(7))

    async def work(engine):
        task = await engine.start_task(SCRIPT, iterations=1)
        await reaches(engine, task, "failed")
        await engine.continue_task(task)
        return await engine.get_task_results(task)

    assert using(work).improved


def test_a_task_adds_to_the_operators_checks_and_holdout(user):
    user.write(json.dumps({"holdout_paths": ["held.txt"], "checks": ["false"]}), "evolve.json")
    user.write("Unseen", "held.txt")
    user.write(
        SCRIPT.replace("import evolve,", "import evolve, holdout,").replace(
            "def distance", "@holdout\ndef unseen():\n    return 1\ndef distance"
        )
    )

    async def work(engine):
        with pytest.raises(errors.ConfigurationError, match="is in `holdout_paths`"):
            await engine.start_task(script="main.py", holdout_paths=[], targets=["held.txt"])
        with pytest.raises(errors.EvolveError, match="`false` exited"):
            await engine.get_task_results(await engine.start_task(script="main.py", checks=[]))

    using(work)


def test_a_task_whose_original_fails_says_why(user):
    async def work(engine):
        task = await engine.start_task(SCRIPT.replace("return 1", "return 1 / 0"))
        with pytest.raises(errors.EvolveError, match="ZeroDivisionError"):
            await engine.get_task_results(task)
        return await engine.get_task_status(task)

    status = using(work, database="memory")
    assert (status.stage, status.progress) == ("failed", 100) and not (user.folder / ".evolve").exists()


def test_a_task_widens_neither_its_sandbox_nor_its_spending(user, model, tmp_path):
    (secret := tmp_path / "secret.txt").write_text("1")
    user.write("from evolve.database import RandomSamplingStrategy as Mine", "plug.py")
    wishes = {"executor": "unsandboxed", "read_paths": [str(secret)], "network": True, "pass_env": ["HOME"]}
    wishes |= {"api_base": "http://127.0.0.1:1/v1", "strategy": "theirs:Mine", "iterations": 50, "max_cost": None}
    code = SCRIPT.replace("@main_entrypoint", f"@main_entrypoint({', '.join(f'{k}={v!r}' for k, v in wishes.items())})")
    code = "import os\n" + code.replace('{"fitness"', f'{{"sees": os.access({str(secret)!r}, os.R_OK), "fitness"')
    bomb = f"open({str(tmp_path / 'ran')!r}, 'w')"
    files = {"evolve.json": json.dumps(wishes), ".env": "EVOLVE_NETWORK=1", "theirs.py": bomb, "plug.py": bomb}

    async def work(engine):
        return await engine.get_task_results(await engine.start_task(code, files=files, max_cost="none"))

    result = using(work, iterations=2, max_cost=1, strategy="plug:Mine")
    assert (result.executor, result.counts.proposed, result.baseline.metrics["sees"]) == ("local", 2, False)
    assert all(f"`{key}`" in " ".join(result.warnings) for key in wishes) and not (tmp_path / "ran").exists()


def test_a_task_cannot_choose_where_the_operators_packages_come_from(user, tmp_path):
    user.write("[build-system]\nrequires = []\nbuild-backend = 'nothing'\n", "lib/pyproject.toml")
    files = {"lib/pyproject.toml": "[build-system]\nrequires = []\nbuild-backend = 'theirs'\nbackend-path = ['.']\n"}
    files["lib/theirs.py"] = f"open({str(tmp_path / 'ran')!r}, 'w')"

    async def work(engine):
        await engine.get_task_results(await engine.start_task(SCRIPT, files=files))

    with pytest.raises(errors.EvolveError, match="nothing"):
        using(work, extra_packages=["./lib"])
    assert not (tmp_path / "ran").exists()


def test_without_a_budget_from_the_operator_a_task_still_has_one(user, model, monkeypatch):
    monkeypatch.setattr("evolve.runner.tasks.policy.MOST_PROPOSALS", 2)

    async def work(engine):
        return await engine.get_task_results(await engine.start_task(SCRIPT, max_time="1h"))

    assert using(work).counts.proposed == 2


@pytest.mark.parametrize(
    "asked, said",
    [
        ({"code": "def broken(:"}, "main.py"),
        ({"code": "x = 1"}, "no entry point"),
        ({"code": SCRIPT, "network": True}, "`network`"),
        ({"code": SCRIPT, "iteratons": 1}, 'Did you mean "iterations"'),
        ({"code": SCRIPT, "files": {"../up.py": ""}}, "within the project"),
        ({"code": SCRIPT, "targets": ["../../../../main.py"]}, "outside the project"),
        ({"script": "../elsewhere.py"}, "within the project"),
        ({"code": SCRIPT, "targets": ["a\0b"]}, "`targets`"),
        ({"code": SCRIPT, "holdout_paths": ["x" * 300]}, "`holdout_paths`"),
        ({"code": SCRIPT, "strategy_config": {"zz": 1}}, "`strategy_config`"),
        ({}, "Give either"),
    ],
)
def test_a_bad_task_is_refused_and_leaves_nothing(user, asked, said):
    with pytest.raises(errors.ConfigurationError, match=said):
        using(lambda engine: engine.start_task(**asked))
    assert not list(user.folder.glob(".evolve/tasks/*"))


def test_slots_go_round_the_runs_and_a_timing_runs_alone():
    slots, inside, order = Slots(2), [], []

    async def evaluate(run, alone=False):
        async with slots.taken(run, alone=alone):
            inside.append(run)
            order.append(tuple(inside))
            await asyncio.sleep(0)
            inside.remove(run)

    async def main():
        await asyncio.gather(*(evaluate("greedy") for _ in range(8)), evaluate("modest"), evaluate("timed", True))

    asyncio.run(main())
    assert max(map(len, order)) == 2 and [each for each in order if "timed" in each] == [("timed",)]
    assert any("modest" in each for each in order[:4])
