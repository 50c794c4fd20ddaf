"""Scores functions by what the original does, and by the project's tests."""

import asyncio
import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

from evolve import errors
from evolve.database.summary import BASELINE
from evolve.errors import ExecutionError
from evolve.events import Context
from evolve.program import Evaluation, Job, Program
from evolve.scorers.base import RunJob, Scorer, ScoreRequest, ScorerReport
from evolve.scorers.blueprints import METRICS
from evolve.scorers.function.context import add_prompt_context, quote_lines
from evolve.scorers.function.draft_inputs import draft_challenge, draft_inputs
from evolve.scorers.function.instrument import instrument
from evolve.scorers.function.report import (
    describe_best,
    describe_checks,
    describe_inputs,
    find_warnings,
    record_report,
    require_no_error,
    warn_of_missing_field,
    warn_of_noise,
)
from evolve.scorers.function.sandboxed.messages import (
    FAILED_TEST,
    MIN_CASES,
    TOO_FEW,
    Baseline,
    Case,
    CheckReport,
    ScoringRequest,
    Step,
    Suite,
)
from evolve.scorers.optimize_spec import OptimizeSpec
from evolve.serialization import from_plain, to_json
from evolve.text import list_some

_TIMEOUTS_TO_PREPARE = 30
"""A whole test suite may take this many times `timeout`, while each test may take `timeout` itself."""
_STEPS: dict[Context, Step] = {
    "search": "search",
    "repeat": "measure",
    "verdict": "measure",
    "holdout": "holdout",
}
_LEAD = 1.05
"""A program takes the lead if its score is this many times the leader's. A smaller step may be noise."""
_FULL_CHECK_SECONDS = 120
_QUICK_SUITE_SECONDS = 20
"""Every leader runs a test suite up to this long. Only a finalist runs a longer one."""


class FunctionScorer(Scorer):
    """The scorer of `evolve optimize` for functions."""

    def __init__(self, spec: OptimizeSpec) -> None:
        self._spec, self._request = spec, spec.scoring_request
        self._passed_holdout: set[str] = set()
        self._reports: dict[str, CheckReport] = {}
        """The full checks that programs have passed, by the digest of their files."""
        self._leading_score = 1.0
        self._confirming = asyncio.Lock()
        self._challenges: list[tuple[str, str]] = []
        """The model's generators of inputs, each after the id of the program that it was drafted against."""
        self._drafting = asyncio.Lock()

    async def prepare(self, run_job: RunJob) -> None:
        """Record and generate the inputs, unless the run has stored them before."""
        self._project, self._database = self.setup.project, self.setup.database
        database, stored = self._database, self._database.log.get(BASELINE)
        self._run, self._seed = run_job, database.started.seed if database.started else 0
        baseline = from_plain(Baseline, stored) if stored else await self._build_baseline()
        self._request = replace(self._request, baseline=baseline)
        if not stored:
            database.store(database.log.put, BASELINE, baseline)
        add_prompt_context(self._project, self._request)
        if baseline.cases:
            database.notify(f"Candidates face {describe_inputs(baseline)}.")
        for warning in find_warnings(self._request, None, ()):
            database.notify(warning, warning=True)

    async def score(self, request: ScoreRequest, run_job: RunJob) -> Evaluation:
        """Compare the program with the original in the sandbox, and measure both."""
        id, context = request.program.id, request.context
        if context == "inspection":
            self._database.notify(f"Giving {id} its last check.")
            checked = await self._inspect(request, run_job)
            return replace(checked, metrics={**request.program.metrics, **checked.metrics})
        build_job = partial(self._build_job, request.job, _STEPS[context], is_known=id in self._passed_holdout)
        tests, evaluation = self._request.baseline.suite.reaching, await run_job(build_job())
        if FAILED_TEST in (evaluation.error or "") and await self._confirm_tests() != tests:
            evaluation = await run_job(build_job())
        if evaluation.status != "ok":
            return evaluation
        if context == "holdout":
            self._passed_holdout.add(id)
        evaluation = self._add_fitness(evaluation)
        if context == "search" and request.program.parents and self._request.keeps_behaviour:
            return await self._check_if_leading(evaluation, request, run_job)
        return evaluation

    async def _confirm_tests(self) -> tuple[str, ...]:
        """Return the tests that call a target, without those that the original fails apart from the other tests.

        That is tried once, when a candidate first fails one of them.
        """
        async with self._confirming:
            request, baseline = self._request, self._request.baseline
            if not baseline.suite.reaching_seconds:
                asked = replace(request, step="confirm", baseline=Baseline(suite=baseline.suite))
                originals = {path: request.original_source(path) for path in request.originals}
                suite = (await self._fetch_baseline(asked, originals)).suite
                self._request = replace(request, baseline=replace(baseline, suite=suite))
        return self._request.baseline.suite.reaching

    async def _check_if_leading(self, evaluation: Evaluation, request: ScoreRequest, run_job: RunJob) -> Evaluation:
        """Give a program that takes the lead its full check, so that a counterexample still reaches the model."""
        score = evaluation.metrics.get(self._spec.blueprint.metric, 0)
        if score <= _LEAD * self._leading_score:
            return evaluation
        if isinstance(report := await self._check_fully(request, run_job), Evaluation):
            return report
        if report.unchecked:
            lines = quote_lines(self._project, request.program, report.unchecked)
            note = f"It cannot win unless an input runs these new lines. None has, so do without them:\n{lines}"
            return replace(evaluation, notes={**evaluation.notes, "unchecked lines": note})
        self._leading_score = max(score, self._leading_score)
        return evaluation

    async def _check_fully(self, request: ScoreRequest, run_job: RunJob) -> CheckReport | Evaluation:
        """Return the report of the full check with the model's inputs, or its failure. Code is checked only once."""
        digest = hashlib.sha256(repr(sorted(request.job.files.items())).encode()).hexdigest()
        if digest not in self._reports:
            report = await self._run_check(request, run_job, "full")
            if isinstance(report, CheckReport) and (generator := await self._get_challenge(0, request.program, report)):
                report = await self._run_check(request, run_job, "challenge", report, generator)
            if isinstance(report, Evaluation):
                return report
            self._reports[digest] = report
        return self._reports[digest]

    async def _get_challenge(self, number: int, program: Program, report: CheckReport) -> str:
        """Return one of the model's generators of inputs. It is drafted against the first program that needs it."""
        database, ask = self._database, self.setup.ask
        async with self._drafting:
            if number == len(self._challenges) and ask and database.tally.charges.answers:
                generator = await draft_challenge(ask, database, self._project, program, report.unchecked, number)
                self._challenges.append((program.id, generator))
        return self._challenges[number][1] if number < len(self._challenges) else ""

    async def _run_check(
        self, request: ScoreRequest, run_job: RunJob, step: Step, report: CheckReport | None = None, generator: str = ""
    ) -> CheckReport | Evaluation:
        """Run one step of the full check, and return its report or its failure."""
        job = self._build_job(replace(request.job, audit=False), step, report=report, generator=generator)
        checked = await run_job(job)
        return from_plain(CheckReport, json.loads(checked.answer)) if checked.status == "ok" else checked

    async def _inspect(self, request: ScoreRequest, run_job: RunJob) -> Evaluation:
        """Give a finalist its last check: the full one, and a refusal if new lines never ran.

        If the model's inputs were aimed at another program's lines, it is asked once more before that refusal.
        """
        if not self._request.keeps_behaviour:
            return await run_job(self._build_job(request.job, "last"))
        report = await self._check_fully(request, run_job)
        if isinstance(report, CheckReport) and (report.missed or self._step_for_all_tests == "last"):
            report = await self._run_check(request, run_job, "last", report)
        was_aimed_elsewhere = self._challenges and self._challenges[0][0] != request.program.id
        if isinstance(report, CheckReport) and report.unchecked and was_aimed_elsewhere:
            generator = await self._get_challenge(1, request.program, report)
            report = await self._run_check(request, run_job, "challenge", report, generator) if generator else report
        if isinstance(report, Evaluation):
            return report
        if report.unchecked:
            lines = list_some(report.unchecked)
            return Evaluation(error=f"No input runs its new code at {lines}. Add a test whose call would run it.")
        return record_report(report)

    @property
    def _step_for_all_tests(self) -> Step:
        is_quick = self._request.baseline.suite.seconds <= _QUICK_SUITE_SECONDS
        return "full" if is_quick and self._request.keeps_behaviour else "last"

    def _build_job(
        self, job: Job, step: Step, *, is_known: bool = False, report: CheckReport | None = None, generator: str = ""
    ) -> Job:
        """Add the scoring request for a step to a job, and extend its timeout.

        A program that `is_known` to match on the held-out cases is only measured there.
        """
        baseline = self._request.baseline
        holds_out = step == "holdout" and any(case.is_held_out and case.timed for case in baseline.cases)
        step = "measure" if step == "holdout" and is_known else step
        timed = (case if case.is_held_out == holds_out else replace(case, timed=False) for case in baseline.cases)
        cases = tuple(case for case in timed if _is_needed(case, step))
        runs_all = step == self._step_for_all_tests
        suite = baseline.suite if runs_all else replace(baseline.suite, passing=(), failing=())
        request = replace(self._request, step=step, baseline=replace(baseline, cases=cases, suite=suite))
        if report:
            request = replace(request, report=report, generator=generator)
        extra_seconds = 20 * sum(case.seconds for case in cases) + 3 * (suite.reaching_seconds or suite.seconds)
        extra_seconds += 4 * suite.seconds if runs_all else 0
        extra_seconds += _FULL_CHECK_SECONDS if step in ("full", "challenge", "last") else 0
        return _with_request(replace(job, timeout=job.timeout + extra_seconds), request)

    def _add_fitness(self, evaluation: Evaluation) -> Evaluation:
        """Add `fitness`, the weighted mean of the metrics, if the blueprint has several evaluators."""
        weights = self._spec.blueprint.evaluators
        if len(weights) == 1:
            return evaluation
        weighted = sum(weight * evaluation.metrics.get(METRICS[name], 0) for name, weight in weights.items())
        return replace(evaluation, metrics={"fitness": weighted / sum(weights.values()), **evaluation.metrics})

    def report(self, winner: Program | None) -> ScorerReport:
        """Say what was checked, and warn about what was not."""
        runs = self._database.evaluations(winner.id) if winner else []
        final = next((each.evaluation for each in reversed(runs) if each.context == "inspection"), None)
        timings = [each.evaluation for each in runs if each.context == "verdict"]
        controls = [each.evaluation for each in self._database.evaluations(f"{self._database.run}.0")]
        return ScorerReport(
            checked=describe_checks(self._request, final),
            verdict=() if winner else self._explain_no_gain(),
            warnings=[
                *find_warnings(self._request, final, timings),
                *warn_of_missing_field([each.evaluation for each in runs]),
                *warn_of_noise(controls),
            ],
        )

    def _explain_no_gain(self) -> list[str]:
        """Say what became of the best candidate, unless the verdict has tested it and so says that itself."""
        database = self._database
        candidates = [each for each in database.programs() if each.parents]
        best = describe_best(candidates, database.ranking)
        is_tested = any(
            run.context in ("holdout", "verdict") for each in candidates for run in database.evaluations(each.id)
        )
        return [best] if best and not is_tested else []

    async def _build_baseline(self) -> Baseline:
        """Record, generate and select the inputs. Raises `ExecutionError` if no candidate could be checked."""
        request, notify = self._request, self._database.notify
        if request.has_tests or request.workload:
            if request.has_tests and request.workload:
                what = "tests and the workload"
            else:
                what = "tests" if request.has_tests else "workload"
            notify(f"Running the {what}, and recording the calls.")
            request = replace(
                request, baseline=await self._fetch_baseline(replace(request, step="record"), self._instrument_files())
            )
            self._require_importable_tests(request.baseline.suite)
        request = replace(request, step="gather")
        notify(
            "Generating inputs, and trying them on the original."
            if request.keeps_behaviour
            else "Confirming the failures."
        )
        baseline = await self._fetch_baseline(request)
        if not request.keeps_behaviour:
            return _require_fixable_tests(baseline)
        if self._spec.optimize_request.drafts and (baseline.unchecked or not baseline.cases):
            baseline = await self._draft_or_guess_inputs(request, baseline)
        if not baseline.cases:
            raise ExecutionError(self._explain_no_inputs(baseline))
        return baseline

    def _require_importable_tests(self, suite: Suite) -> None:
        """Raise `ExecutionError` if the only tests that name a target cannot be imported.

        Going on without them would give a winner that only seems to be tested.
        """
        snapshot, request = self._project.snapshot, self._request
        if request.workload or suite.reaching or suite.fixable:
            return
        names = {each.name.partition("#")[0].rpartition(".")[2].encode() for each in request.targets}
        for path, error in suite.unimportable.items():
            if path in snapshot.hashes and names & set(re.findall(rb"\w+", snapshot.read(path))):
                raise ExecutionError(
                    f"{path} tests a target, and cannot be imported: {error}\n"
                    "Install what it needs, or list that in `extra_packages`. To do without it, add it to `exclude`."
                )

    async def _draft_or_guess_inputs(self, request: ScoringRequest, baseline: Baseline) -> Baseline:
        """Return a baseline with inputs from the model or, failing that, from guesses."""

        async def try_generator(generator: str) -> Baseline:
            return await self._fetch_baseline(replace(request, generator=generator))

        if ask := self.setup.ask:
            self._database.notify("No test or annotation gives inputs, so the model drafts them.")
            if found := await draft_inputs(ask, self._database, self._project, try_generator):
                return found
        self._database.notify("Guessing at inputs: everyday values that the original takes without raising.")
        guessed = await self._fetch_baseline(replace(request, guesses=True))
        return guessed if guessed.cases else baseline

    async def _fetch_baseline(self, request: ScoringRequest, files: dict[str, bytes] | None = None) -> Baseline:
        return await fetch_baseline(self._run, request, seed=self._seed, files=files)

    def _instrument_files(self) -> dict[str, bytes]:
        targets, modules = self._request.targets, self._request.baseline.modules
        return {
            path: instrument(
                file.document, {n: each.name for n, each in enumerate(targets) if each.path == path}, modules[path]
            )
            for path, file in self._project.sources.files.items()
        }

    def _explain_no_inputs(self, baseline: Baseline) -> str:
        request, suite = self._request, baseline.suite
        names = ", ".join(each.name.partition("#")[0] for each in request.targets[:5])
        if baseline.why_no_cases.startswith(TOO_FEW):
            return (
                f"There are too few inputs to check a rewrite of {names}. {baseline.why_no_cases}\n"
                f"Add tests that call it with at least {MIN_CASES} different inputs, or annotate its parameters."
            )
        if baseline.why_no_cases:
            why = baseline.why_no_cases
        elif request.workload:
            why = "The workload never calls it, and its annotations give none."
        elif request.has_tests:
            why = f"None of the {len(suite.passing)} passing tests calls it, and its annotations give none."
        else:
            why = "There are no tests, and its annotations give none."
        if suite.reaching and baseline.why_no_cases:
            return (
                f"The tests call {names}, but no call can be repeated, alone or in its test, so no rewrite could be "
                f"checked. {why}\n"
                "Have it take what it needs as plain arguments, or write a scorer: `evolve design` drafts one."
            )
        drafting = "" if self._spec.optimize_request.drafts else ", or let the model draft inputs with --draft-inputs"
        return (
            f"There is no input for {names}, so no rewrite could be checked. {why}{_describe_failures(suite)}\n"
            f"Add a test that calls it or name it with --tests, annotate its parameters, give a --workload{drafting}."
        )


async def fetch_baseline(
    run: RunJob, request: ScoringRequest, *, seed: int = 0, files: Mapping[str, bytes] | None = None
) -> Baseline:
    """Run a step that examines the original in the sandbox, and return the baseline that it produces.

    Raises `errors.TimeoutError` if the job takes too long, and `ExecutionError` if it fails.
    """
    job = Job(files=files or {}, seed=seed % 2**32, timeout=_TIMEOUTS_TO_PREPARE * request.timeout)
    evaluation = await run(_with_request(job, request))
    if evaluation.timed_out:
        raise errors.TimeoutError(
            f"The tests or the workload took more than {job.timeout:g} s, {_TIMEOUTS_TO_PREPARE} times `timeout`.\n"
            "Raise that setting, or name fewer tests with --tests."
        )
    require_no_error(evaluation)
    try:
        return from_plain(Baseline, json.loads(evaluation.answer))
    except (ValueError, TypeError, AttributeError) as error:
        raise ExecutionError(f"The recording cannot be read ({error}).") from error


def _is_needed(case: Case, step: Step) -> bool:
    """Return whether a step gets the case. No held-out case enters a job whose output could reach a prompt."""
    if step == "last" or case.timed or case.is_warmup:
        return True
    if step == "holdout":  # The recorded calls say which fields an input must have.
        return case.is_held_out or case.origin == "recorded"
    return step != "measure" and not case.is_held_out


def _with_request(job: Job, request: ScoringRequest) -> Job:
    return replace(job, request=to_json(request))


def _describe_failures(suite: Suite) -> str:
    if not suite.failing:
        return ""
    return f" These tests fail: {', '.join(suite.failing[:3])}.\n{suite.first_failure}"


def _require_fixable_tests(baseline: Baseline) -> Baseline:
    """Return the baseline, or raise `ExecutionError` if no failing test calls a target."""
    if baseline.suite.fixable:
        return baseline
    suite = baseline.suite
    raise ExecutionError(
        f"No failing test calls a target, so there is nothing to fix.{_describe_failures(suite)}\n"
        "Write a test that shows the bug, or name the code that the failing tests run."
    )
