"""Scores one candidate in this process, reports the result, and ends."""

import inspect
import math
import numbers
import os
import random
import re
import socket
import subprocess
import sys
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from importlib.machinery import ModuleSpec, PathFinder
from types import AsyncGeneratorType, CoroutineType, GeneratorType, ModuleType
from typing import Any, NoReturn, Protocol

from evolve.coordinator import EvolutionCoordinator
from evolve.executor.worker import libc, outcome, protocol, solutions
from evolve.executor.worker.cheat_checks import ReturnCheck, TamperCheck
from evolve.executor.worker.imports import Redirection
from evolve.executor.worker.machine import describe_machine
from evolve.executor.worker.protocol import Channel, Start
from evolve.executor.worker.samples import SampleRecorder
from evolve.executor.worker.script import Script
from evolve.executor.worker.separation.file_access import Folders
from evolve.executor.worker.separation.generators import derive_seed
from evolve.executor.worker.separation.scorer_process import ScorerProcess
from evolve.executor.worker.separation.start import become_scorer, serve_candidate
from evolve.executor.worker.text import START_MARK, Redactor
from evolve.executor.worker.watch import TargetWatch
from evolve.program import GIVES_NONE, Evaluation, Job

SEED_FUNCTIONS = {"random": "seed", "numpy.random": "seed", "torch": "manual_seed"}

_COMMAND_OUTPUT = 3000

_MAX_FINDINGS = 200


@dataclass(frozen=True)
class ChildTask:
    """One process's part in a job, with the descriptors that it needs."""

    job: Job
    result: int | None = None
    """Where the evaluation is written. The candidate's process has none."""
    stream: int | None = None
    """The socket between the scorer's process and the candidate's."""
    rules: int | None = None
    """The Landlock rules of the candidate's process."""

    @property
    def descriptors(self) -> dict[str, int]:
        """The descriptors that it has, by the field's name."""
        named = {"result": self.result, "stream": self.stream, "rules": self.rules}
        return {name: descriptor for name, descriptor in named.items() if descriptor is not None}


class Pause(Protocol):
    """Keeps a script at its entry point, so that its start serves many tasks."""

    def watch(self) -> None:
        """Begin to watch the start, just before the script's first line."""

    def wait(self) -> ChildTask:
        """Wait at the entry point. Return in a new process for each task."""


def run(script: Script, task: ChildTask, redact: Redactor, pause: Pause | None = None) -> NoReturn:
    """Do a task in this process. With a `pause`, the task stands in for those that come at the entry point."""
    _reopen_standard_streams()
    if task.result is not None:
        _score(script, task, redact, pause)
    assert task.stream is not None
    reseed(derive_seed(task.job.seed))
    serve_candidate(task.job, Folders(script.view), socket.socket(fileno=task.stream), task.rules)


def _score(script: Script, task: ChildTask, redact: Redactor, pause: Pause | None) -> NoReturn:
    """Run the script up to the first result of its entry point, and report that."""
    job, pid, reporting = task.job, os.getpid(), threading.RLock()
    folders = Folders(script.view)
    tamper_check = TamperCheck(script.view)
    cascade = Cascade(job, redact)
    watch = TargetWatch(job.watch, script.view, min(2, job.timeout / 4))
    return_check = ReturnCheck(job.inspect, script.view, job.timeout / 4)
    samples = SampleRecorder(job.sample, script.view, job.timeout / 2, lambda: finish(0, None))

    scorer: ScorerProcess | None = None
    check_findings: set[str] = set()
    has_begun = False

    def report(evaluation: Evaluation) -> NoReturn:
        """Send the evaluation with all that was observed, and end this process."""
        evaluation = replace(evaluation, answer=samples.finish() or evaluation.answer)
        if job.watch and not evaluation.answer:
            evaluation = replace(evaluation, answer=describe_machine())
        if scorer:
            evaluation = scorer.finish(evaluation)
        _flush_output()
        found = tamper_check.collect_findings() | return_check.findings | check_findings
        findings = tuple(sorted(found))[:_MAX_FINDINGS]
        seen = replace(evaluation, target_ran=watch.has_run(), stages=tuple(cascade.scores), findings=findings)
        assert task.result is not None
        Channel(task.result, task.result).send(replace(seen, used_solution=solutions.was_solution_used()))
        os._exit(0)

    def connect() -> None:
        """Connect the scorer to the task's candidate."""
        assert scorer and job.separation and task.stream is not None
        solutions.offer_solution(job.solution, folders.temporary)
        scorer.connect(job.separation, socket.socket(fileno=task.stream))

    def begin(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
        """Run the holdout or the checks, just before the entry point starts."""
        nonlocal has_begun, task, job, pid, cascade
        if os.getpid() != pid:
            return
        if pause:
            _flush_output()
            task = pause.wait()
            job, pid, cascade = task.job, os.getpid(), Cascade(task.job, redact)
            if job.hidden_names:
                os.dup2(1, output, inheritable=False)
            connect()
        has_begun = True
        if scorer:
            scorer.note_entry()
        if job.hidden_names:
            _flush_output()
            with suppress(OSError):
                os.write(output, START_MARK)
            solutions.start_stage()
            if scorer:
                scorer.forget_calls()
        if job.audit:
            tamper_check.before_the_entry_point()
        if job.holdout:
            return_check.start()
            report(run_holdout(redact, arguments, keywords))
        with watch.ignore_calls():
            failure = run_checks(job, redact, arguments, keywords, check_findings)
        if failure:
            report(failure)
        if job.wants_solution and job.separation and EvolutionCoordinator().checks:
            solutions.start_noting_calls(folders.top)
        return_check.start()
        samples.start()

    def on_level(value: object) -> None:
        """Record a cascade level, and report at once if the candidate is pruned."""
        if os.getpid() == pid and (pruned := cascade.record_level(value)):
            report(pruned)
        solutions.start_stage()

    def finish(value: object, error: BaseException | None) -> None:
        """Report what the entry point returned or raised."""
        if os.getpid() == pid:
            with reporting:
                watch.stop()
                if error is not None and not (has_begun or job.is_original):
                    error = outcome.withhold_error(error, job.hidden_names)
                convert = solutions.evaluation_with_solution if job.wants_solution else outcome.evaluation_from_value
                report(convert(value, redact) if error is None else outcome.evaluation_from_error(error, redact))

    if not job.separation:
        solutions.write_solution(job.solution, os.environ["TMPDIR"])
        solutions.offer_solution(job.solution, os.environ["TMPDIR"])
    if job.commands:
        report(run_commands(job.commands, script.view, redact))
    if not pause:
        reseed(job.seed)
    if job.separation:
        scorer = become_scorer(job.separation, folders, report)
        if job.wants_solution:
            solutions.start_noting_calls(folders.top)
        if not pause:
            connect()
    output = os.dup(1) if job.hidden_names else 1  # The script may redirect its own.
    coordinator = EvolutionCoordinator()
    coordinator.on_call = begin
    coordinator.on_stage = on_level
    coordinator.on_finish = finish
    coordinator.request = job.request
    watch.start()
    if job.audit:
        tamper_check.before_the_script()
    if pause:
        solutions.offer_solution("null", folders.temporary)  # A start that asks for the solution then leaves a file.
        pause.watch()
    try:
        _run_script(script)
        if os.getpid() == pid:
            finish(_call_entry_point(_find_entry_point(script.entry_point)), None)
    except BaseException as error:
        finish(None, error)
        _flush_output()
        os._exit(error.code if isinstance(error, SystemExit) and isinstance(error.code, int) else 1)
    _flush_output()
    os._exit(0)  # Only a process that the script forked gets here.


def write_job_file(start: Start, job: Job) -> int:
    """Write the job to a temporary file, and return a descriptor from which `main` reads it in a new process."""
    with tempfile.TemporaryFile() as file:
        file.write(protocol.encode(start) + protocol.encode(replace(job, files={})))
        file.seek(0)
        descriptor = os.dup(file.fileno())
    os.set_inheritable(descriptor, True)
    return descriptor


def main(view: str, job_file: str, *descriptors: str) -> NoReturn:
    """Do the task of the job in the descriptor `job_file`. This is the start of a child that cannot be forked.

    Each of the task's `descriptors` is written `name=number`.
    """
    with open(int(job_file), "rb") as file:
        start, job = map(protocol.decode, file)
    assert isinstance(start, Start) and isinstance(job, Job)
    task = ChildTask(job, **{name: int(number) for name, number in (each.split("=") for each in descriptors)})
    for descriptor in task.descriptors.values():
        os.set_inheritable(descriptor, False)
    run(Script(start, view, Redirection(start.root, view, ())), task, Redactor(view, start.secrets))


def reseed(seed: int, *, except_for: Collection[str] = ()) -> None:
    """Seed the global random generators, including those of libraries that are imported later.

    Forked children would otherwise all start from one state, which would hide their noise.
    """
    for name, function in SEED_FUNCTIONS.items():
        if name in sys.modules and name not in except_for:
            getattr(sys.modules[name], function)(seed)
    sys.meta_path.insert(sys.meta_path.index(PathFinder), _SeedOnImport(seed))


class _SeedOnImport:
    """An import hook that seeds a library's random generator as soon as the library is loaded."""

    def __init__(self, seed: int) -> None:
        self._seed = seed

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        """Return a spec that seeds the module after loading it, or `None` for a module with no generator."""
        spec = PathFinder.find_spec(name, path, target) if name in SEED_FUNCTIONS else None
        if spec is None or spec.loader is None:
            return None
        load = spec.loader.exec_module

        def load_and_seed(module: ModuleType) -> None:
            load(module)
            if seed := getattr(module, SEED_FUNCTIONS.get(module.__name__, ""), None):
                seed(self._seed)

        spec.loader.exec_module = load_and_seed  # type: ignore[method-assign]
        return spec


def run_checks(
    job: Job, redact: Redactor, arguments: tuple[Any, ...], keywords: Mapping[str, Any], findings: set[str]
) -> Evaluation | None:
    """Run the script's checks, and return the failure of the first that fails, or `None`.

    A check that returns `None` is added to `findings`, since that passes only if it does so for the original too.
    """
    checks = EvolutionCoordinator().checks
    if missing := sorted(set(job.checks) - {getattr(check, "__name__", "") for check in checks}):
        return Evaluation(
            error=f"The check {missing[0]}() is not defined by the time that the entry point is called.\n"
            "Define it at the top level, in the script above that call or in a module that the script imports."
        )
    for check in checks:
        heading = f"The check {getattr(check, '__name__', '')}() failed"
        try:
            with _preserve_random_state():
                value = _call_to_completion(check, arguments, keywords)
        except BaseException as error:
            return Evaluation(error=f"{heading}.\n{outcome.evaluation_from_error(error, redact).error}")
        is_numpy_scalar = getattr(value, "shape", None) == ()
        if value is None:
            findings.add(GIVES_NONE + getattr(check, "__name__", ""))
        elif not (isinstance(value, numbers.Number | re.Match) or is_numpy_scalar):
            return Evaluation(
                error=f"{heading}: it returned a {type(value).__name__}, which says neither yes nor no.\n"
                "Return True or False, or raise an error with the reason."
            )
        elif not value or value != value:
            return Evaluation(error=f"{heading}: it returned {value}.")
    return None


def run_holdout(redact: Redactor, arguments: tuple[Any, ...], keywords: Mapping[str, Any]) -> Evaluation:
    """Run the script's holdout function, and return its result."""
    holdouts = EvolutionCoordinator().holdouts
    if not holdouts:
        return Evaluation(error="The @holdout function is not defined by the time that the entry point is called.")
    try:
        return outcome.evaluation_from_value(_call_to_completion(holdouts[-1], arguments, keywords), redact)
    except BaseException as error:
        return outcome.evaluation_from_error(error, redact)


def run_commands(commands: Sequence[str], folder: str, redact: Redactor) -> Evaluation:
    """Run shell commands in `folder`. Return the first failure, or an empty evaluation if all pass."""
    for command in commands:
        done = subprocess.run(command, shell=True, cwd=folder, stdout=subprocess.PIPE, stderr=subprocess.STDOUT)
        if done.returncode:
            output = redact(done.stdout[-8 * _COMMAND_OUTPUT :].decode(errors="replace"), 8 * _COMMAND_OUTPUT)
            return Evaluation(
                error=f"The check `{command}` exited with {done.returncode}.\n{output[-_COMMAND_OUTPUT:]}".rstrip()
            )
    return Evaluation()


class Cascade:
    """Records the score of each cascade level that a generator entry point yields."""

    def __init__(self, job: Job, redact: Redactor) -> None:
        self._job = job
        self._redact = redact
        self.scores: list[float] = []
        """The score of each level. It is NaN for a level without the primary metric."""

    def record_level(self, value: object) -> Evaluation | None:
        """Record a level's value. Return a pruned evaluation if the job should stop here, or else `None`."""
        evaluation = outcome.evaluation_from_value(value, self._redact)
        score = evaluation.metrics.get(self._job.metric, evaluation.metrics.get("", math.nan))
        number = len(self.scores)
        if number < outcome.MAX_VALUES:
            self.scores.append(score)
        if number >= len(self._job.cutoffs):
            return None
        cutoff = self._job.cutoffs[number]
        if not (score < cutoff.lowest or score > cutoff.highest or score in cutoff.known):
            return None
        why = "as an earlier program did" if score in cutoff.known else "too far behind the best programs"
        return replace(evaluation, pruned=True, error=f"Pruned after stage {number + 1}: it scored {score:.6g}, {why}.")


def _call_to_completion(
    function: Callable[..., Any], arguments: tuple[Any, ...], keywords: Mapping[str, Any]
) -> object:
    """Call a check or holdout function, and return its result or the last value that it yields.

    A function that needs arguments gets those of the entry point.
    """
    try:
        inspect.signature(function).bind()
    except TypeError:
        value = function(*arguments, **keywords)
    else:
        value = function()
    if isinstance(value, CoroutineType | AsyncGeneratorType):
        import asyncio
        from concurrent.futures import ThreadPoolExecutor

        with ThreadPoolExecutor(1) as thread:  # The script may be inside an event loop.
            return thread.submit(asyncio.run, _await_last_value(value)).result()
    return [None, *value][-1] if isinstance(value, GeneratorType) else value


async def _await_last_value(pending: Any) -> object:
    """Return a coroutine's result, or the last value of an asynchronous generator."""
    return [None, *[item async for item in pending]][-1] if isinstance(pending, AsyncGeneratorType) else await pending


@contextmanager
def _preserve_random_state() -> Iterator[None]:
    """Restore the global random generators after the block.

    A plain run has no checks, and the entry point must draw the same numbers as it does there.
    """
    numpy, state = sys.modules.get("numpy.random"), random.getstate()
    numpy_state = numpy.get_state() if numpy else None
    yield
    random.setstate(state)
    if numpy:
        numpy.set_state(numpy_state)


def _reopen_standard_streams() -> None:
    """Replace the worker's stream objects with line-buffered ones, so that a killed candidate's output is kept."""
    for descriptor, name in enumerate(("stdin", "stdout", "stderr")):
        mode = "w" if descriptor else "r"
        stream = open(descriptor, mode, 1, "utf-8", "backslashreplace", closefd=False)  # noqa: SIM115
        vars(sys).update({name: stream, f"__{name}__": stream})


def _run_script(script: Script) -> None:
    """Run the script, and wait for the threads that it started."""
    try:
        script.run()
    except SystemExit as ending:
        if ending.code or not EvolutionCoordinator().entry_points:
            raise
    for thread in threading.enumerate():  # Python would wait for these, and one may be calling the entry point.
        if thread is not threading.current_thread() and not thread.daemon and not _is_pool_thread(thread):
            thread.join()


def _is_pool_thread(thread: threading.Thread) -> bool:
    """Return whether a thread belongs to a pool. Such threads wait for work until the interpreter shuts down."""
    owner = getattr(getattr(thread, "_target", None), "__module__", None) or type(thread).__module__
    return owner.startswith("concurrent.futures") or ".loky." in owner


def _find_entry_point(name: str) -> Callable[..., Any]:
    """Return the last entry point that the script defined under this name, or under any name if it is empty."""
    for function in EvolutionCoordinator().entry_points[::-1]:
        if not name or name in (function.__name__, function.__qualname__):
            return function
    raise outcome.ScriptError(f"The script ended without defining its entry point{f', {name}()' if name else ''}.")


def _call_entry_point(entry_point: Callable[..., Any]) -> object:
    """Call an entry point that the script did not call itself."""
    try:
        inspect.signature(entry_point).bind()
    except TypeError:
        name = entry_point.__name__
        raise outcome.ScriptError(f"The script never called {name}(), which needs arguments: call it there.") from None
    value = entry_point()
    if isinstance(value, CoroutineType):
        import asyncio

        return asyncio.run(value)
    return value


def _flush_output() -> None:
    for stream in (sys.stdout, sys.stderr, sys.__stdout__, sys.__stderr__):
        with suppress(Exception):  # The script may have closed or replaced it.
            stream.flush()  # type: ignore[union-attr]
    with suppress(OSError):
        libc.call("fflush", None)
