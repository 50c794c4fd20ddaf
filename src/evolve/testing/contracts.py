"""The contract suites: what every implementation of a plug must do."""

import asyncio
import copy
import math
import random
from collections.abc import Awaitable, Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, TypeVar

import pytest

from evolve.database import ProgramDatabase, SamplingStrategy, Storage
from evolve.database.strategies import POPULATION_BOUND
from evolve.errors import RejectedError
from evolve.events import Context
from evolve.executor import Evaluation, Executor, Job, LocalExecutor, SandboxSettings
from evolve.program import Cutoff, Program
from evolve.proposers import ProposalRequest, Proposer
from evolve.ranking import Ranking
from evolve.scorers import Scorer
from evolve.search.evaluator import Evaluator
from evolve.source.project import Project
from evolve.source.splice import splice
from evolve.testing.sample import RULE_PATH, render_rule, sample_project

_Result = TypeVar("_Result")


class StorageContract:
    """Tests that every `Storage` must pass. Subclass it, and define a fixture `storage` that gives an empty one."""

    def test_each_run_has_its_own_log(self, storage: Storage) -> None:
        assert [storage.append(run, f"{run}{n}") for n, run in enumerate("babb")] == [0, 0, 1, 2]
        assert (storage.read("b", 0, 2), storage.read("b", 2, 9), storage.read("b", 3, 9)) == (["b0", "b2"], ["b3"], [])
        assert (storage.runs(), storage.read("unknown", 0, 9)) == (["b", "a"], [])

    def test_a_blob_is_any_bytes_under_any_name(self, storage: Storage) -> None:
        name, content = "file/../a földer/*.py", bytes(range(256)) * 4096
        storage.put("a", name, b"old")
        storage.put("a", name, content)
        storage.put("a", "empty", b"")
        assert (storage.get("a", name), storage.get("a", "empty"), storage.get("b", name)) == (content, b"", None)
        storage.delete("a", name)
        storage.delete("a", name)
        assert (storage.get("a", name), storage.runs()) == (None, [])

    def test_a_lease_has_one_holder_until_it_is_given_up(self, storage: Storage) -> None:
        assert [storage.claim("a", owner, 600) for owner in ("me", "you", "me")] == ["me", "me", "me"]
        assert storage.claim("b", "you", 600) == "you"
        storage.claim("a", "me", 0)
        assert storage.claim("a", "you", 600) == "you"

    def test_deleting_a_run_leaves_the_others(self, storage: Storage) -> None:
        for run in ("a", "ab"):
            storage.append(run, "record")
            storage.put(run, "blob", b"1")
            storage.claim(run, "me", 600)
        storage.delete_run("a")
        assert (storage.runs(), storage.read("a", 0, 9), storage.get("a", "blob")) == (["ab"], [], None)
        assert (storage.claim("a", "you", 600), storage.append("a", "new")) == ("you", 0)
        assert (storage.read("ab", 0, 9), storage.get("ab", "blob")) == (["record"], b"1")

    def test_threads_may_append_at_once(self, storage: Storage) -> None:
        with ThreadPoolExecutor(4) as threads:
            positions = list(threads.map(lambda number: storage.append("a", str(number)), range(100)))
        records = storage.read("a", 0, 1000)
        assert [records[position] for position in positions] == [str(number) for number in range(100)]

    def test_programs_come_back_as_they_went_in(self, storage: Storage) -> None:
        programs = [
            Program(id="a", targets={"x.py::f": "é\udce9\n"}, status="ok", metrics={"fitness": 1, "flag": True}),
            Program(id="b", parents=("a",), helpers={"x.py": ("A = 1\n",)}, status="ok", metrics={"fitness": 2.5}),
            Program(id="c", status="failed", error="No."),
        ]
        database = ProgramDatabase(storage)
        for program in programs:
            database.add(program)
        again = ProgramDatabase(storage)
        assert (again.programs(), again.best(), again.get("z")) == (programs, programs[1], None)


class ExecutorContract:
    """Tests that every `Executor` must pass.

    Subclass it, and define a fixture `executor` that gives one that has no project yet. Each test covers several
    promises, because starting a remote executor can take minutes.
    """

    confines = True
    """Set it to false for an executor that is no sandbox."""

    def test_it_scores_the_original_and_each_candidate(self, executor: Executor, tmp_path: Path) -> None:
        seeded = _make_job("return random.random()", seed=3)
        jobs = Job(), _make_job("print('hello')", "return 2.5"), Job(), _make_job("return float('nan')"), seeded, seeded
        original, changed, again, odd, drawn, redrawn, other = _run_in_turn(
            executor, tmp_path, *jobs, _make_job("return random.random()", seed=4)
        )
        assert (original.error, original.metrics) == (None, {"fitness": 1, "data": 5})
        assert original.notes == {"arguments": "--size 2"}
        assert (changed.metrics["fitness"], changed.output.split()[0]) == (2.5, "hello")
        assert again.metrics == original.metrics
        assert math.isnan(odd.metrics["fitness"])
        assert drawn.metrics == redrawn.metrics != other.metrics

    def test_a_candidates_failure_is_returned_and_harms_no_other(self, executor: Executor, tmp_path: Path) -> None:
        leaves_a_file = _make_job("open('left', 'a').write('x')", "return os.path.getsize('left')")
        jobs = (
            _make_job("raise ValueError('no' + 'pe')"),
            _make_job("os._exit(0)"),
            _make_job("while True: pass", timeout=1),
        )
        raised, exited, endless, before, after = _run_in_turn(executor, tmp_path, *jobs, leaves_a_file, leaves_a_file)
        assert raised.status == "failed" and "ValueError: nope" in str(raised.error)
        assert exited.status == "failed"
        assert endless.status == "timeout"
        assert (after.error, after.metrics) == (None, before.metrics)
        assert not (tmp_path / "sample" / "left").exists()

    def test_it_runs_checks_the_holdout_and_stages(self, executor: Executor, tmp_path: Path) -> None:
        command = f"grep -q 'return 2' {RULE_PATH}"
        checked, held, passed, failed, pruned = _run_in_turn(
            executor,
            tmp_path,
            _make_job("return -1"),
            Job(files={"unseen.txt": b"40"}, holdout=True),
            _make_job("return 2", commands=(command,)),
            Job(commands=(command,)),
            Job(metric="fitness", cutoffs=(Cutoff(lowest=5),)),
        )
        assert checked.status == "failed" and "is_not_negative" in str(checked.error)
        assert (held.error, held.metrics) == (None, {"fitness": 41})
        assert (passed.status, failed.status) == ("ok", "failed")
        assert (pruned.status, pruned.stages) == ("pruned", (1,))

    def test_jobs_run_together_and_can_be_cancelled(self, executor: Executor, tmp_path: Path) -> None:
        async def use(entered: Executor) -> list[Evaluation]:
            await entered.run(Job())
            stuck = asyncio.ensure_future(entered.run(_make_job("time.sleep(3000)", timeout=3000)))
            await asyncio.sleep(0.2)
            stuck.cancel()
            await asyncio.wait([stuck])
            first = await asyncio.gather(entered.run(_make_job("return 10")), entered.run(_make_job("return 11")))
            return [*first, await entered.run(_make_job("return 12"))]

        assert [done.metrics["fitness"] for done in _use_executor(executor, tmp_path, use, workers=2)] == [10, 11, 12]

    def test_code_gets_only_what_it_is_granted(self, executor: Executor, tmp_path: Path, monkeypatch: Any) -> None:
        monkeypatch.setenv("NOT_PASSED", "1")
        (private := tmp_path / "private.txt").write_text("1")
        passed, unpassed, dotenv, outside, greedy = _run_in_turn(
            executor,
            tmp_path,
            _make_job("print(os.environ['PASSED'])", "return len(os.environ['PASSED'])"),
            _make_job("return int(os.environ['NOT_PASSED'])"),
            _make_job("return len(open('.env').read())"),
            _make_job(f"return int(open({str(private)!r}).read())"),
            _make_job("held = b'x' * (600 << 20)", "time.sleep(20)", "return len(held)") if self.confines else Job(),
            env={"PASSED": "open sesame"},
            memory_mb=400,
        )
        assert passed.metrics["fitness"] == 11 and "open sesame" not in passed.output
        assert (unpassed.status, dotenv.status) == ("failed", "failed")
        assert not self.confines or (outside.status, greedy.status) == ("failed", "failed")


def _make_job(*body: str, **fields: Any) -> Job:
    """Make a job in which the sample's target has these lines as its body."""
    return Job(files={RULE_PATH: render_rule(*body)}, **fields)


def _run_in_turn(executor: Executor, folder: Path, *jobs: Job, **settings: Any) -> list[Evaluation]:
    """Run the jobs one after another over the sample project, and return their evaluations."""

    async def use(entered: Executor) -> list[Evaluation]:
        return [await entered.run(job) for job in jobs]

    return _use_executor(executor, folder, use, **settings)


def _use_executor(
    executor: Executor, folder: Path, use: Callable[[Executor], Awaitable[_Result]], **settings: Any
) -> _Result:
    """Start the executor over the sample project, and return what `use` makes of it."""

    async def main() -> _Result:
        async with executor.over(sample_project(folder), SandboxSettings(**settings)) as entered:
            return await use(entered)

    return asyncio.run(main())


class StrategyContract:
    """Tests that every `SamplingStrategy` must pass. Subclass it, and define a fixture `strategy`."""

    def test_it_picks_one_of_the_programs_however_they_stand(self, strategy: SamplingStrategy) -> None:
        for programs in (_make_programs(1, 1), _make_programs(20, 1), _make_programs(POPULATION_BOUND, 50)):
            strategy.rng = random.Random(1)
            assert all(strategy.sample(list(programs)) in programs for _ in range(30))

    def test_a_seed_repeats_its_choices(self, strategy: SamplingStrategy) -> None:
        programs, choices = _make_programs(40, 10), []
        for twin in (copy.deepcopy(strategy), copy.deepcopy(strategy)):
            twin.rng = random.Random(2)
            choices.append([twin.sample(list(programs)).id for _ in range(30)])
        assert choices[0] == choices[1]

    def test_it_keeps_fewer_than_the_bound(self, strategy: SamplingStrategy) -> None:
        programs = _make_programs(POPULATION_BOUND + 1, 70)
        strategy.rng = random.Random(3)
        kept = strategy.keep(list(programs))
        assert 0 < len(kept) < POPULATION_BOUND and all(program in programs for program in kept)


def _make_programs(count: int, scores: int) -> list[Program]:
    """Make `count` scored programs that have `scores` different scores among them."""
    return [
        Program(
            id=str(number),
            parents=(str(number // 2),) if number > 0 else (),
            targets={"main.py::f": f"def f():\n    return {number}\n"},
            status="ok",
            metrics={"fitness": -(number % scores)},
            rank=number % scores,
        )
        for number in range(count)
    ]


class ProposerContract:
    """Tests that every `Proposer` must pass.

    Subclass it, and define a fixture `proposer` that gives one that has not been entered.
    """

    def test_it_brings_new_code_for_requests_made_at_once(self, proposer: Proposer, tmp_path: Path) -> None:
        project = sample_project(tmp_path)
        parent = replace(project.sources.original("run.0"), status="ok", metrics={"fitness": 1})
        failure = Program(id="run.1", parents=(parent.id,), status="rejected", error="The reply is empty.")

        async def child(number: int) -> Program:
            request = ProposalRequest(
                id=f"run.{number}", project=project, parent=parent, failures=(failure,), rng=random.Random(number)
            )
            with suppress(RejectedError):
                return splice(project.sources, parent, (await proposer.propose(request)).code)
            return parent

        async def children() -> list[Program]:
            async with proposer:
                return await asyncio.gather(*map(child, range(2, 6)))

        assert any(program.code != parent.code for program in asyncio.run(children()))
        assert (project.snapshot.root / RULE_PATH).read_bytes() == project.sources.files[RULE_PATH].document.content
        assert project.snapshot.read(RULE_PATH) == project.sources.files[RULE_PATH].document.content


class ScorerContract:
    """Tests that every `Scorer` must pass. Subclass it, and define a fixture `scorer`.

    By default it scores a small project whose script returns `fitness`. For a scorer that needs another kind of
    project, override the fixtures `project` and `broken_code`, and set `metric`. Override `ask` if it needs a model.
    """

    metric = "fitness"
    """A metric that the scorer gives for every program that works."""

    @pytest.fixture
    def project(self, tmp_path: Path) -> Project:
        """Return the project to score."""
        return sample_project(tmp_path)

    @pytest.fixture
    def broken_code(self) -> str:
        """Return a version of the project's target that must fail."""
        return "def answer():\n    raise ValueError('broken')"

    @pytest.fixture
    def ask(self) -> Any:
        """Return what the scorer gets as `ScorerSetup.ask`."""
        return None

    def test_it_scores_the_original_in_every_context_and_returns_a_failure(
        self, scorer: Scorer, project: Project, broken_code: str, ask: Any
    ) -> None:
        original = project.sources.original("run.0")
        broken = replace(splice(project.sources, original, broken_code), id="run.1", parents=(original.id,))

        async def evaluate() -> tuple[list[Evaluation], Evaluation]:
            async with LocalExecutor().over(project, SandboxSettings(workers=2)) as executor:
                database = ProgramDatabase()
                database.ranking = Ranking(metric=self.metric)
                evaluator = Evaluator(scorer, executor, database, seed=1, timeout=60)
                scorer.setup = replace(scorer.setup, ask=ask)
                await evaluator.prepare()
                first, failed = await asyncio.gather(*(evaluator.score(each, "search") for each in (original, broken)))
                scored = replace(original, status="ok", metrics=first.metrics)
                later: tuple[Context, ...] = ("repeat", "verdict", "inspection")
                return [first, *[await evaluator.score(scored, context) for context in later]], failed

        working, failed = asyncio.run(evaluate())
        assert [(each.error, self.metric in each.metrics) for each in working] == [(None, True)] * len(working)
        assert failed.status == "failed" and failed.error
        report = scorer.report(None)
        assert all(isinstance(sentence, str) for sentence in (*report.checked, *report.warnings))
        for path, file in project.sources.files.items():
            assert (project.snapshot.root / path).read_bytes() == file.document.content
