"""The run of a whole program. It works down the list of hot spots, combines the gains, and gives the one verdict."""

import asyncio
import math
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, replace

from evolve.database import ProgramDatabase
from evolve.database.programs import stage_run_id
from evolve.database.summary import HOT_SPOT_STATE, PLAN_STATE, WORKLOAD_TIME, load_sources
from evolve.database.verdict_record import ComparedRuns, FinalistOutcome, FinalistRecord
from evolve.errors import ExecutionError, InvalidConfigError, SandboxError
from evolve.events import Answered, Context, Evaluated, Event, Notice, Proposed, Unanswered
from evolve.program import STARTER, Evaluation, Job, Program
from evolve.proposers import Proposal
from evolve.result import HotSpot, Result, Version, WorkloadTime
from evolve.runner.hot_spots import describe_program, format_hot_spots
from evolve.runner.plans.budget import Amounts
from evolve.runner.plans.spending import PlanSpending
from evolve.runner.plans.stages import Stage
from evolve.runner.plans.state import (
    LiveAttempt,
    PlanState,
    StageAttempt,
    StageState,
    add_stage_results,
    catch_up,
    update_spending,
)
from evolve.runner.whole_program.steps import HotSpotState, HotSpotStep, StepStatus, format_factor
from evolve.runner.whole_program.verdict import WorkloadComparison, describe_time
from evolve.scorers.function.sandboxed.messages import FunctionTarget
from evolve.scorers.function.targets import label_of
from evolve.scorers.optimize_spec import OptimizeSpec
from evolve.scorers.speedup import describe_speedup, is_timing
from evolve.scorers.workload.sandboxed.messages import Profile, ProfiledFunction
from evolve.scorers.workload.scorer import TIMEOUTS_FOR_A_PROGRAM, WorkloadScorer, fetch_profile
from evolve.search.comparison import FailedRunError
from evolve.search.run import Run
from evolve.search.verdict import Verdict
from evolve.serialization import from_plain
from evolve.text import first_line, format_count, last_line

_SLOWER = 0.05
"""A gain in a function is dropped if the workload is slower with it by this much, in every one of a few runs."""
_LEAST_BUILTIN_SECONDS = 20
_SHOWN_AGAIN = 5
BuildStage = Callable[[Run, str, HotSpotStep, Mapping[str, bytes], Amounts, ExitStack], Run]


@dataclass(kw_only=True)
class WholeProgramRun(Run):
    """A run whose stages each search one hot spot. Its own programs are the original, and that with each gain added."""

    spec: OptimizeSpec
    caps: Amounts
    """The limits of all the stages together."""
    is_paid: bool
    build_stage: BuildStage

    def __post_init__(self) -> None:
        super().__post_init__()
        assert isinstance(self.scorer, WorkloadScorer)
        self._scorer, log = self.scorer, self.database.log
        profile = self.spec.profile or Profile()
        stored, plan, time = log.get(HOT_SPOT_STATE), log.get(PLAN_STATE), log.get(WORKLOAD_TIME)
        self.search_state = from_plain(HotSpotState, stored) if stored else HotSpotState(first=profile, latest=profile)
        self._plan = from_plain(PlanState, plan) if plan else PlanState()
        self._time = from_plain(WorkloadTime, time) if time else None
        catch_up(self._plan, self.database.storage)
        self._live: dict[str, LiveAttempt] = {}
        self._shows_stage = True
        self._spending = PlanSpending(self, self._plan, self.caps, self._live)
        self._is_timed = bool(self.spec.optimize_request.workload)
        """Whether the program's own time decides. That of tests or benchmarks says little about what users run."""
        if not self._is_timed:
            self._scorer.known_speedups[f"{self.database.run}.0"] = 1.0

    async def run(self) -> Result:
        """Store the hot spots before anything else, so that a resumed run has them."""
        self._save()
        return await super().run()

    async def search(self) -> None:
        """Take up one hot spot after another, while the budget lasts."""
        if (steps := self.search_state.steps) and steps[-1].status == "searching":
            await self._run_stage(steps[-1])  # It may lack only its verdict, which needs no budget.
        await self._combine_found()
        while True:
            await self.budget.steering.wait_if_paused()
            if self._spending.is_over() or not (step := await self._find_next_step()):
                break
            await self._run_stage(step)
            await self._combine_found()
        self.budget.stop("hot_spots")  # Any other reason has come first.

    def so_far(self) -> Result:
        """Return the result so far, with the hot spots, and with the stages' candidates and what they spent."""
        for each in self._live.values():
            each.update()
        state, stages = self.search_state, [Stage(name=name) for name in self._plan.stages]
        hot_spots = [
            HotSpot(target=self._label(each.target), share=each.share, outcome=state.describe_outcome(each.target))
            for each in state.first.functions
        ]
        result = add_stage_results(super().so_far(), stages, self._plan, self.budget.stop_reason)
        return replace(result, hot_spots=hot_spots, workload=self._time)

    def progress(self) -> float:
        """Return the largest share of any budget that is used."""
        left = self._spending.left()
        return min(1, max((1 - left[key] / limit for key, limit in self.caps.items() if limit), default=0))

    def spent(self) -> dict[str, tuple[float, float]]:
        """Return what all the stages have used of the run's limits."""
        return self._spending.spent()

    def get_program(self, id: str) -> Program:
        """Return one of the run's own programs."""
        program = self.database.get(id)
        assert program
        return program

    @property
    def _combined(self) -> Program:
        """The program with all the gains so far."""
        gains = self.search_state.gains
        return self.get_program(gains[-1].program) if gains else self.candidates.original

    async def _find_next_step(self) -> HotSpotStep | None:
        """Begin the next step, if a hot spot is left."""
        state = self.search_state
        if state.profiled_gains != len(state.gains):
            await self._profile_again()
        if self._spending.is_over() or not (functions := state.list_open()):
            return None
        function, callers = functions[0], state.choose_callers(functions[0])
        name = f"{len(state.steps) + 1}. {self._label(function.target).partition('::')[2]}"
        step = HotSpotStep(name=f"{name} and callers" if callers else name, function=function, callers=callers)
        dropped = [each for each in state.list_steps(function.target) if each.winner and each.status == "no_gain"]
        step.lesson = dropped[-1].verdict if dropped else ""
        budget = self._allot(functions)
        attempt = StageAttempt(run=stage_run_id(self.database.run, step.name, 0), budget=budget)
        self._plan.stages[step.name] = StageState(budget=budget, attempts=[attempt])
        state.steps.append(step)
        self._save()
        return step

    def _allot(self, functions: list[ProfiledFunction]) -> dict[str, float]:
        """Return the first function's part of the budget. A model's is a number of proposals."""
        state, left = self.search_state, self._spending.left()
        affordable = [left[key] // price for key, price in self._spending.request.items() if price and key in left]
        room = min([left.get("iterations", math.inf), *affordable])
        proposals = state.allot_proposals(functions, room, is_paid=self.is_paid)
        budget = {} if proposals == math.inf else {"iterations": proposals}
        if not self.is_paid:
            share = state.share_of_budget(functions)
            least = {"max_time": _LEAST_BUILTIN_SECONDS, "max_evaluations": 10}
            budget |= {key: max(least[key], round(left[key] * share)) for key in least.keys() & left.keys()}
        return budget

    async def _profile_again(self) -> None:
        """Profile the program with its gains. If that fails, the shares stay as they were."""
        state, scoring = self.search_state, replace(self.spec.scoring_request, targets=self.spec.scope)
        self.database.notify(f"Profiling {describe_program(self.spec)} again, with the gains so far.")
        try:
            profile = await fetch_profile(self._run_job, scoring, self._project.sources.render(self._combined))
        except SandboxError:
            raise
        except ExecutionError as error:
            self.database.notify(f"That failed, so the earlier profile stands. {last_line(str(error))}")
        else:
            ours = set(self.spec.scoring_request.targets)
            functions = tuple(
                replace(each, callers=tuple(caller for caller in each.callers if caller in ours))
                for each in profile.functions
                if each.target in ours
            )
            state.latest = replace(profile, functions=functions)
            if functions:
                self.database.notify(format_hot_spots("Now:", functions[:_SHOWN_AGAIN], self.spec.scope))
        state.profiled_gains = len(state.gains)
        self._save()

    async def _run_job(self, job: Job) -> Evaluation:
        assert self.slots
        async with self.slots.taken(self.database.run):
            return await self.executor.run(job)

    async def _run_stage(self, step: HotSpotStep) -> None:
        """Carry out a step's run. If this is cancelled, the run still gives its verdict."""
        attempt = self._plan.stages[step.name].attempts[0]
        room = {key: left + attempt.used.get(key, 0) for key, left in self._spending.left().items()}
        budget = {
            key: min(attempt.budget.get(key, math.inf), room.get(key, math.inf)) for key in {*room, *attempt.budget}
        }
        budget = {key: _to_setting(key, amount) for key, amount in budget.items()}
        self._announce(step, attempt.run, budget)
        with ExitStack() as resources:
            files = self._project.sources.render(self._combined)
            try:
                run = self.build_stage(self, attempt.run, step, files, budget, resources)
            except InvalidConfigError as error:
                if type(error) is not InvalidConfigError:
                    raise
                self._end_step(step, "skipped", first_line(str(error)))
                return
            run.budget.shared = self._spending.waiting_line
            run.database.streaming = self.database.streaming
            run.database.subscribe(lambda event: self._on_stage_event(attempt, run, event))
            self._live[attempt.run] = LiveAttempt(attempt, run)
            running = asyncio.create_task(run.run())
            try:
                await asyncio.shield(running)
            except asyncio.CancelledError:
                self._shows_stage = False  # The user has been told already.
                run.interrupt()
                self._shows_stage = True
                await running
                raise
            finally:
                self._live.pop(attempt.run).update()
                self._note_outcome(step, run)

    def _announce(self, step: HotSpotStep, id: str, budget: Amounts) -> None:
        callers = " and ".join(self._label(each).partition("::")[2] for each in step.callers)
        along = f", together with {callers}" if callers else ""
        proposals = f", with {format_count(int(budget['iterations']), 'proposal')}" if "iterations" in budget else ""
        self.database.notify(f"Working on {self._label(step.function.target)}{along}{proposals} (run {id}).")

    def _note_outcome(self, step: HotSpotStep, run: Run) -> None:
        """Store how a step's run ended. One that was cut short without a winner stays open, to be resumed."""
        result, error = run.database.result, run.budget.error
        is_refused = isinstance(error, ExecutionError) and not isinstance(error, SandboxError)
        if result and run.winner:
            step.winner, step.idea = run.winner.id, run.winner.idea
            step.speedup = result.best.metrics["speedup"] / result.baseline.metrics["speedup"]
            step.checked, step.warnings = result.checked, result.warnings
            self._end_step(step, "found", result.verdict)
        elif result and is_refused and not result.counts.proposed:
            self._end_step(step, "skipped", first_line(str(error)))
            return
        elif result and result.status == "completed" and (result.counts.proposed or not self._spending.is_over()):
            self._end_step(step, "no_gain", result.verdict)
        if error:
            self.budget.fail(error)
        elif result and result.stop_reason in ("cost", "tokens"):
            self.budget.stop(result.stop_reason)
        self._save()

    def _end_step(self, step: HotSpotStep, status: StepStatus, verdict: str) -> None:
        step.status, step.verdict = status, verdict
        entry, label = self._plan.stages[step.name], self._label(step.function.target)
        entry.status = "skipped" if status == "skipped" else "completed"
        entry.attempts[0].stop_reason = "iterations"
        self._save()
        if status in ("skipped", "no_gain"):
            self.database.notify(f"{'Skipped' if status == 'skipped' else 'No gain in'} {label}. {verdict}")

    async def _combine_found(self) -> None:
        """Add a stage's winner to the gains so far, unless the whole program fails or is slower with it."""
        state = self.search_state
        if not state.steps or (step := state.steps[-1]).status != "found":
            return
        before, label = self._combined, self._label(step.function.target)
        if not (child := self.database.get(step.program) if step.program else None):
            step.program = self.candidates.next_id()
            self._save()
            along = ", with its callers," if step.callers else ""
            idea = f"{label}{along} is {format_factor(step.speedup)} times faster."
            proposal = Proposal(code=self._read_winner(step), idea=f"{idea} {step.idea}".strip(), applied_by=STARTER)
            child = self.candidates.make(before, step.program, proposal)
        if not self._is_timed:
            self._scorer.known_speedups[child.id] = state.estimate_speedup([step])
        if child.status == "pending":
            await self.candidates.score(child)
        if why := await self._find_flaw(self.get_program(child.id), before):
            self._end_step(step, "no_gain", f"Its faster version was dropped. {why}")
            return
        step.status = "gained"
        self._save()
        self.budget.note_best(self.get_program(child.id).metrics)

    def _read_winner(self, step: HotSpotStep) -> dict[str, str]:
        """Return the text of the files of a stage's winner."""
        database = ProgramDatabase(self.database.storage, step.winner.rpartition(".")[0])
        winner = database.get(step.winner)
        assert winner and database.started
        return load_sources(database.log, database.started).whole(winner)

    async def _find_flaw(self, program: Program, before: Program) -> str:
        """Say why a program may not take the place of the one before it, or return nothing."""
        if program.status != "ok":
            return _describe_error(program.error or "")
        if not self._is_timed or program.metrics["speedup"] * (1 + _SLOWER) >= before.metrics["speedup"]:
            return ""
        comparison = WorkloadComparison(self, program, before, self.database.notify)
        try:
            is_slower = await comparison.is_always_slower(_SLOWER)
        except FailedRunError as failure:
            return _describe_error(failure.evaluation.error or "")
        return f"It makes the workload slower: {describe_time(comparison.time)}." if is_slower else ""

    async def score(self, program: Program, context: Context) -> Evaluation:
        """Score a program with nothing else running, as a timing needs."""
        return await self.evaluator.score(program, context, alone=True)

    async def give_verdict(self) -> Verdict:
        """Check the combined patch with the whole suite, and time the program with and without it."""
        await self._combine_found()
        state, winner, original = self.search_state, self._combined, self.candidates.original
        self._scorer.checked_before = ["Each changed function has passed a comparison with its earlier version."]
        untried = [each for each in state.first.functions if not state.describe_outcome(each.target)]
        more = f"The budget did not reach {format_count(len(untried), 'hot spot')}. Raise it and add --resume."
        lines = (
            [more] if untried and self.budget.stop_reason not in ("interrupted", "stopped", "error", "target") else []
        )
        if not state.gains:
            tried = [f"{self._label(step.function.target)}: {step.verdict}" for step in state.steps if step.verdict]
            return self._refuse(["No hot spot was made faster.", *list(dict.fromkeys(tried))[:_SHOWN_AGAIN], *lines])
        if earlier := self._find_earlier_verdict():
            return earlier
        self.budget.cap.verdict_share = None  # What was kept for it may now be spent.
        self.database.notify(f"Checking the combined patch of {format_count(len(state.gains), 'gain')}.")
        if error := (await self.score(winner, "inspection")).error:
            return self._refuse(
                [f"The combined patch, {winner.id}, failed its last check: {last_line(error)}"], "check"
            )
        comparison = WorkloadComparison(self, winner, original, self.database.notify)
        try:
            is_faster = await self._time_program(comparison)
        except FailedRunError as failure:
            who = "original" if failure.program is original else f"combined patch, {winner.id},"
            return self._refuse(
                [f"The {who} failed when it was timed. {_describe_error(failure.evaluation.error or '')}"],
                "unfinished" if failure.program is original else "failed",
            )
        if not is_faster:
            return self._refuse(
                [
                    f"The faster functions do not show a gain of {self.min_gain:.0%} (`min_gain`) in the workload: "
                    f"{describe_time(comparison.time)}. To see them anyway: evolve diff {winner.id}",
                    *lines,
                ],
                "min_gain",
                comparison.compared,
            )
        return self._accept(winner, comparison, lines)

    async def _time_program(self, comparison: WorkloadComparison) -> bool:
        """Time the command, if there is one, and return false if its time decides and shows no gain."""
        if not self.spec.scoring_request.workload:
            return True
        self.database.notify(f"Timing {describe_program(self.spec)} with and without it, in turns.")
        is_faster = True
        if self._is_timed:
            is_faster = await comparison.test_for_gain(self.min_gain, TIMEOUTS_FOR_A_PROGRAM * self.timeout)
        else:
            await comparison.measure()
        self._time = comparison.time
        self.database.store(self.database.log.put, WORKLOAD_TIME, self._time)
        return is_faster

    def _accept(self, winner: Program, comparison: WorkloadComparison, lines: list[str]) -> Verdict:
        state, time = self.search_state, self._time
        if self._is_timed and time:
            before = {"speedup": 1.0, "seconds": time.before, "original_seconds": time.before}
            after = {"speedup": time.before / time.after, "seconds": time.after, "original_seconds": time.before}
            runs = format_count(time.runs, "fresh run")
            reason = f"{describe_speedup(after)}. That is the whole workload, by the median of {runs} of each."
        else:
            before, after = {"speedup": 1.0}, {"speedup": state.estimate_speedup()}
            reason = f"{format_factor(after['speedup'])} times faster. That is the hot spots of "
            reason += f"{describe_program(self.spec)} together, by the timing of each."
            reason += f" One pass of the benchmarks: {describe_time(time)}." if time else ""
        warned: dict[str, dict[str, None]] = {}
        for step in state.gains:
            for warning in step.warnings:
                warned.setdefault(warning, {})[self._label(step.function.target).partition("::")[2]] = None
        return Verdict(
            reason="\n".join([reason, *lines]),
            baseline=Version(id=self.candidates.original.id, metrics=before),
            best=Version(id=winner.id, metrics=after),
            winner=winner,
            gain=comparison.gain if self._is_timed else None,
            warnings=tuple(f"{', '.join(names)}: {warning}" for warning, names in warned.items()),
            finalists=self._record_finalists("winner", "", comparison.compared),
        )

    def _refuse(
        self, lines: list[str], outcome: FinalistOutcome = "unfinished", runs: ComparedRuns | None = None
    ) -> Verdict:
        original = self.candidates.original
        seconds = self._time.before if self._time and self._is_timed else original.metrics.get("seconds")
        timing = {"seconds": seconds, "original_seconds": seconds} if seconds else {}
        version = Version(id=original.id, metrics={**original.metrics, "speedup": 1.0, **timing})
        finalists = self._record_finalists(outcome, lines[0], runs)
        return Verdict(reason="\n".join(lines), baseline=version, best=version, finalists=finalists)

    def _record_finalists(
        self, outcome: FinalistOutcome, reason: str, runs: ComparedRuns | None
    ) -> tuple[FinalistRecord, ...]:
        """Return the record of the combined patch, and of each program that was dropped for slowing the workload."""

        def record(program: Program, outcome: FinalistOutcome, reason: str) -> FinalistRecord:
            score = program.metrics.get("speedup")
            return FinalistRecord(id=program.id, outcome=outcome, reason=reason, metric="speedup", search_score=score)

        state = self.search_state
        combined = [replace(record(self._combined, outcome, reason), fresh=runs)] if state.gains else []
        dropped = [
            (self.get_program(each.program), each) for each in state.steps if each.program and each.status == "no_gain"
        ]
        return (*combined, *(record(each, "slower", step.verdict) for each, step in dropped if each.status == "ok"))

    def _on_stage_event(self, attempt: StageAttempt, run: Run, event: Event) -> None:
        """Follow what a stage spends, and show what it does."""
        if isinstance(event, Answered):
            self._spending.record_answer(run, event)
        if isinstance(event, Answered | Unanswered | Evaluated):
            update_spending(attempt, run.database.tally)
            if self.caps.keys() - {"max_time", "iterations"}:
                self._spending.is_over()
        if self._shows_stage and (text := _describe_event(event, every_candidate=self.is_paid)):
            self.database.notify(f"  {text}")

    def _label(self, target: FunctionTarget) -> str:
        return label_of(target, self.spec.scope)

    def _save(self) -> None:
        self.database.store(self.database.log.put, PLAN_STATE, self._plan)
        self.database.store(self.database.log.put, HOT_SPOT_STATE, self.search_state)


def _to_setting(key: str, amount: float) -> float:
    """Return an amount as its setting takes it. Only `iterations` may be 0."""
    if key in ("max_time", "max_cost"):
        return max(amount, 1e-9)
    return round(amount) if key == "iterations" else max(1, round(amount))


def _describe_event(event: Event, *, every_candidate: bool) -> str:
    """Return a line on an event of a stage, or nothing if the user need not hear of it."""
    if isinstance(event, Notice):
        return event.text
    if every_candidate and isinstance(event, Proposed) and event.program.error:
        return f"{event.program.id} {event.program.status}: {first_line(event.program.error):.150}"
    if (
        every_candidate
        and isinstance(event, Evaluated)
        and event.context == "search"
        and not event.program.endswith(".0")
    ):
        if error := event.evaluation.error:
            return f"{event.program} {event.evaluation.status}: {last_line(error):.150}"
        if is_timing(event.evaluation.metrics):
            return f"{event.program} is {describe_speedup(event.evaluation.metrics)}."
    return ""


def _describe_error(error: str) -> str:
    """Return an error's first line, which says what failed, and its last, which is most often the cause."""
    return " ".join(dict.fromkeys([first_line(error), last_line(error)]))
