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

_COROUTINE_OR_ASYNC_GENERATOR = 0x80 | 0x200  # The code flags that `inspect` reads.


class EvolutionCoordinator:
    """Holds what the decorators saw. The state of a search lives in a `Run`, never here."""

    _instance: EvolutionCoordinator | None = None

    keywords: dict[tuple[str, int], dict[str, Any]]
    """The values given to each decorator, by the file and line of its call."""
    entry_points: list[Callable[..., Any]]
    """The decorated entry points, in order of definition."""
    checks: list[Callable[..., Any]]
    holdouts: list[Callable[..., Any]]
    on_call: Callable[[tuple[Any, ...], dict[str, Any]], None] | None
    on_stage: Callable[[object], None] | None
    on_finish: Callable[[object, BaseException | None], None] | None
    """The worker sets these three, to see the entry point called, yield, and return or raise."""
    request: str
    """The worker sets this to `Job.request`."""
    _flags: list[str] | None
    _started_as: tuple[str, list[str]]
    """The working directory and the script's own arguments, before the script can change them."""
    _exit_code: int | None

    def __new__(cls) -> EvolutionCoordinator:
        if cls._instance is None:
            cls._instance = super().__new__(cls)
            cls._instance.reset()
            cls._instance._take_flags()
        return cls._instance

    def reset(self) -> None:
        """Forget every registration and go back to plain runs."""
        self.keywords = {}
        self.entry_points = []
        self.checks = []
        self.holdouts = []
        self.on_call = self.on_stage = self.on_finish = None
        self.request = ""
        self._calling = False
        self._flags = None
        self._exit_code = None

    if TYPE_CHECKING:

        @overload
        def evolve(self, goal: str | None = None, **settings: Any) -> Callable[[Marked], Marked]: ...
        @overload
        def evolve(self, goal: Marked) -> Marked: ...

    def evolve(self, goal: Any = None, **settings: Any) -> Any:
        """Mark a function, method or class as a target. Other keywords are settings."""
        if goal is not None and not isinstance(goal, str):
            return goal
        self._remember({"goal": goal, **settings})
        return lambda target: target

    def main_entrypoint(self, function: Callable[..., Any] | None = None, /, **settings: Any) -> Any:
        """Mark the function that scores the targets: it returns a dict of metrics, or one number."""
        self._remember(settings)
        return self._wrap if function is None else self._wrap(function)

    def check(self, function: Any = None, /) -> Any:
        """Mark a gate that runs before the entry point. Raising or returning `False` fails the candidate."""
        return self._keep(self.checks, function)

    def holdout(self, function: Any = None, /) -> Any:
        """Mark scoring on data that the search never sees. It runs on the original and the finalists only."""
        return self._keep(self.holdouts, function)

    def _keep(self, kept: list[Callable[..., Any]], function: Any) -> Any:
        if function is None:
            return lambda marked: self._keep(kept, marked)
        kept.append(function)
        return function

    def _remember(self, keywords: dict[str, Any]) -> None:
        caller = sys._getframe(2)
        self.keywords[os.path.abspath(caller.f_code.co_filename), caller.f_lineno] = keywords

    def _wrap(self, function: Callable[..., Any]) -> Callable[..., Any]:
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
                    result = _last([self._staged(stage, is_first) for stage in result])
            except BaseException as error:
                self._finished(None, error, is_first)
                raise
            return self._finished(result, None, is_first)

        async def finish_later(pending: Any, is_first: bool) -> Any:
            try:
                if isinstance(pending, AsyncGeneratorType):
                    result = _last([self._staged(stage, is_first) async for stage in pending])
                else:
                    result = await pending
            except BaseException as error:
                self._finished(None, error, is_first)
                raise
            return self._finished(result, None, is_first)

        async def call_async(*args: Any, **kwargs: Any) -> Any:
            return await call(*args, **kwargs)

        flags = getattr(getattr(function, "__code__", None), "co_flags", 0)
        entry_point = wraps(function)(call_async if flags & _COROUTINE_OR_ASYNC_GENERATOR else call)
        self.entry_points.append(entry_point)
        return entry_point

    def _staged(self, stage: object, is_first: bool) -> object:
        if is_first and self.on_stage is not None:
            self.on_stage(stage)
        return stage

    def _finished(self, result: object, error: BaseException | None, is_first: bool) -> object:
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
        if self._exit_code is None:
            self._exit_code = 1
            sys.stdout, sys.stderr = sys.__stdout__, sys.__stderr__  # The script may be silencing its scorer.
            _unshadow_libraries()
            from evolve.cli.script import evolve_this_script

            self._exit_code = evolve_this_script(flags, *self._started_as, self.keywords, entry_point)
        import threading

        if threading.current_thread() is not threading.main_thread():
            _leave(self._exit_code)
        raise SystemExit(self._exit_code)

    def _at_exit(self, pid: int) -> None:
        if self._flags is None or pid != os.getpid():
            return
        if self._exit_code is not None:
            if self._exit_code:  # The script may have swallowed the SystemExit.
                _leave(self._exit_code)
        elif hasattr(sys, "last_value"):
            print("Nothing was evolved: the script failed before it called its entry point.", file=sys.stderr)
        else:
            _leave(2, self._why_nothing_ran())

    def _why_nothing_ran(self) -> str:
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
    """A `secrets.py` or `rich.py` beside the script must not stand in for the one that Evolve imports."""
    from importlib.machinery import PathFinder

    main = getattr(sys.modules["__main__"], "__file__", None) or "."
    own = {os.getcwd(), os.path.dirname(os.path.realpath(main))}
    others = [path for path in sys.path if os.path.realpath(path) not in own]
    sys.path[:] = others + [path for path in sys.path if path not in others]
    for name, module in list(sys.modules.items()):
        file = module.__dict__.get("__file__") if type(module) is type(sys) and name != "__main__" else None
        if file and os.path.dirname(file) in own and PathFinder.find_spec(name, others):
            del sys.modules[name]


def _last(stages: list[Any]) -> Any:
    return stages[-1] if stages else None


def _leave(code: int, message: str = "") -> NoReturn:
    """End the process from a place where SystemExit would not set its exit code."""
    try:
        sys.stderr.write(message)
        sys.stderr.flush()
        sys.stdout.flush()
    finally:
        os._exit(code)
