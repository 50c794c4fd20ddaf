"""Scores functions by what the original does, and by the project's tests."""

import json
import re
from collections.abc import Mapping
from dataclasses import replace

from evolve import errors
from evolve.database.summary import BASELINE
from evolve.errors import ExecutionError
from evolve.events import Context
from evolve.program import Evaluation, Job, Program
from evolve.scorers.base import RunJob, Scorer, ScoreRequest, ScorerReport
from evolve.scorers.blueprints import METRICS
from evolve.scorers.function.draft_inputs import drafted_inputs
from evolve.scorers.function.instrument import tapped
from evolve.scorers.function.report import account, doubts, inputs_of
from evolve.scorers.function.sandboxed.messages import Baseline, ScoringRequest, Step, Suite
from evolve.scorers.optimize_spec import OptimizeSpec
from evolve.serialization import from_plain, to_json

_TIMEOUTS_TO_PREPARE = 30
"""A whole test suite may take this many times `timeout`, which then holds for each of its tests."""


def with_order(job: Job, order: ScoringRequest) -> Job:
    return replace(job, request=to_json(order))


async def delivered(
    run: RunJob, order: ScoringRequest, *, seed: int = 0, files: Mapping[str, bytes] | None = None
) -> Baseline:
    job = Job(files=files or {}, seed=seed % 2**32, timeout=_TIMEOUTS_TO_PREPARE * order.timeout)
    evaluation = await run(with_order(job, order))
    if evaluation.timed_out:
        raise errors.TimeoutError(
            f"The tests or the workload took more than {job.timeout:g} s, {_TIMEOUTS_TO_PREPARE} times `timeout`.\n"
            "Raise that setting, or name fewer tests with --tests."
        )
    if evaluation.error:
        lacks_pytest = "No module named pytest" in evaluation.error
        raise errors.ExecutionError(evaluation.error + "\nInstall it: pip install pytest" * lacks_pytest)
    try:
        return from_plain(Baseline, json.loads(evaluation.answer))
    except (ValueError, TypeError, AttributeError) as error:
        raise errors.ExecutionError(f"The recording cannot be read ({error}).") from error


_STEPS: dict[Context, Step] = {
    "search": "search",
    "repeat": "measure",
    "verdict": "measure",
    "holdout": "holdout",
    "inspection": "final",
}


class FunctionScorer(Scorer):
    """The scorer of `evolve optimize` for functions."""

    def __init__(self, terms: OptimizeSpec) -> None:
        self._terms, self._order = terms, terms.order

    async def prepare(self, run_job: RunJob) -> None:
        """Record and generate the inputs, unless the run has stored them before."""
        self._project, self._database = self.setup.project, self.setup.database
        database, stored = self._database, self._database.log.get(BASELINE)
        self._run, self._seed = run_job, database.started.seed if database.started else 0
        baseline = from_plain(Baseline, stored) if stored else await self._learnt()
        self._order = replace(self._order, baseline=baseline)
        if not stored:
            database.store(database.log.put, BASELINE, baseline)
        if baseline.cases:
            database.notify(f"Candidates face {inputs_of(baseline)}.")
        for doubt in doubts(self._order, None, ()):
            database.notify(doubt, warning=True)

    async def score(self, request: ScoreRequest, run_job: RunJob) -> Evaluation:
        """Compare the program with the original in the sandbox, and measure both."""
        evaluation = await run_job(self._build_job(request.job, request.context))
        return self._add_fitness(evaluation) if evaluation.status == "ok" else evaluation

    def _build_job(self, job: Job, context: Context) -> Job:
        """Held-out cases never enter the sandbox of a job whose words could reach a prompt."""
        step, baseline = _STEPS[context], self._order.baseline
        holds_out = step == "holdout" and any(case.held and case.timed for case in baseline.cases)
        cases = [case if case.held == holds_out else replace(case, timed=False) for case in baseline.cases]
        is_checked = {"search": (False,), "holdout": (True,), "final": (False, True)}.get(step, ())
        cases = [case for case in cases if case.timed or case.warms or case.held in is_checked]
        suite = baseline.suite if step == "final" else replace(baseline.suite, passing=(), failing=())
        order = replace(self._order, step=step, baseline=replace(baseline, cases=tuple(cases), suite=suite))
        more = (
            20 * sum(case.seconds for case in cases)
            + 3 * suite.reaching_seconds
            + 4 * suite.seconds * (step == "final")
        )
        return with_order(replace(job, timeout=job.timeout + more), order)

    def _add_fitness(self, evaluation: Evaluation) -> Evaluation:
        weights = self._terms.blueprint.evaluators
        if len(weights) == 1:
            return evaluation
        weighed = sum(weight * evaluation.metrics.get(METRICS[name], 0) for name, weight in weights.items())
        return replace(evaluation, metrics={"fitness": weighed / sum(weights.values()), **evaluation.metrics})

    def report(self, winner: Program | None) -> ScorerReport:
        runs = self._database.evaluations(winner.id) if winner else []
        final = next((each.evaluation for each in reversed(runs) if each.context == "inspection"), None)
        timings = [each.evaluation for each in runs if each.context == "verdict"]
        return ScorerReport(checked=account(self._order, final), warnings=list(doubts(self._order, final, timings)))

    async def _learnt(self) -> Baseline:
        order, notify = self._order, self._database.notify
        if order.has_tests or order.workload:
            what = " and the ".join(["tests"] * order.has_tests + ["workload"] * bool(order.workload))
            notify(f"Running the {what}, and recording the calls.")
            order = replace(order, baseline=await self._delivered(replace(order, step="record"), self._tapped()))
            self._require_importable_tests(order.baseline.suite)
        order = replace(order, step="gather")
        notify(
            "Generating inputs, and trying them on the original."
            if order.keeps_behaviour
            else "Confirming the failures."
        )
        baseline = await self._delivered(order)
        if not order.keeps_behaviour:
            return _with_failures(baseline)
        if self._terms.optimize_request.drafts and (baseline.unchecked or not baseline.cases):
            baseline = await self._supplied(order, baseline)
        if not baseline.cases:
            raise ExecutionError(self._why_no_inputs(baseline))
        return baseline

    def _require_importable_tests(self, suite: Suite) -> None:
        """Going on without the only tests that name a target would give a winner that merely seems tested."""
        snapshot, order = self._project.snapshot, self._order
        names = {each.name.partition("#")[0].rpartition(".")[2].encode() for each in order.subjects}
        for path, error in suite.unimportable.items() if not (suite.reaching or suite.mendable) else ():
            if not order.workload and path in snapshot.hashes and names & set(re.findall(rb"\w+", snapshot.read(path))):
                raise ExecutionError(
                    f"{path} tests a target, and cannot be imported: {error}\n"
                    "Install what it needs, or list that in `extra_packages`. To do without it, add it to `exclude`."
                )

    async def _supplied(self, order: ScoringRequest, baseline: Baseline) -> Baseline:
        """With inputs from the model or, failing that, from guesses."""

        async def prove(generator: str) -> Baseline:
            return await self._delivered(replace(order, generator=generator))

        if ask := self.setup.ask:
            self._database.notify("No test or annotation gives inputs, so the model drafts them.")
            if found := await drafted_inputs(ask, self._database, self._project, prove):
                return found
        self._database.notify("Guessing at inputs: everyday values that the original takes without raising.")
        guessed = await self._delivered(replace(order, guesses=True))
        return guessed if guessed.cases else baseline

    async def _delivered(self, order: ScoringRequest, files: dict[str, bytes] | None = None) -> Baseline:
        return await delivered(self._run, order, seed=self._seed, files=files)

    def _tapped(self) -> dict[str, bytes]:
        subjects, modules = self._order.subjects, self._order.baseline.modules
        return {
            path: tapped(
                file.document, {n: each.name for n, each in enumerate(subjects) if each.path == path}, modules[path]
            )
            for path, file in self._project.sources.files.items()
        }

    def _why_no_inputs(self, baseline: Baseline) -> str:
        order, suite = self._order, baseline.suite
        names = ", ".join(each.name for each in order.subjects[:5])
        ran = (
            "The workload never calls it"
            if order.workload
            else f"None of the {len(suite.passing)} passing tests calls it"
        )
        why = (
            baseline.lack
            or f"{ran if order.has_tests or order.workload else 'There are no tests'}, and its annotations give none."
        )
        if suite.reaching and baseline.lack:
            return (
                f"The tests call {names}, but no call works outside its test, so no rewrite could be checked. {why}\n"
                "Have it take what it needs as plain arguments, or write a scorer: `evolve design` drafts one."
            )
        drafting = "" if self._terms.optimize_request.drafts else ", or let the model draft inputs with --draft-inputs"
        return (
            f"There is no input for {names}, so no rewrite could be checked. {why}{_failures(suite)}\n"
            f"Add a test that calls it or name it with --tests, annotate its parameters, give a --workload{drafting}."
        )


def _failures(suite: Suite) -> str:
    return f" These tests fail: {', '.join(suite.failing[:3])}.\n{suite.first_failure}" * bool(suite.failing)


def _with_failures(baseline: Baseline) -> Baseline:
    if baseline.suite.mendable:
        return baseline
    suite = baseline.suite
    raise ExecutionError(
        f"No failing test calls a target, so there is nothing to mend.{_failures(suite)}\n"
        "Write a test that shows the bug, or name the code that the failing tests run."
    )
