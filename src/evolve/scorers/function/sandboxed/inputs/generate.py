"""Generates new calls to a target, from its annotations and from known calls.

A template is a known call, as a mapping from parameter names to values, from which new calls are derived.
"""

import ast
import inspect
import math
import os
import random
import re
import tempfile
import time
import typing
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice, product, repeat, takewhile, zip_longest
from typing import TYPE_CHECKING, Any, TypeVar

from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.calls import Call, LoadedCode, files_of, unpack_call, with_files
from evolve.scorers.function.sandboxed.inputs.objects import (
    Excerpter,
    change_one_value,
    mutate_part,
    rebuild_changed,
)
from evolve.scorers.function.sandboxed.inputs.shapes import find_missing_field, list_types, walk
from evolve.scorers.function.sandboxed.inputs.strategies import CHARACTER_FAMILIES, is_textual, with_fallback
from evolve.scorers.function.sandboxed.messages import Case, Origin
from evolve.scorers.function.sandboxed.stand_ins import StandIn

if TYPE_CHECKING:
    from evolve.scorers.function.sandboxed.inputs.strategies import Strategy, StrategyBuilder


_Item = TypeVar("_Item")

SIZES = (2, 3, 3, 4, 4, 5, 5, 6, 7, 8, 9, 12) * 3 + (1, 17, 20, 25, 33, 70, 130, 130, 300, 300, 300, 1100, 1100, 3000)
_CHAIN_SIZES = (5, 60, 300, 1100, 1100, 1100)
LARGEST_SIZE = 200_000
_MAX_TEMPLATES = 80
_MIN_DRAWN = 50
_MAX_DRAFTED = 120
_MAX_TEMPLATE_BYTES, _SLOWEST_TEMPLATE = 20_000, 0.005
_EXCERPT_SIZES = (3, 4, 5, 6, 8, 10, 12, 16, 24, 40)
_MAX_CHAINS = 8
_GUESSES: tuple[Any, ...] = (
    *([3, 1, 4, 1, 5, 9, 2, 6], 7, "to be or not to be", ["pear", "fig", "fig", "apple"], [[1, 2], [3, 4]], 2.5),
    *({0: [1, 2], 1: [2], 2: [0]}, {"a": 2, "b": 1}, [(1, 4), (2, 3), (6, 8)]),
)
_MAX_GUESSES = 800
_VARIED_VARIABLES = 60
_MAKING_SECONDS = 1.5
"""The processor time for making one kind of input. Values such as data frames are slow to make, and so are fewer."""


@dataclass(frozen=True, kw_only=True)
class GenerationSpec:
    """Says which inputs to generate for one target."""

    target_index: int
    known: tuple[Case, ...]
    count: int
    """How many small calls to draw. As many resized calls are added."""
    seed: int
    literals: frozenset[Any] = frozenset()
    """The constants to generate values around. By default they are the original's."""
    with_nan: bool = False


def generate_cases(version: LoadedCode, spec: GenerationSpec) -> list[Case]:
    """Generate small calls with Hypothesis, and add edge cases and larger versions of them."""
    os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = tempfile.mkdtemp()
    warnings.simplefilter("ignore")
    _skip_constant_search()
    from evolve.scorers.function.sandboxed.inputs.resize import GraphResizer, Resizer
    from evolve.scorers.function.sandboxed.inputs.strategies import StrategyBuilder

    rng = random.Random(spec.seed)
    signature, literals = (
        _signature_of(version, spec.target_index),
        spec.literals or _find_constants(version, spec.target_index),
    )
    small = [case for case in spec.known if len(case.packed) < _MAX_TEMPLATE_BYTES] or spec.known[:2]
    excerpts = _make_excerpts(signature, spec, rng)
    light = [case for case in small if len(case.packed) < _MAX_TEMPLATE_BYTES and case.seconds < _SLOWEST_TEMPLATE]
    whole = light if light or excerpts else small
    templates = list(_to_templates(signature, rng.sample(whole, min(len(whole), 4 * _MAX_TEMPLATES))))
    templates = _sample_templates([*excerpts[: max(8, 20 - len(templates))], *templates])
    builder = StrategyBuilder(literals, with_nan=spec.with_nan)
    strategies = _build_strategies(version, spec.target_index, signature, templates, builder)
    drawn = _draw_calls(signature, strategies, templates, spec) if strategies is not None else []
    limits = sorted(each for each in literals if type(each) is int and 8 < each < LARGEST_SIZE)
    thresholds = [size for each in rng.sample(limits, min(len(limits), 3)) for size in (each, each + 1, 2 * each)]
    sizes = [*thresholds * 3, *SIZES * 9][: spec.count]
    grown = []
    for size, is_chain in _take_in_time(
        [*zip(_CHAIN_SIZES, repeat(True)), *zip(sizes, repeat(False))] if drawn else ()
    ):
        template = rng.choice(templates if templates and rng.random() < 0.6 else drawn)
        grown.append(Resizer(size, rng, is_chain=is_chain).resize_call(template))
    for template in _take_in_time(rng.choices(templates or drawn, k=len(drawn) // 8) if drawn else ()):
        grown += [GraphResizer(rng.randint(3, 8), rng).resize_call(template), respell_word(template, rng)]
    kinds = (list(_vary_near_zero([*templates, *drawn])), drawn, grown, excerpts)
    calls = (call for kind in kinds for call in _take_in_time(_to_calls(signature, kind)))
    return [*_pack_cases(version, spec.target_index, calls, "generated"), *_resize_files(small, sizes[::2], rng)]


def _skip_constant_search() -> None:
    """Keep Hypothesis from parsing every module of the project for constants, which takes seconds."""
    from hypothesis.internal import conjecture

    providers = getattr(conjecture, "providers", None)
    if hasattr(providers, "is_local_module_file"):  # It has no setting for this, and older versions do not search.
        vars(providers)["is_local_module_file"] = lambda path: False


def _make_excerpts(signature: inspect.Signature, spec: GenerationSpec, rng: random.Random) -> list[dict[str, Any]]:
    """Return small parts of the largest known calls. They have real values, and take little time to check."""
    largest = list(_to_templates(signature, sorted(spec.known, key=lambda case: -len(case.packed))[:_MAX_CHAINS]))
    pairs = _take_in_time(islice(cycle(product(_EXCERPT_SIZES, largest)), spec.count // 3))
    return [made for size, each in pairs if (made := Excerpter(size, rng).cut_call(each))]


def generate_chains(version: LoadedCode, job: tuple[Sequence[Case], int, int]) -> list[Case]:
    """Return calls in which each item refers to the next. `job` holds known cases, the length and a seed."""
    from evolve.scorers.function.sandboxed.inputs.resize import Resizer

    known, length, seed = job
    rng, signature = random.Random(seed), _signature_of(version, known[0].target_index)
    templates = list(_to_templates(signature, known))
    picked = _take_in_time(rng.choices(templates, k=_MAX_CHAINS) if templates else ())
    made = [Resizer(length, rng, is_chain=True).resize_call(each) for each in picked]
    return _pack_cases(version, known[0].target_index, _to_calls(signature, made), "generated")


def _take_in_time(items: Iterable[_Item]) -> Iterator[_Item]:
    """Yield the items until the caller's work on them has used up its time."""
    deadline = time.process_time() + _MAKING_SECONDS
    return takewhile(lambda _: time.process_time() < deadline, items)


class _OutOfTimeError(BaseException):
    """Stops Hypothesis, which would take an ordinary exception for a failure to shrink."""


def _resize_files(known: Sequence[Case], sizes: Iterable[int], rng: random.Random) -> list[Case]:
    """Return copies of the cases that have files, with those files resized to each of the sizes."""
    from evolve.scorers.function.sandboxed.inputs.resize import Resizer

    cases = [
        Case(target_index=each.target_index, packed=each.packed, origin="generated")
        for each in known
        if any(files_of(each).values())
    ]
    pairs = ((size, rng.choice(cases)) for size in (sizes if cases else ()))
    return list(
        dict.fromkeys(with_files(case, Resizer(size, rng).resize_files(files_of(case))) for size, case in pairs)
    )


def _sample_templates(templates: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return a sample that has every combination of parameters and types, however rare it is."""
    options: dict[object, list[dict[str, Any]]] = {}
    for template in templates:
        options.setdefault(tuple((name, type(each)) for name, each in template.items()), []).append(template)
    return [template for turn in zip_longest(*options.values()) for template in turn if template is not None][
        :_MAX_TEMPLATES
    ]


def _vary_near_zero(templates: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Yield calls in which one number is just above, at or below zero. Random draws may never try those."""
    for name in dict.fromkeys(name for template in templates for name in template):
        for template in [template for template in templates if type(template.get(name)) in (int, float)][:4]:
            yield from (template | {name: type(template[name])(edge)} for edge in (-2, -1, 0, 1))


def fuzz_cases(version: LoadedCode, spec: GenerationSpec) -> list[Case]:
    """Generate very many small calls, to find a bug that one input in a thousand shows.

    It does not use Hypothesis, which is too slow for so many.
    """
    from evolve.scorers.function.sandboxed.inputs.resize import GraphResizer, Resizer

    rng, signature = random.Random(spec.seed), _signature_of(version, spec.target_index)
    small = sorted(spec.known, key=lambda case: len(case.packed))[: len(spec.known) * 3 // 4 + 1]
    templates, made = list(_to_templates(signature, rng.sample(small, min(len(small), _MAX_TEMPLATES)))), []
    real = list(_to_templates(signature, [case for case in small if case.origin != "generated"][:_MAX_TEMPLATES]))
    light = (c for c in spec.known if len(c.packed) < _MAX_TEMPLATE_BYTES and c.seconds < _SLOWEST_TEMPLATE)
    recorded = list(
        _to_templates(signature, [c for c in light if c.origin in ("recorded", "drafted")][:_MAX_TEMPLATES])
    )
    for number in _take_in_time(range(spec.count if templates else 0)):
        template = rng.choice(real if real and rng.random() < 0.3 else templates)  # Only these are sure to be valid.
        if template and all(type(each) is int for each in template.values()):  # Counting up misses no small number.
            made.append({name: rng.randrange(40) for name in template} | {rng.choice(list(template)): number})
        elif rng.random() < 0.25:
            made.append(change_one_value(rng.choice(recorded) if recorded and rng.random() < 0.7 else template, rng))
        elif rng.random() < 0.2 and (other := respell_word(template, rng)) is not template:
            made.append(other)
        else:
            made.append(rng.choice([Resizer, Resizer, GraphResizer])(rng.randint(2, 10), rng).resize_call(template))
    cases = _pack_cases(version, spec.target_index, _to_calls(signature, made), "generated")
    cases += _resize_files(small[:_MAX_TEMPLATES], (rng.randint(1, 10) for _ in range(spec.count // 4)), rng)
    for usual in (each for each in version.request.baseline.variables if each.target_index == spec.target_index):
        grown = (
            ((), Resizer(rng.randint(2, 10), rng).resize_call(unpack_call(usual, keep_paths=True)[1]))
            for _ in range(_VARIED_VARIABLES)
        )
        others = _pack_cases(version, spec.target_index, grown, "generated")
        cases[::3] = [replace(case, variables=other) for case, other in zip(cases[::3], cycle(others or [usual]))]
    return cases


def mutate_cases(version: LoadedCode, spec: GenerationSpec) -> list[Case]:
    """Return the known cases with small changes inside their objects, to the attributes that the code names.

    That may break an invariant, so it is only for objects from which nothing else makes enough inputs.
    """
    rng, target = random.Random(spec.seed), version.request.targets[spec.target_index]
    source = version.read_source(target.path)
    names = [
        outline.find_words([each]) for each in (outline.find_functions(source)[target.name], outline.parse(source))
    ]

    def mutate() -> Iterator[Call]:
        for number in _take_in_time(range(spec.count // 2)):
            arguments, keywords = unpack_call(rng.choice(spec.known), keep_paths=True)
            for _ in range(rng.randint(2, 6) if number % 4 else 0):
                arguments = tuple(rebuild_changed(each, rng) for each in arguments)
            for _ in range(rng.randint(1, 3)):
                with suppress(Exception):
                    mutate_part([*arguments, *keywords.values()], names[number % 2], rng)
            yield arguments, keywords

    return _pack_cases(version, spec.target_index, mutate(), "generated")


def shorten_case(version: LoadedCode, case: Case) -> list[Case]:
    """Return slightly smaller versions of a case.

    Every long argument loses the same part, so that the arguments still match each other.
    """
    from evolve.scorers.function.sandboxed.inputs.resize import slice_by_share

    calls = []
    for span in ((0, 0.95), (0, 0.9), (0.05, 1), (0.1, 1)):
        arguments, keywords = unpack_call(case, keep_paths=True)
        named = {name: slice_by_share(each, *span) for name, each in keywords.items()}
        calls.append((tuple(slice_by_share(each, *span) for each in arguments), named))
    return _pack_cases(version, case.target_index, iter(calls), "generated")


def mentions_nan(source: bytes, lines: range | None = None) -> bool:
    """Return whether the code that starts within `lines` has a name or a constant that refers to NaN."""
    found = (code for code in outline.compile_code_objects(source) if not lines or code.co_firstlineno in lines)
    words = {str(word).lower() for code in found for word in (*code.co_names, *code.co_consts)}
    return any(word.startswith(("nan", "isnan")) for word in words if word.isidentifier())


def run_drafted_generator(version: LoadedCode, target_index: int) -> list[Case]:
    """Return a target's cases from the model's `inputs(rng)`, which yields function names with their arguments."""
    name = version.request.targets[target_index].name
    namespace = dict(vars(version.modules[version.request.targets[target_index].path]))
    exec(compile(version.request.generator, "inputs.py", "exec"), namespace)
    given = islice(namespace["inputs"](random.Random(0)), _MAX_DRAFTED * len(version.request.targets))
    calls = ((tuple(arguments), dict[str, Any]()) for target, arguments in given if target == name)
    return _pack_cases(version, target_index, calls, "drafted")


def run_challenge(version: LoadedCode, target_index: int) -> list[Case]:
    """Return the cases from the model's generator that hold no infinity, and only types that the known cases have."""
    signature, types = _signature_of(version, target_index), dict[str, set[tuple[object, ...]]]()
    known = [case for case in version.request.baseline.cases if case.target_index == target_index and not case.raises]
    for template in _take_in_time(_to_templates(signature, sorted(known, key=lambda case: case.origin == "generated"))):
        for name, value in template.items():
            types.setdefault(name, set()).update(list_types(value))

    def fits(name: str, value: Any) -> bool:
        is_finite = not any(type(each) is float and math.isinf(each) for each in walk(value))
        is_default = value is signature.parameters[name].default
        return is_default or (is_finite and list_types(value) <= types.get(name, set()))

    return [
        replace(case, origin="generated")
        for case in run_drafted_generator(version, target_index)
        for template in _to_templates(signature, [case])
        if all(fits(name, value) for name, value in template.items())
    ]


def name_missing_field(version: LoadedCode, job: tuple[Case, set[Any]]) -> str | None:
    """Return a key or attribute that a case lacks and all recorded calls have. `job` holds the case and the names."""
    case, names = job
    signature = _signature_of(version, case.target_index)
    real = [each for each in version.request.baseline.cases if each.origin == "recorded"]
    recorded = list(_to_templates(signature, [each for each in real if each.target_index == case.target_index]))
    found = (
        find_missing_field(value, [each[name] for each in recorded if name in each], names)
        for template in _to_templates(signature, [case])
        for name, value in template.items()
    )
    return next(filter(None, found), None)


def guess_cases(version: LoadedCode, target_index: int) -> list[Case]:
    """Return cases that combine common values for the required parameters, with the likeliest first."""
    needed = [each for each in _signature_of(version, target_index).parameters.values() if _is_required(each)]
    choices = sorted(islice(product(range(len(_GUESSES)), repeat=len(needed)), 20 * _MAX_GUESSES), key=sum)
    calls = ((tuple(_GUESSES[at] for at in choice), dict[str, Any]()) for choice in choices[:_MAX_GUESSES])
    return _pack_cases(version, target_index, calls, "guessed")


def respell_word(arguments: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    """Return the arguments with one word spelled differently, in all or in some of the places where it appears.

    A word that several strings share is the likeliest, such as a name that is both a placeholder and a key.
    """
    counts = Counter[str]()

    def count(text: str) -> str:
        counts.update(set(re.findall(r"\w+", text)))
        return text

    try:
        _map_strings(list(arguments.values()), count)
    except RecursionError:  # A collection holds itself.
        return arguments
    if not counts:
        return arguments
    words = sorted(counts)
    word = rng.choices(words, [counts[each] ** 3 for each in words])[0]
    at, odd = rng.randint(0, len(word)), rng.choice(rng.choice(CHARACTER_FAMILIES))
    new = rng.choice([word[:at] + odd + word[at:]] * 3 + [word.swapcase(), word[:at], word + "2", "x" + word])
    whole = re.compile(rf"\b{word}\b")
    share = rng.choice([1, 0.5])

    def change(text: str) -> str:
        return whole.sub(lambda _: new if rng.random() < share else word, text)

    return {name: _map_strings(each, change) for name, each in arguments.items()}


def _map_strings(value: Any, change: Callable[[str], str]) -> Any:
    """Return a copy of the value with `change` applied to every string inside it."""
    kind = type(value)
    if kind is dict:
        return dict(_map_strings(list(value.items()), change))
    if kind in (list, tuple, set, frozenset):
        return kind([_map_strings(each, change) for each in value])
    if is_textual(value):
        return with_fallback(kind, value)(change(str(value)))
    return change(value) if kind is str else value


def _to_calls(signature: inspect.Signature, made: Sequence[dict[str, Any]]) -> Iterator[Call]:
    for arguments in made:
        bound = inspect.BoundArguments(signature, arguments)
        yield bound.args, bound.kwargs


def _pack_cases(version: LoadedCode, target_index: int, calls: Iterator[Call], origin: Origin) -> list[Case]:
    """Pack the calls as cases, leaving out duplicates and those that cannot be pickled."""
    cases = []
    for call in calls:
        with suppress(Exception):
            cases.append(version.pack_case(target_index, call, origin))
    return list(dict.fromkeys(cases))


def _signature_of(version: LoadedCode, target_index: int) -> inspect.Signature:
    return inspect.signature(version.functions[target_index])


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind not in (
        parameter.VAR_POSITIONAL,
        parameter.VAR_KEYWORD,
    )


def _find_constants(version: LoadedCode, target_index: int) -> frozenset[Any]:
    """Return the target's literals, and the numbers in the module variables that it uses."""
    target = version.request.targets[target_index]
    source, namespace = version.read_source(target.path), vars(version.modules[target.path])
    named = {value for name in version.variables[target_index] if type(value := namespace[name]) in (int, float)}
    return frozenset(
        outline.find_literals(source, outline.lines_of(outline.find_functions(source)[target.name])) | named
    )


def _to_templates(signature: inspect.Signature, cases: Sequence[Case]) -> Iterator[dict[str, Any]]:
    """Yield each case's arguments by parameter name, skipping those that do not fit the signature."""
    for case in cases:
        with suppress(Exception):
            arguments, keywords = unpack_call(case, keep_paths=True)
            yield dict(signature.bind(*arguments, **keywords).arguments)


def _build_strategies(
    version: LoadedCode,
    target_index: int,
    signature: inspect.Signature,
    templates: list[dict[str, Any]],
    builder: "StrategyBuilder",
) -> "dict[str, Strategy] | None":
    """Return a strategy for each parameter, or `None` if nothing is known about a required one."""
    from hypothesis import strategies as st

    hints, strategies, owner = resolve_hints(version.functions[target_index]), {}, version.owner_of(target_index)
    for position, (name, parameter) in enumerate(signature.parameters.items()):
        seen = [template[name] for template in templates if name in template]
        if type(parameter.default) in (bool, int, float, str):
            seen.append(parameter.default)
        if (
            parameter.default is None
            and name not in hints
            and all(each is None for each in seen)
            and _is_a_number(version, target_index, name)
        ):
            seen = [None, 1, 2]
        options = [builder.from_examples(seen)] if seen else []
        is_self = position == 0 and isinstance(owner, type) and name in ("self", "cls")
        if is_self and not seen:
            options = [st.just(owner) if name == "cls" else st.builds(owner)]
        elif (
            name in hints
            and parameter.kind is not parameter.VAR_KEYWORD
            and not any(isinstance(each, StandIn) for each in seen)
        ):
            with suppress(Exception):
                hinted = builder.from_hint(hints[name], fallback=None if seen else int)
                is_many = parameter.kind is parameter.VAR_POSITIONAL
                if _can_draw(hinted):
                    options.append(st.lists(hinted, max_size=4).map(tuple) if is_many else hinted)
        elif seen and (name == "iterable" or _is_streamed(version, target_index, name)):
            options.append(options[0].map(lambda each: iter(each) if type(each) in (list, tuple) else each))
        if options and (not is_self or seen or _can_draw(options[0])):
            strategies[name] = st.one_of(options)
        elif _is_required(parameter):
            return None
    return strategies


def _is_a_number(version: LoadedCode, target_index: int, name: str) -> bool:
    """Return whether the code compares a parameter with `<` or `>`, which suggests that it is an optional limit."""
    orderings = (
        node
        for node in _list_nodes(version, target_index)
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE)
    )
    return any(getattr(operand, "id", None) == name for node in orderings for operand in (node.left, *node.comparators))


def _list_nodes(version: LoadedCode, target_index: int) -> list[ast.AST]:
    target = version.request.targets[target_index]
    return list(ast.walk(outline.find_functions(version.read_source(target.path))[target.name]))


def _is_streamed(version: LoadedCode, target_index: int, name: str) -> bool:
    """Return whether the target is a generator that only loops over the parameter, so an iterator may be passed."""
    nodes = _list_nodes(version, target_index)
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == name]
    is_looped = len(uses) == 1 and any(isinstance(node, ast.For) and node.iter is uses[0] for node in nodes)
    return is_looped and any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes)


def resolve_hints(function: Any) -> dict[str, Any]:
    """Return the function's type hints, leaving out only those that cannot be resolved."""
    function, hints = inspect.unwrap(function), dict[str, Any]()
    for name, written in getattr(function, "__annotations__", {}).items():
        with suppress(Exception):
            holder = type("Holder", (), {"__annotations__": {name: written}})
            hints |= typing.get_type_hints(holder, function.__globals__)
    return hints


def _can_draw(strategy: "Strategy") -> bool:
    return bool(draw_examples(strategy, 2, 0))


def _draw_calls(
    signature: inspect.Signature,
    strategies: "dict[str, Strategy]",
    templates: list[dict[str, Any]],
    spec: GenerationSpec,
) -> list[dict[str, Any]]:
    from hypothesis import strategies as st

    @st.composite
    def calls(draw: st.DrawFn) -> dict[str, Any]:
        """Draw one call. Part of a template is often kept, since wholly new arguments rarely fit each other."""
        keeps: bool = draw(st.booleans())
        arguments = dict(draw(st.sampled_from(templates))) if templates and keeps else {}
        changed = draw(st.sampled_from(list(strategies))) if arguments and strategies else None
        for name, strategy in strategies.items():
            is_needed = name not in arguments and _is_required(signature.parameters[name])
            if is_needed or name == changed or draw(st.integers(0, 2)) == 1:
                arguments[name] = draw(strategy)
        return {name: arguments[name] for name in signature.parameters if name in arguments}

    return draw_examples(calls(), spec.count, spec.seed)


def draw_examples(strategy: "Strategy", count: int, seed: int) -> list[Any]:
    """Draw up to `count` values from a strategy."""
    import hypothesis

    found: list[Any] = []
    settings = hypothesis.settings(
        max_examples=count,
        database=None,
        deadline=None,
        derandomize=False,
        phases=[hypothesis.Phase.generate],
        suppress_health_check=list(hypothesis.HealthCheck),
    )

    def keep(example: Any) -> None:
        found.append(example)
        if time.process_time() > deadline and len(found) >= _MIN_DRAWN:
            raise _OutOfTimeError

    deadline = time.process_time() + _MAKING_SECONDS
    with suppress(
        Exception, _OutOfTimeError
    ):  # A constructor may refuse what it is given. Earlier values are still useful.
        hypothesis.seed(seed)(settings(hypothesis.given(strategy)(keep)))()
    return found
