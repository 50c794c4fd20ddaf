"""Selects the inputs that candidates will face, from the recorded and the generated ones.

That may be variables which a fixture filled, or a way past decorators that supply an argument.
"""

import random
from collections.abc import Iterator, Sequence, Sized
from dataclasses import replace

from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.calls import LoadedCode, files_of, pickled, restore, thaw
from evolve.scorers.function.sandboxed.compare import limit_for
from evolve.scorers.function.sandboxed.inputs.generate import Wish, drafted, generate, guessed, shortened, speaks_of_nan
from evolve.scorers.function.sandboxed.inputs.validate import vetted
from evolve.scorers.function.sandboxed.messages import Baseline, Case, RefusalError, ScoringRequest
from evolve.scorers.function.sandboxed.observe import Observation, described, observe
from evolve.scorers.function.sandboxed.outline import functions
from evolve.scorers.function.sandboxed.processes import Lost, Side
from evolve.scorers.function.sandboxed.tracing import coverage, trace
from evolve.text import counted

_TRIED = 6
_Stage = tuple[Case | None, int]
"""Variables to fill, and how many decorators to go past."""


def staged(order: ScoringRequest, original: Side) -> Baseline:
    """The `original` has none of the dossier's `variables` filled. Of those, only the ones that matter are kept."""
    baseline, variables, bypassed = order.baseline, list[Case](), list[int]()
    for number, subject in enumerate(order.subjects):
        cases = sorted((each for each in baseline.cases if each.subject == number), key=lambda each: len(each.frozen))
        cases = cases[:: len(cases) // _TRIED + 1]
        found = [each for each in baseline.variables if each.subject == number]
        unset = [each for each in original.each(_unset, found, [10] * len(found)) if isinstance(each, Case)]
        decorators = len(functions(order.original(subject.path))[subject.name].decorator_list)
        stages = [(each, depth) for depth in range(decorators + 1) for each in (None, *dict.fromkeys(unset))]
        chosen, depth = _best(original, stages, cases, order.timeout) if cases and stages[1:] else (None, 0)
        variables += [chosen] if chosen else []
        bypassed.append(depth)
    return replace(baseline, variables=tuple(variables), bypassed=tuple(bypassed) if any(bypassed) else ())


def _best(original: Side, stages: Sequence[_Stage], cases: Sequence[Case], limit: float) -> _Stage:
    """A cache changes no result, so it is never filled. A decorator is passed only if no call returns through it."""
    best, merit, plain = stages[0], (0, 0), list[Observation]()
    for stage in stages:
        if stage[1] > best[1] and merit[0]:
            break
        seen = original.one(_replayed, (stage, cases), max(limit, sum(map(limit_for, cases))))
        if not isinstance(seen, Lost):
            plain = seen if stage[0] is None else plain
            changed = sum(bool(new.unlike(old, alone=True)) for new, old in zip(seen, plain, strict=False))
            if (own := (sum(not each.raises for each in seen), changed)) > merit and own[0]:
                best, merit = stage, own
    return best


def _unset(version: LoadedCode, variables: Case) -> Case | None:
    """Those that the import leaves empty. Any other has the value that its users get, which a test may patch."""
    space = vars(version.modules[version.order.subjects[variables.subject].path])
    kept = {name: value for name, value in thaw(variables, to_vary=True)[1].items() if _is_empty(space.get(name))}
    return version.freeze(variables.subject, ((), kept), "recorded") if not all(map(_is_empty, kept.values())) else None


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, Sized) and not len(value))


def _replayed(version: LoadedCode, trial: tuple[_Stage, Sequence[Case]]) -> list[Observation]:
    """Empty if no call gets to the target's body, as where a decorator swallows the error."""
    (variables, depth), cases = trial
    if variables:
        restore(files_of(variables))
        version.fill(variables)
    version.bypass(cases[0].subject, depth)
    seen = [observe(version, case) for case in cases]
    found = trace(version, (cases, 0.02))
    return seen if found.lines[cases[0].subject] & found.hits.keys() else []


_GENERATED, _LEAST_GENERATED = 300, 80
_ONE_GENERATED_SECONDS, _VETTING_SECONDS, _CHECKING_SECONDS = 0.25, 8, 1.5
_MOST_GENERATED_BYTES = 2 << 20
_HELD_ONE_IN = 3
_TIMED_SECONDS, _MOST_TIMED = 0.02, 8
_UNSTEADY_SHARE = 0.05


def gather(order: ScoringRequest, rng: random.Random) -> Baseline:
    original = Side(replace(order, baseline=replace(order.baseline, variables=())), original=True)
    order = replace(order, baseline=(baseline := staged(order, original)))
    if baseline.variables or baseline.bypassed:
        original = Side(order, original=True)
    seen: list[tuple[Case, Observation]] = []
    lack = baseline.lack
    for number in range(len(order.subjects)):
        known = vetted(
            original, (each for each in baseline.cases if each.subject == number), limit=order.timeout, patience=3
        )
        if not any(not case.raises for case, _ in known):
            known, why = _supplied(order, original, number) if order.generator or order.guesses else (known, "")
            lack = why or lack
        made = _generated(order, original, number, known, rng)
        if any(not case.raises for case, _ in (*known, *made)):
            seen += [*known, *made]
        elif known or made:
            case, first = (known or made)[0]
            tried, call = counted(len(known) + len(made), "input"), original.sure(described, case, 30)
            lack = f"On the {tried} that could be tried, the original only raises. {call:.300} {first.ending}."
    if not seen:
        return replace(baseline, cases=(), lack=lack)
    cases, warnings = _steady(original, seen)
    found = original.sure(coverage, cases, 60 + len(cases))
    for kind in sorted({kind for _, each in seen for kind in each.opaque}):
        warnings.append(f"A result holds {kind}, which cannot be compared. Only the tests check what it does.")
    return replace(
        baseline,
        cases=tuple(_dealt(cases, times_generated=not order.workload)),
        unchecked=tuple(
            number
            for number, lines in found.lines.items()
            if not lines & found.hits.keys() and not any(case.subject == number for case in cases)
        ),
        lines=len(found.all_lines),
        missed=tuple(found.missed),
        warnings=(*baseline.warnings, *warnings),
        lack="",
    )


def _supplied(order: ScoringRequest, original: Side, number: int) -> tuple[list[tuple[Case, Observation]], str]:
    """From the model's generator or else from guesses, with what is wrong with them."""
    made = original.one(drafted if order.generator else guessed, number, 20)
    if isinstance(made, Lost):
        return [], f"`inputs(rng)` {made.why}"
    known = vetted(original, made, limit=_ONE_GENERATED_SECONDS, patience=_VETTING_SECONDS)
    working = [pair for pair in known if not pair[0].raises]
    if not order.generator:  # A wrong guess may work too, as text does for a list. The likeliest sets the types.
        return sorted(working, key=lambda pair: [each.frozen for each in made].index(pair[0].frozen))[:1], ""
    if 2 * len(working) > len(known):
        return known, ""
    name = order.subjects[number].name
    return [], f"Of the {len(made)} inputs for {name}, the original returned in time for only {len(working)}."


def _generated(
    order: ScoringRequest, original: Side, number: int, seen: Sequence[tuple[Case, Observation]], rng: random.Random
) -> list[tuple[Case, Observation]]:
    """Where the original just passes NaN on, as a sort does, no two right ways agree, and the input is dropped."""
    share, subject, known = len(order.subjects), order.subjects[number], [case for case, _ in seen]
    source = order.original(subject.path)
    expects_nan = any(each.passes_nan_on for _, each in seen) or speaks_of_nan(
        source, outline.span(outline.functions(source)[subject.name])
    )
    wish = Wish(
        subject=number,
        known=tuple([case for case in known if not case.raises] or known),
        count=max(_LEAST_GENERATED, _GENERATED // share),
        seed=rng.getrandbits(32),
        with_nan=True,
    )
    fresh = _new(original.one(generate, wish, 60), known)
    kept: list[tuple[Case, Observation]] = []

    def offered() -> Iterator[tuple[Case, Observation]]:
        yield from vetted(original, fresh, limit=_ONE_GENERATED_SECONDS, patience=_VETTING_SECONDS / share)
        yield from _peers(original, [case for case, _ in kept])

    seconds, size = _CHECKING_SECONDS / share, _MOST_GENERATED_BYTES / share
    for case, each in offered():
        is_fair = not each.passes_nan_on or expects_nan or b"pandas" in pickled(case)
        if is_fair and case.seconds < seconds / 4 and len(case.frozen) < size / 4:
            seconds, size = seconds - case.seconds, size - len(case.frozen)
            kept.append((case, each))
    return kept


def _peers(original: Side, cases: Sequence[Case]) -> list[tuple[Case, Observation]]:
    """Calls like the heaviest that can be timed, if it stands alone.

    Otherwise either the search or the holdout would time only trivial calls, on which a better algorithm often loses.
    """
    timeable = (case for case in cases if not case.raises and case.seconds < _TIMED_SECONDS / 2)
    heaviest = sorted(timeable, key=lambda case: -case.seconds)[:_HELD_ONE_IN]
    if not heaviest or heaviest[0].seconds < 2 * heaviest[-1].seconds:
        return []
    fresh = _new(original.one(shortened, heaviest[0], 20), cases)
    return vetted(original, fresh, limit=_ONE_GENERATED_SECONDS, patience=1)


def _new(made: list[Case] | Lost, known: Sequence[Case]) -> list[Case]:
    old = {case.frozen for case in known}
    return [] if isinstance(made, Lost) else [case for case in made if case.frozen not in old]


def _steady(original: Side, seen: list[tuple[Case, Observation]]) -> tuple[list[Case], list[str]]:
    """Makes every call twice more, in two processes and in opposite orders."""
    cases = [case for case, _ in seen]
    first, second = _all(original, cases), _all(original, cases[::-1])[::-1]
    unsteady = {
        case: why
        for case, one, other in zip(cases, first, second, strict=True)
        if one and other and (why := one.unlike(other, exactly=True, alone=True))
    }
    usable = [case for case, one, other in zip(cases, first, second, strict=True) if one and other]
    returning = [case for case in usable if not case.raises]
    if len(unsteady) > _UNSTEADY_SHARE * len(returning) or not returning:
        case = min(unsteady, key=lambda each: len(each.frozen), default=cases[0])
        why = unsteady.get(case, "it did not finish again").replace("where the original's is", "and another time")
        raise RefusalError(
            f"The original is not repeatable: {len(unsteady)} of {len(usable)} calls went two ways, "
            f"so no rewrite can be compared with it.\nFor {original.sure(described, case, 30)}: {why}.\n"
            "Pass in the seed, the time or the state that it depends on, or write a scorer: `evolve design` drafts one."
        )
    warnings = [f"{len(unsteady)} inputs were left out, since the original goes two ways on them."] * bool(unsteady)
    return [case for case in usable if case not in unsteady], warnings


def _all(original: Side, cases: Sequence[Case]) -> list[Observation | None]:
    seen: list[Observation | None] = []
    while rest := cases[len(seen) :]:
        done = original.each(observe, rest, [limit_for(case) for case in rest])
        seen += [None if isinstance(each, Lost) else each for each in done]
    return seen


def _dealt(cases: list[Case], *, times_generated: bool) -> list[Case]:
    """Dealt out by cost, so that the search and the holdout each get light and heavy ones."""
    dealt: list[Case] = []
    for is_recorded in (True, False):
        group = [case for case in cases if (case.origin == "recorded") == is_recorded]
        group.sort(key=lambda case: (case.raises, -case.seconds))
        is_timed = is_recorded or times_generated or not dealt
        for held in (False, True):
            hand = [case for at, case in enumerate(group) if (at % _HELD_ONE_IN == 1) == held]
            timed = _timed([case for case in hand if not case.raises], is_recorded) if is_timed else ()
            dealt += [replace(case, held=held, timed=case in timed) for case in hand]
    idle = sorted(
        (case for case in dealt if not (case.timed or case.held or case.raises)), key=lambda case: -case.seconds
    )
    warming = {case.subject: case for case in idle}.values()
    return [replace(case, warms=case in warming) for case in dealt]


def _timed(cases: list[Case], is_recorded: bool) -> set[Case]:
    """The heaviest that fit into a short time. Of real calls, the very heaviest is always among them."""
    chosen, left = set(cases[:1]) if is_recorded else set[Case](), _TIMED_SECONDS
    for case in cases:
        if case.seconds < left / 2 and len(chosen) < _MOST_TIMED:
            chosen.add(case)
            left -= case.seconds
    return chosen or set(cases[-1:])
