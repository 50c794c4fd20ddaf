"""Generates new calls to a target, from its annotations and from known calls."""

import ast
import inspect
import os
import random
import re
import tempfile
import typing
import warnings
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import cycle, islice, product, repeat, zip_longest
from typing import TYPE_CHECKING, Any

from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.calls import Call, LoadedCode, files_of, thaw, with_files
from evolve.scorers.function.sandboxed.inputs.strategies import FAMILIES, attempt, is_textual
from evolve.scorers.function.sandboxed.messages import Case, Origin

if TYPE_CHECKING:
    from evolve.scorers.function.sandboxed.inputs.strategies import Likeness, Strategy


def respelt(arguments: dict[str, Any], rng: random.Random) -> dict[str, Any]:
    """A word that several of its texts share is likeliest, as a field's name is in a template and among the keys."""
    counts = Counter[str]()

    def count(text: str) -> str:
        counts.update(set(re.findall(r"\w+", text)))
        return text

    try:
        _with_texts(list(arguments.values()), count)
    except RecursionError:  # A collection holds itself.
        return arguments
    if not counts:
        return arguments
    words = sorted(counts)
    word = rng.choices(words, [counts[each] ** 3 for each in words])[0]
    at, odd = rng.randint(0, len(word)), rng.choice(rng.choice(FAMILIES))
    new = rng.choice([word[:at] + odd + word[at:]] * 3 + [word.swapcase(), word[:at], word + "2", "x" + word])
    whole = re.compile(rf"\b{word}\b")
    share = rng.choice([1, 0.5])

    def change(text: str) -> str:
        return whole.sub(lambda _: new if rng.random() < share else word, text)

    return {name: _with_texts(each, change) for name, each in arguments.items()}


def _with_texts(value: Any, change: Callable[[str], str]) -> Any:
    kind = type(value)
    if kind is dict:
        return dict(_with_texts(list(value.items()), change))
    if kind in (list, tuple, set, frozenset):
        return kind([_with_texts(each, change) for each in value])
    if is_textual(value):
        return attempt(kind, value)(change(str(value)))
    return change(value) if kind is str else value


SIZES = (2, 3, 3, 4, 4, 5, 5, 6, 7, 8, 9, 12) * 3 + (1, 17, 20, 25, 33, 70, 130, 130, 300, 300, 300, 1100, 1100, 3000)
_CHAINS = (5, 60, 300, 1100, 1100, 1100)
LARGEST_SIZE = 200_000
_MOST_MODELS, _MOST_DRAFTED, _LARGEST_MODEL = 80, 120, 20_000
_GUESSES: tuple[Any, ...] = (
    *([3, 1, 4, 1, 5, 9, 2, 6], 7, "to be or not to be", ["pear", "fig", "fig", "apple"], [[1, 2], [3, 4]], 2.5),
    *({0: [1, 2], 1: [2], 2: [0]}, {"a": 2, "b": 1}, [(1, 4), (2, 3), (6, 8)]),
)
_MOST_GUESSES, _VARIED_VARIABLES = 800, 60


@dataclass(frozen=True, kw_only=True)
class Wish:
    subject: int
    known: tuple[Case, ...]
    count: int
    """Of small calls. As many again are resized."""
    seed: int
    literals: frozenset[Any] = frozenset()
    """Constants to aim at, besides the original's."""
    with_nan: bool = False


def generate(version: LoadedCode, wish: Wish) -> list[Case]:
    os.environ["HYPOTHESIS_STORAGE_DIRECTORY"] = tempfile.mkdtemp()
    warnings.simplefilter("ignore")
    from evolve.scorers.function.sandboxed.inputs.resize import Growth, Web
    from evolve.scorers.function.sandboxed.inputs.strategies import Likeness

    rng = random.Random(wish.seed)
    signature, literals = _signature(version, wish.subject), wish.literals or _literals(version, wish.subject)
    small = [case for case in wish.known if len(case.frozen) < _LARGEST_MODEL] or wish.known[:2]
    models = _varied(list(_bound(signature, rng.sample(small, min(len(small), 4 * _MOST_MODELS)))))
    likeness = Likeness(literals, with_nan=wish.with_nan)
    strategies = _strategies(version, wish.subject, signature, models, likeness)
    drawn = _drawn(signature, strategies, models, wish) if strategies is not None else []
    limits = sorted(each for each in literals if type(each) is int and 8 < each < LARGEST_SIZE)
    thresholds = [size for each in rng.sample(limits, min(len(limits), 3)) for size in (each, each + 1, 2 * each)]
    sizes = [*thresholds * 3, *SIZES * 9][: wish.count]
    grown = []
    for size, is_chain in [*zip(sizes, repeat(False)), *zip(_CHAINS, repeat(True))] if drawn else ():
        model = rng.choice(models if models and rng.random() < 0.6 else drawn)
        grown.append(Growth(size, rng, is_chain=is_chain).call(model))
    for model in rng.choices(models or drawn, k=len(drawn) // 8) if drawn else ():
        grown += [Web(rng.randint(3, 8), rng).call(model), respelt(model, rng)]
    calls = _calls(signature, [*_at_edges([*models, *drawn]), *drawn, *grown])
    return [*_frozen(version, wish.subject, calls, "generated"), *_with_other_files(small, sizes[::2], rng)]


def _with_other_files(known: Sequence[Case], sizes: Iterable[int], rng: random.Random) -> list[Case]:
    from evolve.scorers.function.sandboxed.inputs.resize import Growth

    cases = [
        Case(subject=each.subject, frozen=each.frozen, origin="generated")
        for each in known
        if any(files_of(each).values())
    ]
    pairs = ((size, rng.choice(cases)) for size in (sizes if cases else ()))
    return list(dict.fromkeys(with_files(case, Growth(size, rng).files(files_of(case))) for size, case in pairs))


def _varied(models: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A sample in which every way of calling is present, however rare an optional argument is."""
    ways: dict[object, list[dict[str, Any]]] = {}
    for model in models:
        ways.setdefault(tuple((name, type(each)) for name, each in model.items()), []).append(model)
    return [model for turn in zip_longest(*ways.values()) for model in turn if model is not None][:_MOST_MODELS]


def _at_edges(models: list[dict[str, Any]]) -> Iterator[dict[str, Any]]:
    """Known calls with one number just above, at or below zero. Chance alone may never try that."""
    for name in dict.fromkeys(name for model in models for name in model):
        for model in [model for model in models if type(model.get(name)) in (int, float)][:4]:
            yield from (model | {name: type(model[name])(edge)} for edge in (-2, -1, 0, 1))


def swarm(version: LoadedCode, wish: Wish) -> list[Case]:
    """Very many small calls, for the fault that only one input in a thousand shows. Hypothesis is too slow for it."""
    from evolve.scorers.function.sandboxed.inputs.resize import Growth, Web

    rng, signature = random.Random(wish.seed), _signature(version, wish.subject)
    small = sorted(wish.known, key=lambda case: len(case.frozen))[: len(wish.known) * 3 // 4 + 1]
    models, made = list(_bound(signature, rng.sample(small, min(len(small), _MOST_MODELS)))), []
    real = list(_bound(signature, [case for case in small if case.origin != "generated"][:_MOST_MODELS]))
    for number in range(wish.count if models else 0):
        model = rng.choice(real if real and rng.random() < 0.3 else models)  # Only those surely make sense.
        if model and all(type(each) is int for each in model.values()):  # Counting up misses no small number.
            made.append({name: rng.randrange(40) for name in model} | {rng.choice(list(model)): number})
        elif rng.random() < 0.2 and (other := respelt(model, rng)) is not model:
            made.append(other)
        else:
            made.append(rng.choice([Growth, Growth, Web])(rng.randint(2, 10), rng).call(model))
    cases = _frozen(version, wish.subject, _calls(signature, made), "generated")
    cases += _with_other_files(small[:_MOST_MODELS], (rng.randint(1, 10) for _ in range(wish.count // 4)), rng)
    for usual in (each for each in version.order.baseline.variables if each.subject == wish.subject):
        grown = (
            ((), Growth(rng.randint(2, 10), rng).call(thaw(usual, to_vary=True)[1])) for _ in range(_VARIED_VARIABLES)
        )
        others = _frozen(version, wish.subject, grown, "generated")
        cases[::3] = [replace(case, variables=other) for case, other in zip(cases[::3], cycle(others or [usual]))]
    return cases


def shortened(version: LoadedCode, case: Case) -> list[Case]:
    """Calls with nearly as much work. Every long argument loses the same end, so they still fit each other."""
    from evolve.scorers.function.sandboxed.inputs.resize import stretch_of

    calls = []
    for span in ((0, 0.95), (0, 0.9), (0.05, 1), (0.1, 1)):
        arguments, keywords = thaw(case, to_vary=True)
        named = {name: stretch_of(each, *span) for name, each in keywords.items()}
        calls.append((tuple(stretch_of(each, *span) for each in arguments), named))
    return _frozen(version, case.subject, iter(calls), "generated")


def speaks_of_nan(source: bytes, lines: range | None = None) -> bool:
    found = (code for code in outline.codes(source) if not lines or code.co_firstlineno in lines)
    words = {str(word).lower() for code in found for word in (*code.co_names, *code.co_consts)}
    return any(word.startswith(("nan", "isnan")) for word in words if word.isidentifier())


def drafted(version: LoadedCode, subject: int) -> list[Case]:
    """From the model's `inputs(rng)`, which yields a function's name and a tuple of its arguments."""
    name = version.order.subjects[subject].name
    space = dict(vars(version.modules[version.order.subjects[subject].path]))
    exec(compile(version.order.generator, "inputs.py", "exec"), space)
    given = islice(space["inputs"](random.Random(0)), _MOST_DRAFTED * len(version.order.subjects))
    calls = ((tuple(arguments), dict[str, Any]()) for target, arguments in given if target == name)
    return _frozen(version, subject, calls, "drafted")


def guessed(version: LoadedCode, subject: int) -> list[Case]:
    """Everyday values in every combination, likeliest first."""
    needed = [each for each in _signature(version, subject).parameters.values() if _is_required(each)]
    choices = sorted(islice(product(range(len(_GUESSES)), repeat=len(needed)), 20 * _MOST_GUESSES), key=sum)
    calls = ((tuple(_GUESSES[at] for at in choice), dict[str, Any]()) for choice in choices[:_MOST_GUESSES])
    return _frozen(version, subject, calls, "guessed")


def _calls(signature: inspect.Signature, made: Sequence[dict[str, Any]]) -> Iterator[Call]:
    for arguments in made:
        bound = inspect.BoundArguments(signature, arguments)
        yield bound.args, bound.kwargs


def _frozen(version: LoadedCode, subject: int, calls: Iterator[Call], origin: Origin) -> list[Case]:
    cases = []
    for call in calls:
        with suppress(Exception):
            cases.append(version.freeze(subject, call, origin))
    return list(dict.fromkeys(cases))


def _signature(version: LoadedCode, subject: int) -> inspect.Signature:
    return inspect.signature(version.functions[subject])


def _is_required(parameter: inspect.Parameter) -> bool:
    return parameter.default is parameter.empty and parameter.kind not in (
        parameter.VAR_POSITIONAL,
        parameter.VAR_KEYWORD,
    )


def _literals(version: LoadedCode, subject: int) -> frozenset[Any]:
    where = version.order.subjects[subject]
    source, space = version.source(where.path), vars(version.modules[where.path])
    named = {value for name in version.variables[subject] if type(value := space[name]) in (int, float)}
    return frozenset(outline.literals(source, outline.span(outline.functions(source)[where.name])) | named)


def _bound(signature: inspect.Signature, cases: Sequence[Case]) -> Iterator[dict[str, Any]]:
    for case in cases:
        with suppress(Exception):
            arguments, keywords = thaw(case, to_vary=True)
            yield dict(signature.bind(*arguments, **keywords).arguments)


def _strategies(
    version: LoadedCode, subject: int, signature: inspect.Signature, models: list[dict[str, Any]], likeness: "Likeness"
) -> "dict[str, Strategy] | None":
    """By parameter. `None` if nothing is known of one that is required."""
    from hypothesis import strategies as st

    hints, strategies, owner = _hints(version.functions[subject]), {}, version.owner(subject)
    for position, (name, parameter) in enumerate(signature.parameters.items()):
        seen = [model[name] for model in models if name in model]
        seen += [parameter.default] * (type(parameter.default) in (bool, int, float, str))
        if (
            parameter.default is None
            and name not in hints
            and all(each is None for each in seen)
            and _is_a_number(version, subject, name)
        ):
            seen = [None, 1, 2]
        ways = [likeness.like(seen)] if seen else []
        is_self = position == 0 and isinstance(owner, type) and name in ("self", "cls")
        if is_self and not seen:
            ways = [st.just(owner) if name == "cls" else st.builds(owner)]
        elif name in hints and parameter.kind is not parameter.VAR_KEYWORD:
            with suppress(Exception):
                hinted = likeness.of_hint(hints[name], vague=None if seen else int)
                is_many = parameter.kind is parameter.VAR_POSITIONAL
                ways += [st.lists(hinted, max_size=4).map(tuple) if is_many else hinted] * _is_makeable(hinted)
        elif seen and (name == "iterable" or _is_streamed(version, subject, name)):
            ways.append(ways[0].map(lambda each: iter(each) if type(each) in (list, tuple) else each))
        if ways and (not is_self or seen or _is_makeable(ways[0])):
            strategies[name] = st.one_of(ways)
        elif _is_required(parameter):
            return None
    return strategies


def _is_a_number(version: LoadedCode, subject: int, name: str) -> bool:
    """Whether the code orders a parameter against something, which is all that may be known of an optional limit."""
    orderings = (
        node
        for node in _nodes(version, subject)
        if isinstance(node, ast.Compare) and isinstance(node.ops[0], ast.Lt | ast.LtE | ast.Gt | ast.GtE)
    )
    return any(getattr(side, "id", None) == name for node in orderings for side in (node.left, *node.comparators))


def _nodes(version: LoadedCode, subject: int) -> list[ast.AST]:
    where = version.order.subjects[subject]
    return list(ast.walk(outline.functions(version.source(where.path))[where.name]))


def _is_streamed(version: LoadedCode, subject: int, name: str) -> bool:
    """Whether a generator's one use of a parameter is to loop over it, so that a caller may pass a stream."""
    nodes = _nodes(version, subject)
    uses = [node for node in nodes if isinstance(node, ast.Name) and node.id == name]
    is_looped = len(uses) == 1 and any(isinstance(node, ast.For) and node.iter is uses[0] for node in nodes)
    return is_looped and any(isinstance(node, ast.Yield | ast.YieldFrom) for node in nodes)


def _hints(function: Any) -> dict[str, Any]:
    """One annotation that cannot be resolved does not hide the others."""
    function, hints = inspect.unwrap(function), dict[str, Any]()
    for name, written in getattr(function, "__annotations__", {}).items():
        with suppress(Exception):
            holder = type("Holder", (), {"__annotations__": {name: written}})
            hints |= typing.get_type_hints(holder, function.__globals__)
    return hints


def _is_makeable(strategy: "Strategy") -> bool:
    return bool(_examples(strategy, 2, 0))


def _drawn(
    signature: inspect.Signature, strategies: "dict[str, Strategy]", models: list[dict[str, Any]], wish: Wish
) -> list[dict[str, Any]]:
    from hypothesis import strategies as st

    @st.composite
    def calls(draw: st.DrawFn) -> dict[str, Any]:
        """Part of a known call is often kept, since arguments that are all new rarely fit each other."""
        keeps: bool = draw(st.booleans())
        arguments = dict(draw(st.sampled_from(models))) if models and keeps else {}
        changed = draw(st.sampled_from(list(strategies))) if arguments and strategies else None
        for name, strategy in strategies.items():
            is_needed = name not in arguments and _is_required(signature.parameters[name])
            if is_needed or name == changed or draw(st.integers(0, 2)) == 1:
                arguments[name] = draw(strategy)
        return {name: arguments[name] for name in signature.parameters if name in arguments}

    return _examples(calls(), wish.count, wish.seed)


def _examples(strategy: "Strategy", count: int, seed: int) -> list[Any]:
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

    with suppress(Exception):  # A constructor may refuse what it is given. What came before that is still of use.
        hypothesis.seed(seed)(settings(hypothesis.given(strategy)(keep)))()
    return found
