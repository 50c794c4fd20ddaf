import asyncio
import sys

import pytest
from people import SCRIPT

import evolve
from evolve import errors

PLUGS = '''
import asyncio

from evolve.database.memory import MemoryStorage
from evolve.errors import RejectedError, SandboxError
from evolve.executor import Evaluation, Executor
from evolve.proposers import Proposal, Proposer


def returning(value):
    return Proposal(code=f"def answer():\\n    return {value}")


class Counting(Proposer):
    async def propose(self, request):
        return returning(request.parent.code.split()[-1] + "+1")


class Stuck(Proposer):
    async def propose(self, request):
        return returning(1)


class Mute(Proposer):
    async def propose(self, request):
        raise RejectedError("Nothing to say.")


class Crashing(Counting):
    async def propose(self, request):
        return await super().propose(request) if request.id.endswith(".1") else 1 / 0


class SlowAtFirst(Proposer):
    """Its first proposal comes only when all the others have."""

    def __init__(self):
        self.last = asyncio.Event()

    async def propose(self, request):
        number = int(request.id.rpartition(".")[2])
        if number == 1:
            await self.last.wait()
        if number == 8:
            self.last.set()
        return returning(10 + number)


class Flaky(Executor):
    tried = set()

    async def run(self, job):
        if job.seed not in self.tried:
            self.tried.add(job.seed)
            raise SandboxError("Lost.")
        return Evaluation(metrics={"": len(job.files)})


class Lucky(Executor):
    scores = [0, 0, 9]

    async def run(self, job):
        return Evaluation(metrics={"": self.scores.pop(0) if self.scores else job.seed % 3})


class Shelf(MemoryStorage):
    def close(self):
        Shelf.held = self.runs()
'''


@pytest.fixture(autouse=True)
def _plugs(user):
    user.write(PLUGS, "plugs.py")
    yield
    sys.modules.pop("plugs", None)


def test_gains_build_on_each_other(user):
    result = user.run(7, proposer="plugs:Counting", strategy="best", concurrency=1)
    assert (result.improved, result.baseline.metrics, result.best.metrics) == (True, {"fitness": -6}, {"fitness": 0})
    assert result.best.files == {"main.py": SCRIPT.replace("return 1", "return 1" + "+1" * 6)}
    assert (result.counts.ok, result.counts["proposed"], result.stop_reason) == (7, 7, "iterations")
    assert user.read() == SCRIPT


def test_no_step_waits_for_a_slow_one(user):
    user.run(8, proposer="plugs:SlowAtFirst", concurrency=2)
    assert [program.id[-1] for program in user.candidates()] == list("23456781")


def test_a_lucky_score_is_not_called_a_gain(user):
    result = user.run(proposer="plugs:Counting", executor="plugs:Lucky")
    assert (result.improved, result.best, result.patch) == (False, result.baseline, None)
    assert "noise" in result.verdict


def test_a_sandbox_that_fails_is_not_the_candidates_fault(user):
    result = user.run(proposer="plugs:Counting", executor="plugs:Flaky", database="plugs:Shelf")
    assert result.improved and sys.modules["plugs"].Shelf.held == [result.run]


def test_a_proposer_that_repeats_itself_converges(user):
    with pytest.raises(errors.ConvergenceError) as caught:
        user.run(1000, proposer="plugs:Stuck", concurrency=1, require_improvement=True)
    assert (caught.value.result.stop_reason, caught.value.result.counts.duplicate) == ("converged", 25)


def test_a_proposer_that_brings_nothing_ends_the_run_with_the_cause(user):
    with pytest.raises(errors.EvolutionError, match="Nothing to say") as caught:
        user.run(1000, proposer="plugs:Mute", concurrency=1)
    assert caught.value.result.counts.rejected == 25


def test_a_crash_in_a_plug_still_ends_with_a_verdict(user):
    done = user.types("evolve", "run", "main.py", "--proposer", "plugs:Crashing", exits=1)
    assert "Improved" in done.stdout and "ZeroDivisionError" in done.stderr and "plugs.py" in done.stderr


def test_no_gain_is_an_error_only_when_one_is_required(user):
    assert not user.run(0).improved
    with pytest.raises(errors.NoImprovementError):
        user.run(0, require_improvement=True)


def test_the_builtin_proposer_runs_for_a_time_by_default(user, monkeypatch):
    monkeypatch.setattr("evolve.runner.builders.limits.BUILTIN_SECONDS", 0.3)
    result = evolve.run("main.py", quiet=True)
    assert (result.proposer, result.stop_reason) == ("builtin", "time")


def test_a_seed_repeats_a_run(user):
    histories = []
    for seed in (1, 1, 2):
        user.run(25, seed=seed, workers=1)
        histories.append([(program.code, program.metrics) for program in user.candidates()])
    assert histories[0] == histories[1] != histories[2]


def test_run_works_inside_an_event_loop_and_can_apply(user):
    async def notebook():
        return user.run(proposer="plugs:Counting", apply=True)

    assert asyncio.run(notebook()).best.files == {"main.py": user.read()}


@pytest.mark.parametrize(
    "old, new, kind, said",
    [
        ("return 1", "return {}['x']", errors.ExecutionError, "KeyError"),
        ("distance(answer())", "distance(1)", errors.ExecutionError, "No target ran"),
        ("return 1", "while True: pass", TimeoutError, "`timeout`"),
    ],
)
def test_a_hopeless_original_stops_the_run(user, old, new, kind, said):
    user.write(SCRIPT.replace(old, new))
    with pytest.raises(kind, match=said) as caught:
        user.run(timeout=0.5 if kind is TimeoutError else 60)
    assert caught.value.result.counts.proposed == 0


def test_a_target_that_never_moves_a_metric_is_pointed_out(user):
    user.write(SCRIPT.replace('@evolve(goal="Hit the mark")\n', ""))
    user.write("size = 10\n", "unused.ini")
    assert "No change moved" in user.run(8, targets=["unused.ini"], seed=1).warnings[0]


def test_running_without_a_sandbox_comes_with_a_warning(user):
    assert "no sandbox" in user.run(0, executor="unsandboxed").warnings[0]


@pytest.mark.parametrize(
    "settings, said",
    [
        ({"strategy": "missing:Thing"}, "No module named"),
        ({"strategy": "plugs:Counting"}, "evolve.database.SamplingStrategy"),
        ({"strategy_config": {"presure": 2}}, "presure"),
        ({"read_paths": ["nowhere"]}, "does not exist"),
        ({"pass_env": ["A=secret"]}, "names only"),
    ],
)
def test_a_bad_part_is_refused_before_anything_is_stored(user, settings, said):
    with pytest.raises(errors.InvalidConfigError, match=said):
        user.run(**settings)
    assert not (user.folder / ".evolve").exists()
