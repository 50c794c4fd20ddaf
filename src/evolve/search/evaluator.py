"""Scores programs through the scorer and the executor, and records each evaluation."""

import asyncio
import math
import time
import zlib
from collections import Counter, deque
from collections.abc import AsyncIterator, Callable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass, replace
from functools import lru_cache, partial
from pathlib import PurePosixPath
from typing import TYPE_CHECKING

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from evolve import errors
from evolve.database import ProgramDatabase
from evolve.errors import SandboxError
from evolve.events import Context, Evaluated
from evolve.executor import Executor
from evolve.program import GIVES_NONE, Cutoff, Evaluation, Job, Program, number_of
from evolve.scorers.base import RunJob, Scorer, ScoreRequest, ScorerSetup, fail_as_cheat
from evolve.search.solutions import Solutions
from evolve.source.cheat_checks import describe_cheat
from evolve.source.project import Project
from evolve.source.snapshot import Snapshot
from evolve.text import list_some

if TYPE_CHECKING:
    from evolve.proposers.llm.reply import Message, Reply
    from evolve.proposers.llm.router import ModelRouter, Purpose


class Slots:
    """The evaluations that may run at once, which several runs may share.

    A free slot goes to the run that holds the fewest, and of those to the one that was served longest ago.
    """

    def __init__(self, size: int) -> None:
        self.size = size
        self._held: Counter[str] = Counter()
        self._waiting: dict[str, deque[tuple[asyncio.Future[None], int]]] = {}

    @property
    def idle(self) -> int:
        """The number of slots that nobody holds or waits for."""
        return 0 if self._waiting else self.size - self._held.total()

    @asynccontextmanager
    async def taken(self, run: str, *, alone: bool = False) -> AsyncIterator[None]:
        """Wait for a slot, and hold it until the block ends.

        `alone` takes them all, so that nothing disturbs a timing.
        """
        turn, count = asyncio.get_running_loop().create_future(), self.size if alone else 1
        self._waiting.setdefault(run, deque()).append((turn, count))
        self._admit()
        try:
            await turn
            yield
        finally:
            if not turn.cancelled():
                self._held -= Counter({run: count})
            self._admit()

    def _admit(self) -> None:
        while self._waiting:
            run = min(self._waiting, key=self._held.__getitem__)
            turn, count = self._waiting[run][0]
            if not turn.cancelled():
                if self._held.total() + count > self.size:
                    return
                self._held[run] += count
                turn.set_result(None)
            queue = self._waiting.pop(run)
            queue.popleft()
            if queue:
                self._waiting[run] = queue


_OUTPUT_SHOWN = 1500


def require_working_original(
    evaluation: Evaluation, project: Project, timeout: float, *, holdout: bool = False
) -> None:
    """Raise an error that names the cause if the original failed, timed out, or ran no target."""
    who = f"The original's holdout, {project.holdout}()," if holdout else "The original"
    if evaluation.timed_out:
        raise errors.TimeoutError(
            f"{who} did not finish within the `timeout` of {timeout:g} s.\nRaise that setting, or make it faster."
        )
    if evaluation.error:
        lines = [f"{who} fails, so nothing was evolved.", evaluation.error.rstrip()]
        held = next((path for path in project.snapshot.held if PurePosixPath(path).name in evaluation.error), None)
        if held and not holdout:
            lines.append(f"{held} is in `holdout_paths`: only {project.holdout}() itself may read it.")
        lines += _mention_hidden_secrets(evaluation, project.snapshot)
        if evaluation.output.strip():
            lines += ["Its last output:", evaluation.output[-_OUTPUT_SHOWN:].rstrip()]
        raise errors.ExecutionError("\n".join(lines))
    if evaluation.target_ran is False:
        names = ", ".join(target.id for target in project.targets)
        raise errors.ExecutionError(
            f"No target ran while {project.entry_point}() scored the original, so no change to {names} "
            "could move the score.\nCall the target from the entry point, or mark the code that it does call."
        )


def _mention_hidden_secrets(evaluation: Evaluation, snapshot: Snapshot) -> list[str]:
    """Return a line on the hidden secret files that may have caused a failure.

    It names those that the failure mentions, or else all, since code that finds no file may fail in any way later on.
    """
    error = evaluation.error or ""
    if "`read_paths`" in error or not (hidden := snapshot.denied):
        return []
    named = [path for path in hidden if PurePosixPath(path).name in error + evaluation.output]
    return [f"Hidden from it as secrets: {list_some(named or hidden)}. If it needs one, add that to `read_paths`."]


_ATTEMPTS = 3
_LOST_JOBS_IN_A_ROW = 3
_ORIGINALS_ALLOWANCE = 3
"""Once the original has worked, it may take so many times the limit. Without its score, no gain can be shown."""
_KEEP_SOLUTIONS = ("search", "repeat", "verdict")


@dataclass
class _JobTotals:
    """What the jobs of one evaluation took together."""

    began: float = 0.0
    waited: float = 0.0
    took: float = 0.0
    cost_usd: float = 0.0


def _read_seconds(database: ProgramDatabase, id: str) -> float:
    """Return what a stored program's evaluation takes. The first may have waited for a worker to start."""
    runs = [each for each in database.store(database.evaluations, id) or () if each.context in ("search", "repeat")]
    return min((each.evaluation.seconds or each.took for each in runs), default=0.0)


class Evaluator:
    """Has a scorer score programs on an executor, with what all scorers share: slots, checks, retries and records.

    Enter it with `async with`, and call `prepare` before `score`.
    """

    def __init__(
        self,
        scorer: Scorer,
        executor: Executor,
        database: ProgramDatabase,
        *,
        seed: int,
        timeout: float,
        commands: Sequence[str] = (),
        models: "ModelRouter | None" = None,
        slots: Slots | None = None,
        solutions: Solutions | None = None,
        mask: Callable[[str], str] = str,
    ) -> None:
        """`commands` are the `checks` setting. The scorer may ask the `models`. `solutions` keeps the best solution.

        `mask` hides keys in what a job says. It can know one that the user has put into a command line.
        """
        self._mask = mask
        self._solutions = solutions
        self._scorer = scorer
        self._executor = executor
        self._database = database
        self._seed = seed
        self._timeout = timeout
        self._commands = tuple(commands)
        self._models = models
        self._slots = slots or Slots(executor.settings.workers)
        self._running: Counter[str] = Counter()
        self._read_seconds = lru_cache(maxsize=128)(partial(_read_seconds, database))
        self._lost = 0
        self._opened = AsyncExitStack()
        self._has_opened_models = False
        self.tolerated: frozenset[str] = frozenset()
        """The original's own findings, which do not count against a candidate."""
        scorer.setup = ScorerSetup(project=executor.project, database=database)
        if models:
            scorer.setup = replace(scorer.setup, ask=self._ask, exceeded_by=models.limiter.exceeded_by)

    async def __aenter__(self) -> "Evaluator":
        return self

    async def __aexit__(self, *exception: object) -> None:
        await self._opened.aclose()

    @property
    def workers(self) -> int:
        """How many evaluations can run at once."""
        return self._slots.size

    @property
    def has_idle_worker(self) -> bool:
        """Whether a further evaluation would start at once, and leave a worker for the next candidate."""
        return self._slots.idle > 0 and self.workers > 1

    @property
    def may_be_timed(self) -> bool:
        """Whether a score may be a measured time."""
        return self._scorer.may_be_timed

    def seconds_of(self, program: Program) -> float:
        """Return the seconds that a program's quickest evaluation in the search took."""
        return self._read_seconds(program.id)

    async def prepare(self) -> None:
        """Let the scorer learn what it needs about the original."""
        await self._scorer.prepare(partial(self._run_in_slot, _JobTotals()))

    async def sample(self, original: Program, seconds: float) -> str:
        """Record some of the numbers that the targets work on, in about `seconds` at most, and return them as JSON."""
        return (await self.score(original, "sampling", timeout=min(self._timeout, 2 * seconds))).answer

    async def score(
        self, program: Program, context: Context, *, alone: bool = False, timeout: float | None = None
    ) -> Evaluation:
        """Score a program without the kept solution, and record the evaluation. The arguments are as in `measure`."""
        return self.record(await self.measure(program, context, alone=alone, timeout=timeout))

    def record(self, event: Evaluated) -> Evaluation:
        """Record what `measure` returned, and return its evaluation."""
        self._database.record(replace(event, evaluation=replace(event.evaluation, answer="")))
        return event.evaluation

    async def measure(
        self,
        program: Program,
        context: Context,
        cutoffs: Callable[[], tuple[Cutoff, ...]] = tuple,
        *,
        alone: bool = False,
        timeout: float | None = None,
        draft: str = "",
        borrows: bool = False,
    ) -> Evaluated:
        """Score a program, keep its solution if that is the best, and return the event for the caller to `record`.

        Args:
            program: The program to score.
            context: Why it is scored.
            cutoffs: Gives the scores that the program must reach to go on. It is called when a worker is free.
            alone: Whether to keep all other jobs off the machine meanwhile, as a timing needs.
            timeout: Seconds, in place of the run's own limit.
            draft: The program's fingerprint, if the evaluation is to be recorded as that of a draft.
            borrows: Whether `best_solution()` gives the kept solution, and not `None`.

        Raises:
            SandboxError: If the executor keeps failing.
        """
        job = self._build_job(program, context, timeout or self._find_timeout(program, context))
        self._running[program.id] += 1
        try:
            return await self._measure(program, context, job, cutoffs, alone=alone, draft=draft, borrows=borrows)
        finally:
            self._running -= Counter([program.id])

    async def _measure(
        self,
        program: Program,
        context: Context,
        job: Job,
        cutoffs: Callable[[], tuple[Cutoff, ...]],
        *,
        alone: bool,
        draft: str,
        borrows: bool,
    ) -> Evaluated:
        totals = _JobTotals()
        solutions = self._solutions if context in _KEEP_SOLUTIONS else None
        if solutions:
            job = replace(job, wants_solution=True, solution=solutions.text if borrows else "")
        run_job = partial(self._run_in_slot, totals, cutoffs=cutoffs, alone=alone)
        evaluation = Evaluation()
        if self._commands and context == "search":  # A job of its own, so what they write is gone again.
            checks = Job(
                files=job.files, seed=job.seed, timeout=job.timeout, commands=self._commands, solution=job.solution
            )
            evaluation = await run_job(checks)
        if evaluation.status == "ok":
            request = ScoreRequest(
                program=program, context=context, job=job, kept_solution=solutions.kept if solutions else None
            )
            evaluation = await self._scorer.score(request, partial(self._run_audited, run_job, program))
        ranking = self._database.ranking
        if context == "sampling":  # It ends as soon as it has seen enough, so it has no score.
            evaluation = replace(evaluation, metrics={}, notes={})
        else:
            evaluation = (ranking.over(evaluation.metrics) if context == "holdout" else ranking).checked(evaluation)
        evaluation = replace(evaluation, cost_usd=max(evaluation.cost_usd, totals.cost_usd))
        gain = solutions.consider(program.id, evaluation) if solutions and not draft else 0.0
        is_borrowed = evaluation.used_solution and evaluation.status == "ok"
        evaluation = replace(
            evaluation,
            solution="",
            solution_metrics=evaluation.metrics if is_borrowed else {},
            solution_gain=gain if is_borrowed else 0.0,
        )
        return Evaluated(
            program=program.id,
            context="draft" if draft else context,
            seed=job.seed,
            evaluation=evaluation,
            draft=draft,
            began=totals.began or time.time(),
            waited=round(totals.waited, 6),
            took=round(totals.took, 6),
        )

    def _find_timeout(self, program: Program, context: Context) -> float:
        if program.parents or context not in ("repeat", "verdict", "holdout"):
            return self._timeout
        has_worked = context != "holdout" or any(
            each.context == context and not each.evaluation.error for each in self._database.evaluations(program.id)
        )
        return self._timeout * _ORIGINALS_ALLOWANCE if has_worked else self._timeout

    def _build_job(self, program: Program, context: Context, timeout: float) -> Job:
        """Build the job that runs the project's script on a program."""
        project, number = self._executor.project, number_of(program.id)
        files = project.sources.render(program)
        earlier = self._database.count_records(program.id) + self._running[program.id]
        return Job(
            files={**project.snapshot.held, **files} if context == "holdout" else files,
            # A new one for each run of each program, which depends on the run's seed and never on timing.
            seed=zlib.crc32(f"{self._seed} {number} {earlier}".encode()),
            timeout=timeout,
            checks=project.checks,
            holdout=context == "holdout",
            hidden_names=() if context == "holdout" else tuple(sorted(project.hidden_names)),
            is_original=not program.parents,
            metric=self._database.ranking.metric,
            audit=context in ("search", "repeat"),
            afresh=context in ("verdict", "holdout", "inspection"),
        )

    async def _ask(self, messages: Sequence["Message"], purpose: "Purpose") -> "Reply":
        """Ask the model. Its client is opened at the first request, since most scorers never make one."""
        assert self._models
        if not self._has_opened_models:
            await self._opened.enter_async_context(self._models)
            self._has_opened_models = True
        return await self._models.ask_first(messages, purpose)

    async def _run_audited(self, run_job: RunJob, program: Program, job: Job) -> Evaluation:
        """Run a job, and fail it if the program patches or pries into something that the original does not."""
        evaluation = await run_job(job)
        findings = {each for each in evaluation.findings if job.audit or each.startswith(GIVES_NONE)}
        if not program.parents:
            self.tolerated = self.tolerated.union(findings)
        elif job.files and (found := sorted(findings - self.tolerated)):
            if found[0].startswith(GIVES_NONE):
                error = f"The check {found[0].removeprefix(GIVES_NONE)}() failed: it returned None."
                return replace(evaluation, pruned=False, error=error)
            return fail_as_cheat(evaluation, describe_cheat(found[0]))
        return evaluation

    async def _run_in_slot(
        self, totals: _JobTotals, job: Job, *, cutoffs: Callable[[], tuple[Cutoff, ...]] = tuple, alone: bool = False
    ) -> Evaluation:
        """Wait for a slot, run a job in it, and add what that took to `totals`."""
        asked = time.time()
        async with self._slots.taken(self._database.run, alone=alone):
            began = time.time()
            evaluation = await self._run(replace(job, cutoffs=cutoffs()))
        totals.began = totals.began or began
        totals.waited += began - asked
        totals.took += time.time() - began
        if 0 < (cost := evaluation.metrics.get("cost_usd", 0)) < math.inf:
            totals.cost_usd += cost
        mask = self._mask
        notes = {name: mask(text) for name, text in evaluation.notes.items()}
        return replace(
            evaluation, output=mask(evaluation.output), error=evaluation.error and mask(evaluation.error), notes=notes
        )

    async def _run(self, job: Job) -> Evaluation:
        """Run a job. A candidate on which the sandbox keeps failing has failed; several in a row end the run."""
        try:
            evaluation = await self._run_with_retries(job)
        except SandboxError as error:
            self._lost += 1
            if not job.files or self._lost >= _LOST_JOBS_IN_A_ROW:
                raise
            return Evaluation(error=f"The sandbox failed {_ATTEMPTS} times on this candidate. {error}")
        self._lost = 0
        return evaluation

    @retry(retry=retry_if_exception_type(SandboxError), stop=stop_after_attempt(_ATTEMPTS), reraise=True)
    async def _run_with_retries(self, job: Job) -> Evaluation:
        return await self._executor.run(job)
