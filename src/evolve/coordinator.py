"""The decorators, and the singleton that remembers what they marked.

Every plain run and every sandbox imports this module, so it loads nothing that Python has not loaded already.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any, NoReturn, TypeVar, overload

    Marked = TypeVar("Marked")

SOLUTION_VARIABLE = "_EVOLVE_SOLUTION"
"""In an evaluation, it names the file of the kept solution."""
_COROUTINE_OR_ASYNC_GENERATOR = 0x80 | 0x200  # The code flags that `inspect` reads.


class EvolutionCoordinator:
    """The singleton that records what the decorators marked. The state of a search is in a `Run`, never here."""

    _instance: EvolutionCoordinator | None = None

    keywords: dict[tuple[str, int], dict[str, Any]]
    """The values given to each decorator, by the file and line of its call."""
    entry_points: list[Callable[..., Any]]
    """The decorated entry points, in order of definition."""
    checks: list[Callable[..., Any]]
    holdouts: list[Callable[..., Any]]
    on_call: Callable[[tuple[Any, ...], dict[str, Any]], None] | None
    """Set by the worker, and called with the entry point's arguments."""
    on_stage: Callable[[object], None] | None
    """Set by the worker, and called with each cascade level that the entry point yields."""
    on_finish: Callable[[object, BaseException | None], None] | None
    """Set by the worker, and called with the entry point's result or exception."""
    request: str
    """The worker sets this to `Job.request`."""
    solution: str
    """The worker sets this to `Job.solution`."""
    _flags: list[str] | None
    _started_as: tuple[str, list[str]]
    """The working directory and the script's own arguments, before the script can change them."""
    _exit_code: int | None

    def __new__(cls) -> EvolutionCoordinator:
        if cls._instance is None:
            cls._instance = super().__new__(cls)
        return cls._instance

    def __init__(self) -> None:
        """Set up the singleton on the first call. Later calls change nothing."""
        if not hasattr(self, "keywords"):
            self.reset()
            self._take_flags()

    def reset(self) -> None:
        """Forget every registration and go back to plain runs."""
        self.keywords = {}
        self.entry_points = []
        self.checks = []
        self.holdouts = []
        self.on_call = self.on_stage = self.on_finish = None
        self.request = self.solution = ""
        self._calling = False
        self._flags = None
        self._exit_code = None

    if TYPE_CHECKING:

        @overload
        def evolve(self, goal: str | None = None, **settings: Any) -> Callable[[Marked], Marked]: ...
        @overload
        def evolve(self, goal: Marked) -> Marked: ...

    def evolve(self, goal: Any = None, **settings: Any) -> Any:
        """Mark a function, method or class as a target, which a run may rewrite.

        Args:
            goal: What to improve, in plain words.
            **settings: Settings for the run, such as `iterations=50`.

        Returns:
            A decorator that leaves the target unchanged. `@evolve` also works without parentheses.
        """
        if goal is not None and not isinstance(goal, str):
            return goal
        self._record_keywords({"goal": goal, **settings})
        return lambda target: target

    def main_entrypoint(self, function: Callable[..., Any] | None = None, /, **settings: Any) -> Any:
        """Mark the function that scores the targets. With `--evolve`, calling it starts the run.

        Args:
            function: Returns a dict of metrics, or one number. It may be `async`. It may also yield metrics several
                times, from cheap to costly, and the last ones are then its result.
            **settings: Settings for the run.

        Returns:
            The wrapped function, or a decorator if only settings were given.
        """
        self._record_keywords(settings)
        return self._wrap if function is None else self._wrap(function)

    def check(self, function: Any = None, /) -> Any:
        """Mark a test that each candidate must pass before the entry point runs.

        Args:
            function: Fails the candidate by raising an exception, or by returning a false value. `None` is false only
                if the original's is not `None`.

        Returns:
            The function, unchanged.
        """
        return self._register(self.checks, function)

    def holdout(self, function: Any = None, /) -> Any:
        """Mark a function that scores on data which the search never sees.

        Args:
            function: Returns metrics, like the entry point. It runs only on the original and the finalists.

        Returns:
            The function, unchanged.
        """
        return self._register(self.holdouts, function)

    def best_solution(self) -> Any:
        """Return the solution of the run's best evaluation so far, for a candidate to start from.

        Returns:
            A new copy of the solution, with its tuples and arrays. It is `None` until the run has one, outside a run,
            and whenever the program is scored as a patch.
        """
        path = os.environ.get(SOLUTION_VARIABLE)
        if not path or not (self.solution or os.path.exists(path)):
            return None
        from evolve.solution_format import decode_solution

        if not self.solution:  # The evaluation has started this process.
            with open(path) as file:
                self.solution = file.read()
        os.makedirs(path + ".used", exist_ok=True)
        return decode_solution(self.solution)

    def _register(self, functions: list[Callable[..., Any]], function: Any) -> Any:
        if function is None:
            return lambda marked: self._register(functions, marked)
        functions.append(function)
        return function

    def _record_keywords(self, keywords: dict[str, Any]) -> None:
        """Record a decorator's keywords under the file and line where it was called."""
        caller = sys._getframe(2)
        self.keywords[os.path.abspath(caller.f_code.co_filename), caller.f_lineno] = keywords

    def _wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
        """Wrap an entry point so that calling it starts a run under `--evolve`, and otherwise reports to the worker."""
        from functools import wraps
        from types import AsyncGeneratorType, CoroutineType, GeneratorType

        def call(*args: Any, **kwargs: Any) -> Any:
            if self._flags is not None:
                self._run_evolution(self._flags, function)
            is_first, self._calling = not self._calling, True  # A candidate's own call must not become the result.
            if is_first and self.on_call is not None:
                self.on_call(args, kwargs)
            try:
                result = function(*args, **kwargs)
                if isinstance(result, CoroutineType | AsyncGeneratorType):
                    return finish_later(result, is_first)
                if isinstance(result, GeneratorType):
                    result = _last_or_none([self._report_level(level, is_first) for level in result])
            except BaseException as error:
                self._report_finish(None, error, is_first)
                raise
            return self._report_finish(result, None, is_first)

        async def finish_later(pending: Any, is_first: bool) -> Any:
            try:
                if isinstance(pending, AsyncGeneratorType):
                    result = _last_or_none([self._report_level(level, is_first) async for level in pending])
                else:
                    result = await pending
            except BaseException as error:
                self._report_finish(None, error, is_first)
                raise
            return self._report_finish(result, None, is_first)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return await call(*args, **kwargs)

        flags = getattr(getattr(function, "__code__", None), "co_flags", 0)
        entry_point = wraps(function)(call_async if flags & _COROUTINE_OR_ASYNC_GENERATOR else call)
        self.entry_points.append(entry_point)
        return entry_point

    def _report_level(self, level: object, is_first: bool) -> object:
        if is_first and self.on_stage is not None:
            self.on_stage(level)
        return level

    def _report_finish(self, result: object, error: BaseException | None, is_first: bool) -> object:
        if is_first and self.on_finish is not None:
            self.on_finish(result, error)
        return result

    def _take_flags(self) -> None:
        """Take `--evolve` and all that follows it out of `sys.argv`, before the script's own parser looks."""
        if "--evolve" not in sys.argv[1:]:
            return
        import atexit

        start = sys.argv.index("--evolve", 1)
        self._flags = sys.argv[start + 1 :]
        del sys.argv[start:]
        self._started_as = (os.getcwd(), sys.argv[1:])
        atexit.register(self._at_exit, os.getpid())
        if "--help" in self._flags:
            self._run_evolution(self._flags, None)

    def _run_evolution(self, flags: list[str], entry_point: Callable[..., Any] | None) -> NoReturn:
        """Run the `--evolve` command, once, and end the script with its exit code."""
        if self._exit_code is None:
            self._exit_code = 1
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # The script may be silencing its scorer.
            _unshadow_libraries()
            from evolve.cli.script import evolve_this_script

            self._exit_code = evolve_this_script(flags, *self._started_as, self.keywords, entry_point)
        import threading

        if threading.current_thread() is not threading.main_thread():
            _exit_now(self._exit_code)
        raise SystemExit(self._exit_code)

    def _at_exit(self, pid: int) -> None:
        """Keep the run's exit code, or explain why `--evolve` did nothing."""
        if self._flags is None or pid != os.getpid():
            return
        if self._exit_code is not None:
            if self._exit_code:  # The script may have swallowed the SystemExit.
                _exit_now(self._exit_code)
        elif hasattr(sys, "last_value"):
            print("Nothing was evolved: the script failed before it called its entry point.", file=sys.stderr)
        else:
            _exit_now(2, self._explain_no_run())

    def _explain_no_run(self) -> str:
        if not self.entry_points:
            return (
                "Error: nothing was evolved, because the script ended without an entry point.\n"
                "Put @main_entrypoint on the function that returns the metrics, and call that function.\n"
            )
        name = self.entry_points[-1].__name__
        return (
            f"Error: nothing was evolved, because the script never called its entry point, {name}().\n"
            f"Call it at the end of the script, or use: evolve run {sys.argv[0]}\n"
        )


def _unshadow_libraries() -> None:
    """Keep a `secrets.py` or `rich.py` beside the script from replacing the module that Evolve imports."""
    from importlib.machinery import PathFinder

    main = getattr(sys.modules["__main__"], "__file__", None) or "."
    own = {os.getcwd(), os.path.dirname(os.path.realpath(main))}
    others = [path for path in sys.path if os.path.realpath(path) not in own]
    sys.path[:] = others + [path for path in sys.path if path not in others]
    for name, module in sys.modules.copy().items():
        file = module.__dict__.get("__file__") if type(module) is type(sys) and name != "__main__" else None
        if file and os.path.dirname(file) in own and PathFinder.find_spec(name, others):
            del sys.modules[name]


def _last_or_none(levels: list[Any]) -> Any:
    return levels[-1] if levels else None


def _exit_now(code: int, message: str = "") -> NoReturn:
    """End the process from a place where SystemExit would not set its exit code."""
    try:
        sys.stderr.write(message)
        sys.stderr.flush()
        sys.stdout.flush()
    finally:
        os._exit(code)
