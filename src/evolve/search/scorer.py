"""Runs programs on the executor, and records what came of it."""

import time
import zlib
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from tenacity import retry, retry_if_exception_type, stop_after_attempt

from evolve.database import ProgramDatabase
from evolve.errors import SandboxError
from evolve.events import Context, Evaluated
from evolve.executor import Executor
from evolve.program import Evaluation, Gate, Job, Program, number_of
from evolve.search.harness import Harness
from evolve.search.slots import Slots
from evolve.source.screen import unearned

if TYPE_CHECKING:
    from evolve.proposers.model import ModelJudge

_ATTEMPTS = 3
_LOST_JOBS_IN_A_ROW = 3


class Scorer:
    def __init__(
        self,
        executor: Executor,
        database: ProgramDatabase,
        *,
        seed: int,
        timeout: float,
        commands: Sequence[str] = (),
        judge: "ModelJudge | None" = None,
        harness: Harness | None = None,
        slots: Slots | None = None,
    ) -> None:
        """`commands` are the `checks` setting."""
        self._executor = executor
        self._database = database
        self._seed = seed
        self._timeout = timeout
        self._commands = tuple(commands)
        self._judge = judge
        self._harness = harness
        self._slots = slots or Slots(executor.settings.workers)
        self._lost = 0
        self.tolerated: frozenset[str] = frozenset()
        """The original's own findings."""

    async def prepare(self) -> None:
        async def run(job: Job) -> Evaluation:
            async with self._slots.taken(self._database.run):
                return await self._run(job)

        if self._harness:
            await self._harness.prepare(run)

    async def samples(self, original: Program, seconds: float) -> str:
        """Some of the numbers that the targets work on, gathered in about `seconds` at most."""
        return (await self.score(original, "sampling", timeout=min(self._timeout, 2 * seconds))).samples

    async def score(
        self,
        program: Program,
        context: Context,
        gates: Callable[[], tuple[Gate, ...]] = tuple,
        *,
        alone: bool = False,
        timeout: float | None = None,
        draft: str = "",
    ) -> Evaluation:
        """`alone` keeps other runs off the machine meanwhile. With a `draft`'s fingerprint, it is recorded as one."""
        asked = time.time()
        async with self._slots.taken(self._database.run, alone=alone):
            began = time.time()
            job = self._job(program, context, gates())
            job = replace(job, timeout=timeout) if timeout else job
            evaluation = Evaluation()
            if self._commands and context == "search":  # A job of its own, so what they write is gone again.
                evaluation = await self._run(
                    Job(files=job.files, seed=job.seed, timeout=job.timeout, commands=self._commands)
                )
            if evaluation.status == "ok":
                evaluation = await self._run(self._harness.fitted(job, context) if self._harness else job)
        times = {"began": began, "waited": round(began - asked, 6), "took": round(time.time() - began, 6)}
        if job.audit and not program.parents:
            self.tolerated = self.tolerated.union(evaluation.findings)
        elif job.audit and (found := sorted(set(evaluation.findings) - self.tolerated)):
            evaluation = replace(evaluation, pruned=False, error=unearned(found[0]))
        ranking = self._database.ranking
        if context == "sampling":  # It ends as soon as it has seen enough, so it has no score.
            evaluation = replace(evaluation, metrics={}, notes={})
        else:
            if self._harness and evaluation.status == "ok":
                evaluation = await self._harness.completed(program, evaluation, context)
            if self._judge and evaluation.status == "ok":
                evaluation = await self._judge.judged(program, evaluation, context)
            evaluation = (ranking.over(evaluation.metrics) if context == "holdout" else ranking).checked(evaluation)
        stored = replace(evaluation, samples="") if evaluation.samples else evaluation
        context = "draft" if draft else context
        self._database.record(
            Evaluated(program=program.id, context=context, seed=job.seed, evaluation=stored, draft=draft, **times)
        )
        return evaluation

    def _job(self, program: Program, context: Context, gates: tuple[Gate, ...]) -> Job:
        project, number = self._executor.project, number_of(program.id)
        files = project.sources.render(program)
        return Job(
            files={**project.snapshot.held, **files} if context == "holdout" else files,
            # A new one for each run of each program, which depends on the run's seed and never on timing.
            seed=zlib.crc32(f"{self._seed} {number} {self._database.records_of(program.id)}".encode()),
            timeout=self._timeout,
            watch=project.targets if context == "search" and not program.parents else (),
            checks=project.checks,
            holdout=context == "holdout",
            metric=self._database.ranking.metric,
            gates=gates,
            audit=context in ("search", "repeat"),
            inspect=project.targets if context == "inspection" else (),
            sample=project.targets if context == "sampling" else (),
        )

    async def _run(self, job: Job) -> Evaluation:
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
