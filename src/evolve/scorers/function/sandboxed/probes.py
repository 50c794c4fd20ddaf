"""Calls that are made under the conditions on which a rewrite may newly rely. They run in a version's own process."""

import copy
import inspect
import itertools
import random
import re
import typing
from collections import Counter, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import fields, is_dataclass
from types import FunctionType
from typing import Any

from evolve.scorers.function.sandboxed.calls import (
    MAX_ITERATOR_ITEMS,
    Call,
    LoadedCode,
    get_event_loop,
    resolve_result,
    unpack_call,
)
from evolve.scorers.function.sandboxed.inputs.generate import resolve_hints
from evolve.scorers.function.sandboxed.inputs.shapes import attributes_of, is_table, list_children, walk
from evolve.scorers.function.sandboxed.measure import time_call
from evolve.scorers.function.sandboxed.messages import Case
from evolve.scorers.function.sandboxed.observe import Observation, name_arguments, observe
from evolve.scorers.function.sandboxed.stand_ins import MockStandIn, activity
from evolve.scorers.function.sandboxed.values import ValueSnapshotter, format_snapshot

DEPTH = 1500
"""The length of a chain that is beyond Python's usual limit on recursion."""
_BRACKETS = re.compile(r"\([^()]*\)|\[[^\[\]]*\]|\{[^{}]*\}")
_SHORTEST_SERIES = 4
_DELAYED_TURNS = (8, 6, 4, 2, 0)

_earlier_arguments: dict[str, Any] = {}


def run_deep(version: LoadedCode, job: tuple[Case, bool]) -> str:
    """Make a call, and return the name of the error that ends it, or nothing.

    `job` holds the case, and whether to first nest a part of it `DEPTH` times. That is done here because so deep a
    value cannot be pickled.
    """
    case, nests = job
    version.prepare_case(case)
    arguments, keywords = unpack_call(case)
    if nests and (link := _find_link([*arguments, *keywords.values()])):
        _nest(*link)
    elif nests:
        arguments, keywords = _map_arguments(version, case, (arguments, keywords), lambda _, each: _nest_text(each))
    try:
        if isinstance(value := resolve_result(version.functions[case.target_index](*arguments, **keywords)), Iterator):
            deque(itertools.islice(value, MAX_ITERATOR_ITEMS), 0)
    except Exception as error:
        return type(error).__name__
    return ""


def can_nest(version: LoadedCode, case: Case) -> bool:
    """Return whether the call has brackets in a text, or a part that holds one of its own type, as a tree does."""
    arguments, keywords = unpack_call(case)
    values = [*arguments, *keywords.values()]
    return _find_link(values) is not None or any(_nest_text(each) is not each for each in values)


def _nest_text(value: Any) -> Any:
    """Return a text with its first pair of innermost brackets nested `DEPTH` times. Any other value is unchanged."""
    if type(value) is not str or not (found := _BRACKETS.search(value)):
        return value
    return value[: found.start()] + found[0][0] * DEPTH + found[0] + found[0][-1] * DEPTH + value[found.end() :]


def _find_link(values: Sequence[Any]) -> tuple[Any, tuple[Any, ...]] | None:
    """Return the innermost part that holds one of its own type, with the one or two keys that lead there."""
    found: tuple[Any, tuple[Any, ...]] | None = None
    for part in (part for each in values for part in walk(each) if not isinstance(part, tuple | set | frozenset)):
        for key, child in list_children(part):
            if type(child) is type(part):
                found = part, (key,)
            elif isinstance(child, list | dict):
                inner = [at for at, each in list_children(child) if type(each) is type(part)]
                is_outer = found is None or type(part) is not list
                found = (part, (key, inner[0])) if inner and is_outer else found
    return found


def _nest(part: Any, keys: tuple[Any, ...]) -> None:
    def link(parent: Any, child: Any) -> Any:
        holder = dict(list_children(parent))[keys[0]] if keys[1:] else parent
        if keys[-1] in attributes_of(holder):
            object.__setattr__(holder, keys[-1], child)
        else:
            holder[keys[-1]] = child
        return parent

    chain = copy.deepcopy(part)
    for _ in range(DEPTH):
        chain = link(copy.deepcopy(part), chain)
    link(part, chain)


def add_outlier(outlier: float, version: LoadedCode, case: Case) -> Case | None:
    """Return the case with a new second item in its first series of floats, or `None` if it has no series."""
    arguments, keywords = call = unpack_call(case, keep_paths=True)
    for part in walk([arguments, keywords]):
        with suppress(Exception):
            if type(part) is list and len(part) >= _SHORTEST_SERIES and type(part[1]) is float:
                part[1] = outlier
            elif is_table(part) and len(part) >= _SHORTEST_SERIES and hasattr(part, "columns"):
                part.iloc[1, [each.kind for each in part.dtypes].index("f")] = outlier
            elif is_table(part) and len(part) >= _SHORTEST_SERIES and part.dtype.kind == "f":
                getattr(part, "iloc", part)[1] = outlier
            else:
                continue
            return version.pack_case(case.target_index, call, "generated")
    return None


def add_missing_cell(version: LoadedCode, case: Case) -> Case | None:
    """Return the case with one missing value in its first series or data frame, or `None` if it has none with room."""
    arguments, keywords = call = unpack_call(case, keep_paths=True)
    for part in walk([arguments, keywords]):
        if is_table(part) and hasattr(part, "iloc") and len(part):
            types = part.dtypes if part.ndim > 1 else [part.dtype]
            if columns := [number for number, each in enumerate(types) if each.kind in "fOM"]:
                row = random.randrange(len(part))
                part.iloc[(row, random.choice(columns)) if part.ndim > 1 else row] = None
                return version.pack_case(case.target_index, call, "generated")
    return None


def use_subclasses(version: LoadedCode, case: Case) -> Case | None:
    """Return the case with objects turned into the project's subclasses of theirs, or `None` if there is none.

    A subclass counts only if it is built as its base is, so that the same attributes make a valid object.
    """
    arguments, keywords = call = unpack_call(case, keep_paths=True)
    is_changed = False
    for part in (each for each in walk([arguments, keywords]) if attributes_of(each)):
        kinds = [each for each in type.__subclasses__(type(part)) if _is_built_alike(each, type(part), version)]
        with suppress(TypeError, IndexError):
            object.__setattr__(part, "__class__", random.choice(kinds))
            is_changed = True
    return version.pack_case(case.target_index, call, "generated") if is_changed else None


def _is_built_alike(kind: Any, base: Any, version: LoadedCode) -> bool:
    if inspect.getmodule(kind) not in version.modules.values() or "<locals>" in kind.__qualname__:
        return False
    if is_dataclass(kind) and is_dataclass(base) and "__post_init__" not in vars(kind):
        return [each.name for each in fields(kind)] == [each.name for each in fields(base)]
    return kind.__init__ is base.__init__ and kind.__new__ is base.__new__


def make_unhashable(version: LoadedCode, case: Case) -> Case | None:
    """Return the case with lists where the annotations allow any value: as items, or as a callback's results."""
    hints = resolve_hints(version.functions[case.target_index])

    def change(name: str, value: Any) -> Any:
        origin, inner = typing.get_origin(hint := hints.get(name)), typing.get_args(hint)
        if origin in (typing.Union, type(int | None)):
            hint = inner[0]
            origin, inner = typing.get_origin(hint), typing.get_args(hint)
        if callable(value) and Callable in (hint, origin) and (not inner or inner[-1] in (Any, object)):
            return lambda *arguments, **keywords: [value(*arguments, **keywords)]
        return [[each] for each in value] if type(value) is list and inner in ((Any,), (object,)) else value

    changed = _map_arguments(version, case, call := unpack_call(case, keep_paths=True), change)
    pairs = zip((*changed[0], *changed[1].values()), (*call[0], *call[1].values()), strict=True)
    is_changed = any(new is not old for new, old in pairs)
    return version.pack_case(case.target_index, changed, "generated") if is_changed else None


def count_callbacks(version: LoadedCode, case: Case) -> Counter[str]:
    """Make a call, and count how often it calls each function that it is given, with each set of arguments."""
    call = _map_arguments(version, case, unpack_call(case), _watch)
    version.prepare_case(case)
    time_call(version, case, call)
    return Counter(
        spec.name + format_snapshot(ValueSnapshotter(consumes=False).snapshot(arguments, ""))
        for spec, arguments, _ in activity.calls
        if spec.function
    )


def observe_refilled(version: LoadedCode, case: Case) -> Observation:
    """Observe a case whose arguments are the previous case's objects, with new content."""

    def refill(name: str, value: Any) -> Any:
        earlier = _earlier_arguments.setdefault(name, value)
        if earlier is value or type(earlier) is not type(value) or _holds_itself(value):
            earlier = value
        elif type(value) in (list, bytearray):
            earlier[:] = value
        elif type(value) in (dict, set):
            earlier.clear()
            earlier.update(value)
        elif version.is_project_file(
            getattr(inspect.getmodule(type(value)), "__file__", None)
        ) and _has_only_attributes(value):
            object.__setattr__(earlier, "__dict__", vars(value))
        else:
            earlier = value
        _earlier_arguments[name] = earlier
        return earlier

    return observe(version, case, lambda call: _map_arguments(version, case, call, refill))


def _has_only_attributes(value: Any) -> bool:
    """Return whether the value is a mutable object whose whole state is in its `__dict__`."""
    is_frozen = getattr(getattr(value, "__dataclass_params__", None), "frozen", False)
    is_plain = hasattr(value, "__dict__") and not any("__new__" in vars(each) for each in type(value).__mro__[:-1])
    return is_plain and not is_frozen and attributes_of(value).keys() == vars(value).keys()


def _holds_itself(value: Any) -> bool:
    return any(child is value for part in walk(value) for _, child in list_children(part))


def observe_failure(error: str, version: LoadedCode, case: Case) -> Observation:
    """Observe a case in which the first call of a mock raises the exception that the expression `error` names."""
    with suppress(Exception):
        kind = eval(error, dict(vars(version.modules[version.request.targets[case.target_index].path])))
        activity.failure = kind.__new__(kind)
    try:
        return observe(version, case)
    finally:
        activity.failure = None


def observe_reordered(version: LoadedCode, case: Case) -> Observation:
    """Observe a case in which later tasks overtake earlier ones, as they do when their waits differ."""
    import asyncio

    turns = itertools.cycle(_DELAYED_TURNS)

    async def delay(work: Any, count: int) -> Any:
        for _ in range(count):
            await asyncio.sleep(0)
        return await work

    get_event_loop().set_task_factory(
        lambda loop, work, **options: asyncio.Task(delay(work, next(turns)), loop=loop, **options)
    )
    return observe(version, case)


def _watch(name: str, value: Any) -> Any:
    is_plain = isinstance(value, FunctionType) and not inspect.iscoroutinefunction(value)
    return MockStandIn(name, False, [], value) if is_plain else value


def _map_arguments(version: LoadedCode, case: Case, call: Call, change: Callable[[str, Any], Any]) -> Call:
    names = name_arguments(version, case, call)
    return tuple(map(change, names, call[0])), {name: change(name, each) for name, each in call[1].items()}
