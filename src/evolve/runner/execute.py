"""Carries out one run, from its request to its result."""

import asyncio
import contextvars
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING

from evolve.database import ProgramDatabase
from evolve.database.charges import Charge
from evolve.database.log import Log
from evolve.database.memory import MemoryStorage
from evolve.database.programs import ProgramIndex
from evolve.database.summary import BASELINE, Summary, abandon, load_summary, store_summary
from evolve.errors import ConvergenceError, DatabaseError, EvolutionError, EvolveError, NoImprovementError
from evolve.result import Result
from evolve.runner.account import RunAccount, build_account
from evolve.runner.builders.executor import Confirm
from evolve.runner.builders.run import assemble_run, prepare_run
from evolve.runner.history import StoredRun
from evolve.runner.request import RunRequest, load, scratch_folder
from evolve.runner.resume import find_run_to_resume
from evolve.search.evaluator import Slots
from evolve.search.run import Run
from evolve.text import format_count

if TYPE_CHECKING:
    from evolve.runner.branch import BranchWriter
    from evolve.scorers.optimize_spec import OptimizeSpec

_RECURSION_LIMIT = 3000


@dataclass(frozen=True, kw_only=True)
class FinishedRun:
    """The result of a run, with what is needed to write its winner into the project."""

    result: Result
    account: RunAccount
    error: Exception | None
    """What ended the run early."""
    root: Path
    write_winner: Callable[[], list[str]] | None

    def apply(self) -> list[str]:
        """Write the winner, if there is one, into the project's files. Return the paths that changed.

        Raises `EvolveError` if the project has changed, and the winner no longer fits it or wins in it.
        """
        return self.write_winner() if self.write_winner else []

    def make_no_gain_error(self) -> EvolutionError | None:
        """Return the error that says why the run found no gain, or `None` if it found one."""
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
    """Build a run and carry it out. `watch` may subscribe to its database before it starts.

    A `KeyboardInterrupt` ends the search and leads to the verdict. A second one is raised.
    """
    with ExitStack() as resources:
        if sys.getrecursionlimit() > _RECURSION_LIMIT:  # With a higher one, deeply nested code can overflow the stack.
            resources.callback(sys.setrecursionlimit, sys.getrecursionlimit())
            sys.setrecursionlimit(_RECURSION_LIMIT)
        request = _keep_branch(request, find_run_to_resume(request)) if request.resume else request
        branch = _open_branch(request, notify)
        run = build_run(request, resources, confirm, notify=notify, branch=branch)
        project = run.executor.project
        watch(run.database)
        try:
            result = _run_in_thread(run)
        except KeyboardInterrupt:
            _mark_interrupted(run.database)
            raise
        error = run.budget.error
        if branch and run.winner:
            try:
                result = _commit_gains(branch, run, result)
            except EvolveError as failure:
                error = error or failure
        return FinishedRun(
            result=result,
            account=_build_final_account(run, result),
            error=error,
            root=project.snapshot.root,
            write_winner=_prepare_apply(run, result, request, confirm, notify),
        )


def _build_final_account(run: Run, result: Result) -> RunAccount:
    """Return the account of a run that has just ended. It needs no database, since that may be why the run ended."""
    return build_account(Log(MemoryStorage(), run.database.run), replace(run.summary, result=result))


def _keep_branch(asked: RunRequest, resumed: RunRequest) -> RunRequest:
    """Return the request of a resumed run, with the branch that is asked for now, if there is one."""
    if not (asked.optimize_request and asked.optimize_request.branch and resumed.optimize_request):
        return resumed
    return replace(resumed, optimize_request=replace(resumed.optimize_request, branch=asked.optimize_request.branch))


def _open_branch(request: RunRequest, notify: Callable[[str], None]) -> "BranchWriter | None":
    """Return the writer of the branch that the request asks for. Raises `InvalidConfigError` if it cannot be made."""
    if not (request.optimize_request and request.optimize_request.branch):
        return None
    from evolve.runner.branch import BranchWriter

    run = request.resume if isinstance(request.resume, str) else ""
    return BranchWriter(request.optimize_request.branch, request.script.parent, run, notify)


def _commit_gains(branch: "BranchWriter", run: Run, result: Result) -> Result:
    """Write the branch, and return the result with it. The run's summary gets it too."""
    result = replace(result, branch=branch.write(run, result))
    if summary := run.database.store(load_summary, run.database.log):
        run.database.store(store_summary, run.database.log, replace(summary, result=result))
    return result


def _prepare_apply(
    run: Run, result: Result, request: RunRequest, confirm: Confirm, notify: Callable[[str], None]
) -> Callable[[], list[str]] | None:
    """Return a function that applies the run's winner, if it has one. It works after the database is closed."""
    winner, started, project = run.winner, run.started, run.executor.project
    if winner is None:
        return None
    log = Log(MemoryStorage(), run.database.run)
    for name in ("hashes", BASELINE, *(f"file/{path}" for path in project.sources.files)):
        if (content := run.database.store(run.database.storage.get, log.run, name)) is not None:
            log.storage.put(log.run, name, content)
    summary = Summary(started=started, result=result)
    stored = StoredRun(log, summary, project.snapshot.root, True, partial(ProgramIndex, log.storage))
    if request.optimize_request and (then := started.optimize_request):
        targets = tuple(f"{project.snapshot.root}/{target.id}" for target in started.targets)
        asked = replace(request.optimize_request, whole_program=then.whole_program, benchmarks=then.benchmarks)
        request = replace(request, optimize_request=replace(asked, targets=targets))

    def write_winner() -> list[str]:
        from evolve.runner.apply import apply_winner
        from evolve.runner.standalone import StandaloneEvaluator

        return apply_winner(stored, winner, lambda: request, StandaloneEvaluator(confirm, notify))

    return write_winner


def build_run(
    request: RunRequest,
    resources: ExitStack,
    confirm: Confirm,
    *,
    notify: Callable[[str], None] = lambda text: None,
    slots: Slots | None = None,
    branch: "BranchWriter | None" = None,
) -> Run:
    """Load the project, and build the run or the plan that the request asks for.

    What must be closed is left on `resources`. `notify` reports slow work that happens before the run exists.
    """
    copy = resources.enter_context(scratch_folder()) / "project"
    spec = None
    if request.optimize_request:
        from evolve.runner.hot_spots import TargetChooser
        from evolve.runner.optimize import load_optimize

        config, project, spec = load_optimize(request, copy, TargetChooser(request, confirm, notify, branch))
        if branch:
            branch.require_committed(project)
    else:
        config, project = load(request, copy)
    if request.plan:
        from evolve.runner.plans.build import build_plan

        run = build_plan(request, config, project, resources, confirm)
    elif spec and spec.optimize_request.whole_program:
        from evolve.runner.whole_program.build import build_whole_program_run

        run = build_whole_program_run(request, config, project, spec, resources, confirm, slots)
    else:
        run = assemble_run(partial(Run, slots=slots), prepare_run(request, config, project, spec), resources, confirm)
    if run.database.started:
        flags = " with its earlier flags," if request.earlier else ""
        done = run.so_far().counts.proposed
        run.notices.insert(
            0, (f"Resuming run {run.database.run},{flags} after {format_count(done, 'candidate')}.", False)
        )
    return run


def require_buildable(request: RunRequest) -> None:
    """Raise any error in the request that can be found without running code."""
    with scratch_folder() as folder:
        if request.optimize_request:
            from evolve.runner.optimize import load_optimize

            prepare_run(request, *load_optimize(request, folder / "project", lambda _, __, spec: _keep_one(spec)))
        else:
            prepare_run(request, *load(request, folder / "project"))


def _keep_one(spec: "OptimizeSpec") -> "OptimizeSpec":
    """Return the spec of a whole program with only one target, since a profile has yet to choose among them all."""
    scoring = spec.scoring_request
    is_whole = spec.optimize_request.whole_program
    return replace(spec, scoring_request=replace(scoring, targets=scoring.targets[:1])) if is_whole else spec


def _mark_interrupted(database: ProgramDatabase) -> None:
    """Store that the run was abandoned before its verdict. Otherwise it would look live until its lease expired."""
    with suppress(DatabaseError):  # The interrupt is what the caller must see.
        summary = load_summary(database.log)
        if summary and summary.result.status == "running":
            result = abandon(summary.result, "The run was interrupted before its verdict.")
            result = replace(result, stop_reason="interrupted")
            database.store(store_summary, database.log, replace(summary, result=result, reserved=Charge()))


def _run_in_thread(run: Run) -> Result:
    """Carry out the run in a thread of its own, and wait for its result.

    This lets the caller be inside an event loop, and only the caller sees signals.
    """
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

    def call_in_loop(action: Callable[[], object]) -> None:
        with suppress(RuntimeError):  # The loop has just closed.
            running.result()[0].call_soon_threadsafe(action)

    def join() -> Result:
        while not wait([finished], 0.2).done:  # One long wait would miss a signal that went to another thread.
            pass
        return finished.result()

    try:
        threading.Thread(target=contextvars.copy_context().run, args=[work], name="evolve", daemon=True).start()
        return join()
    except KeyboardInterrupt:
        call_in_loop(run.interrupt)
    try:
        return join()
    except KeyboardInterrupt:
        if task := running.result()[1]:
            call_in_loop(task.cancel)
        wait([finished], 2)
        raise
