"""Carries out one run, from its request to its result."""

import asyncio
import contextvars
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass
from pathlib import Path

from evolve.database import ProgramDatabase
from evolve.errors import ConvergenceError, EvolutionError, NoImprovementError
from evolve.program import Program
from evolve.result import Result
from evolve.runner.builders.executor import Confirm
from evolve.runner.builders.run import assemble, require_usable
from evolve.runner.request import RunRequest, load, scratch_folder
from evolve.runner.resume import resuming
from evolve.search.evaluator import Slots
from evolve.search.run import Run
from evolve.source.patch import apply
from evolve.source.project import Sources
from evolve.text import counted


def build_run(
    request: RunRequest,
    resources: ExitStack,
    confirm: Confirm,
    *,
    notify: Callable[[str], None] = lambda text: None,
    slots: Slots | None = None,
) -> Run:
    """`notify` hears of what takes time before there is a run to tell of it."""
    copy, terms = resources.enter_context(scratch_folder()) / "project", None
    if request.optimize_request:
        from evolve.runner.optimize import Chooser, load_optimize

        config, project, terms = load_optimize(request, copy, Chooser(request, confirm, notify))
    else:
        config, project = load(request, copy)
    if request.plan:
        from evolve.runner.plans.build import build_plan

        run = build_plan(request, config, project, resources, confirm)
    else:
        run = assemble(Run, request, config, project, resources, confirm, slots, terms)
    if run.database.started:
        flags, done = " with its earlier flags," * bool(request.earlier), run.so_far().counts.proposed
        run.notices.insert(0, (f"Resuming run {run.database.run},{flags} after {counted(done, 'candidate')}.", False))
    return run


def require_buildable(request: RunRequest) -> None:
    """Raise all that can be found wrong without running any code."""
    with scratch_folder() as folder:
        if request.optimize_request:
            from evolve.runner.optimize import load_optimize

            require_usable(request, *load_optimize(request, folder / "project"))
        else:
            require_usable(request, *load(request, folder / "project"))


_RECURSION_LIMIT = 3000


@dataclass(frozen=True, kw_only=True)
class FinishedRun:
    result: Result
    error: Exception | None
    """What ended the run early."""
    root: Path
    sources: Sources
    winner: Program | None

    def apply(self) -> list[str]:
        return apply(self.sources, self.winner, self.root) if self.winner else []

    def lack_of_gain(self) -> EvolutionError | None:
        if self.result.improved:
            return None
        if self.result.stop_reason == "converged":
            return ConvergenceError("There was no gain, and the proposer only repeated itself.")
        return NoImprovementError(f"There was no gain. {self.result.verdict}")


def evolve_script(
    request: RunRequest,
    watch: Callable[[ProgramDatabase], None],
    confirm: Confirm,
    notify: Callable[[str], None] = lambda text: None,
) -> FinishedRun:
    """`watch` may subscribe to the run before it starts.

    A `KeyboardInterrupt` ends the search and leads to the verdict. A second one is raised.
    """
    with ExitStack() as resources:
        if sys.getrecursionlimit() > _RECURSION_LIMIT:  # With a higher one, deeply nested code can overflow the stack.
            resources.callback(sys.setrecursionlimit, sys.getrecursionlimit())
            sys.setrecursionlimit(_RECURSION_LIMIT)
        request = resuming(request) if request.resume else request
        run = build_run(request, resources, confirm, notify=notify)
        project = run.executor.project
        watch(run.database)
        result = _wait_for(run)
        return FinishedRun(
            result=result,
            error=run.budget.error,
            root=project.snapshot.root,
            sources=project.sources,
            winner=run.winner,
        )


def _wait_for(run: Run) -> Result:
    """The run has a thread of its own, so the caller may be inside an event loop, and only the caller sees signals."""
    running: Future[tuple[asyncio.AbstractEventLoop, asyncio.Task[object] | None]] = Future()
    finished: Future[Result] = Future()

    async def main() -> Result:
        running.set_result((asyncio.get_running_loop(), asyncio.current_task()))
        return await run.run()

    def work() -> None:
        try:
            finished.set_result(asyncio.run(main()))
        except BaseException as error:
            finished.set_exception(error)

    def tell(action: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop has just closed.
            running.result()[0].call_soon_threadsafe(action)

    def join() -> Result:
        while not wait([finished], 0.2).done:  # A signal that another thread took would not end one long wait.
            pass
        return finished.result()

    try:
        threading.Thread(target=contextvars.copy_context().run, args=[work], name="evolve", daemon=True).start()
        return join()
    except KeyboardInterrupt:
        tell(run.interrupt)
    try:
        return join()
    except KeyboardInterrupt:
        if task := running.result()[1]:
            tell(task.cancel)
        wait([finished], 2)
        raise
