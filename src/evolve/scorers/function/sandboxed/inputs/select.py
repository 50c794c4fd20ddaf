"""Selects the inputs on which candidates are checked, from the recorded and the generated ones.

It also finds the setup that recorded calls need: module variables that a fixture had set, or skipping decorators that
supply an argument.
"""

import random
import sys
import time
from collections.abc import Iterator, Sequence, Sized
from contextlib import suppress
from dataclasses import replace
from enum import Enum

from evolve.scorers.function.sandboxed import outline
from evolve.scorers.function.sandboxed.calls import (
    LoadedCode,
    decompress_case,
    files_of,
    has_mocks,
    restore_recorded_files,
    unpack_call,
)
from evolve.scorers.function.sandboxed.compare import time_limit_for
from evolve.scorers.function.sandboxed.describe import describe_arguments, find_callees
from evolve.scorers.function.sandboxed.in_place import pack_live_call
from evolve.scorers.function.sandboxed.inputs.generate import (
    GenerationSpec,
    generate_cases,
    guess_cases,
    mentions_nan,
    mutate_cases,
    run_drafted_generator,
    shorten_case,
)
from evolve.scorers.function.sandboxed.inputs.roles import (
    HELD_ONE_IN,
    LONGEST_SET_UP,
    TIMED_SECONDS,
    assign_roles,
    enlarge_cases,
)
from evolve.scorers.function.sandboxed.inputs.validate import validate_cases
from evolve.scorers.function.sandboxed.measure import split_for_profile
from evolve.scorers.function.sandboxed.messages import (
    MIN_CASES,
    TOO_FEW,
    Baseline,
    Case,
    RefusalError,
    ScoringRequest,
    Secrets,
)
from evolve.scorers.function.sandboxed.metrics import find_traits
from evolve.scorers.function.sandboxed.observe import Observation, format_call, observe
from evolve.scorers.function.sandboxed.processes import MAY_FORK, CodeProcess, WorkFailure
from evolve.scorers.function.sandboxed.stand_ins import MockStandIn
from evolve.scorers.function.sandboxed.tracing import measure_coverage, trace_cases
from evolve.text import format_count

_SETUP_CASES = 6
_SHOWN_OF_SAMPLE = 3
_RECORDED_IN_PLACE = 40
_ENOUGH_CASES = 60
_GENERATED = 300
_MIN_GENERATED = 80
_ONE_GENERATED_SECONDS = 0.25
_VALIDATION_SECONDS = 3
_CHECKING_SECONDS = 1.5
_MAX_GENERATED_BYTES = 2 << 20
_ENLARGING_SECONDS = 15
_MAX_UNREPEATABLE_SHARE = 0.05

_Setup = tuple[Case | None, int]
"""The module variables to set, and how many decorators to skip."""


def select_cases(request: ScoringRequest, rng: random.Random) -> Baseline:
    """Return the baseline with the cases that candidates are checked on, and with their coverage.

    Calls that cannot be replayed alone are made inside a test. If there are still no cases, `why_no_cases` gives the
    reason. Raises `RefusalError` if the original is not repeatable.
    """
    try:
        baseline = _select(request, rng)
    except RefusalError:
        if in_place := _select_in_place(request, rng):
            return in_place
        raise
    return baseline if baseline.cases else (_select_in_place(request, rng) or baseline)


def _select_in_place(request: ScoringRequest, rng: random.Random) -> Baseline | None:
    """Return a baseline whose calls are made inside a test, trying the slowest and the quickest that call a target."""
    tests = request.baseline.suite.reaching if MAY_FORK else ()
    for test in dict.fromkeys([*tests[-1:], *tests[:1]]):
        hosted = replace(request, baseline=replace(request.baseline, host_test=test, variables=()))
        with suppress(RefusalError):
            case = CodeProcess(hosted, original=True).run_or_raise(pack_live_call, None, request.timeout)
            if Secrets(request.secrets).appear_in(decompress_case(case)):
                continue
            cases = (case, *request.baseline.cases[:_RECORDED_IN_PLACE])
            if (found := _select(replace(hosted, baseline=replace(hosted.baseline, cases=cases)), rng)).cases:
                return found
    return None


def _select(request: ScoringRequest, rng: random.Random) -> Baseline:
    if not request.baseline.cases:
        now = replace(request.baseline, time=time.time(), monotonic_time=time.monotonic())
        request = replace(request, baseline=now)
    original = CodeProcess(replace(request, baseline=replace(request.baseline, variables=())), original=True)
    baseline = _choose_setups(request, original)
    if MAY_FORK and baseline.cases and not baseline.host_test:
        libraries = original.run_one(_list_libraries, baseline.cases, 10)
        baseline = replace(baseline, libraries=() if isinstance(libraries, WorkFailure) else libraries)
    request = replace(request, baseline=baseline)
    if baseline.variables or baseline.bypassed or baseline.libraries:
        original = CodeProcess(request, original=True)
    seen: list[tuple[Case, Observation]] = []
    why_no_cases = baseline.why_no_cases
    for number in range(len(request.targets)):
        recorded = [each for each in baseline.cases if each.target_index == number]
        known = validate_cases(original, recorded, limit=request.timeout, total_seconds=3)
        if recorded and not known and isinstance(failure := original.run_one(observe, recorded[0], 3), WorkFailure):
            why_no_cases = f"When a recorded call is replayed, it {failure.why}."
        if all(case.raises for case, _ in known) and (request.generator or request.guesses):
            known, why = _draft_or_guess(request, original, number)
            why_no_cases = why or why_no_cases
        made = _generate_valid_cases(request, original, number, known, rng)
        if request.is_measured and not request.workload:
            literals = outline.find_literals(request.original_source(request.targets[number].path))
            words, seconds = [each for each in literals if type(each) is str], _ENLARGING_SECONDS / len(request.targets)
            made += enlarge_cases(original, [case for case, _ in known], words, seconds)
        if any(not case.raises for case, _ in (*known, *made)):
            if _are_too_few(original, [case for case, _ in (*known, *made) if case.origin != "enlarged"]):
                why_no_cases = f"{TOO_FEW} could be recorded or made from the recorded ones."
            else:
                seen += [*known, *made]
        elif known or made:
            case, first = (known or made)[0]
            tried, call = format_count(len(known) + len(made), "input"), original.run_or_raise(format_call, case, 30)
            why_no_cases = f"On the {tried} that could be tried, the original only raises. {call:.300} {first.ending}."
    if not seen:
        return replace(baseline, cases=(), why_no_cases=why_no_cases)
    cases, warnings = _keep_repeatable(CodeProcess(request, original=True) if baseline.host_test else original, seen)
    found = original.run_or_raise(measure_coverage, cases, 60 + len(cases))
    for kind in sorted({kind for _, each in seen for kind in each.opaque}):
        warnings.append(f"A result holds {kind}, which cannot be compared. Only the tests check what it does.")
    baseline = replace(
        baseline,
        cases=tuple(assign_roles(cases)),
        unchecked=tuple(
            number
            for number, lines in found.lines.items()
            if not lines & found.hits.keys() and not any(case.target_index == number for case in cases)
        ),
        lines=len(found.all_lines),
        missed=found.missed,
        warnings=(*baseline.warnings, *warnings),
        why_no_cases="",
    )
    return _examine_timed_calls(replace(request, baseline=baseline), original) if request.is_measured else baseline


def _list_libraries(version: LoadedCode, cases: Sequence[Case]) -> tuple[str, ...]:
    """List the modules from outside the project that unpacking the cases imports, as for a class of a test's."""
    before = set(sys.modules)
    for case in cases:
        with suppress(Exception):
            unpack_call(case, restore_files=False)
    files = {name: getattr(each, "__file__", None) for name, each in sys.modules.copy().items() if name not in before}
    return tuple(name for name, file in files.items() if file and not version.is_project_file(file))


def _are_too_few(original: CodeProcess, cases: Sequence[Case]) -> bool:
    """Return whether there are too few inputs to trust a match, unless the arguments can take only a few values."""
    return len(cases) < MIN_CASES and not all(
        each is True for each in original.run_each(_has_only_flags, cases, [10] * len(cases))
    )


def _has_only_flags(version: LoadedCode, case: Case) -> bool:
    arguments, keywords = unpack_call(case)
    values = (*arguments, *keywords.values())
    return all(each is None or isinstance(each, bool | Enum | type | MockStandIn) for each in values)


def _examine_timed_calls(request: ScoringRequest, original: CodeProcess) -> Baseline:
    """Return the baseline with how the original must be timed, and with what the model is told about its calls."""
    baseline = request.baseline
    measured = [case for case in baseline.cases if case.timed or case.is_warmup]
    heaviest, others = split_for_profile(measured)
    timed = reversed([*enumerate(case for case in (*heaviest, *others) if case.timed)])
    shown = {(case.target_index, case.origin, at % _SHOWN_OF_SAMPLE if case.weight else 0): case for at, case in timed}
    texts = original.run_each(describe_arguments, [*shown.values()], [10] * len(shown))
    callees = original.run_one(find_callees, (heaviest, others), 10 + sum(map(time_limit_for, heaviest)))
    traits, secrets = find_traits(original, measured), Secrets(request.secrets)
    return replace(
        baseline,
        traits=replace(traits, keeps_state=True) if baseline.host_test else traits,
        callees=() if isinstance(callees, WorkFailure) else tuple(callees),
        arguments=tuple(
            f"One of the {case.origin} calls to `{request.targets[case.target_index].name}` gets:\n"
            + secrets.redact(text)
            for case, text in zip(shown.values(), texts, strict=False)
            if isinstance(text, str) and text
        ),
    )


def _choose_setups(request: ScoringRequest, original: CodeProcess) -> Baseline:
    """Return the baseline with the module variables and the skipped decorators that each target's calls need.

    `original` must have been started with none of the baseline's variables set.
    """
    baseline, variables, bypassed = request.baseline, list[Case](), list[int]()
    for number, target in enumerate(request.targets):
        cases = sorted(
            (each for each in baseline.cases if each.target_index == number), key=lambda each: len(each.packed)
        )
        cases = cases[:: len(cases) // _SETUP_CASES + 1]
        found = [each for each in baseline.variables if each.target_index == number]
        unset = [
            each
            for each in original.run_each(_keep_unset_variables, found, [10] * len(found))
            if isinstance(each, Case)
        ]
        decorators = len(outline.find_functions(request.original_source(target.path))[target.name].decorator_list)
        setups = [(each, depth) for depth in range(decorators + 1) for each in (None, *dict.fromkeys(unset))]
        chosen, depth = (
            _find_best_setup(original, setups, cases, request.timeout) if cases and setups[1:] else (None, 0)
        )
        if chosen:
            variables.append(chosen)
        bypassed.append(depth)
    return replace(baseline, variables=tuple(variables), bypassed=tuple(bypassed) if any(bypassed) else ())


def _find_best_setup(original: CodeProcess, setups: Sequence[_Setup], cases: Sequence[Case], limit: float) -> _Setup:
    """Return the setup in which the most cases return, and then the one that changes the most results.

    A cache changes no result, so it is never set. A mock is set only if more cases return with it, and a decorator
    is skipped only if no call returns through it.
    """
    best, best_score, plain = setups[0], (0, 0), list[Observation]()
    for setup in setups:
        if setup[1] > best[1] and best_score[0]:
            break
        seen = original.run_one(_replay_with_setup, (setup, cases), max(limit, sum(map(time_limit_for, cases))))
        if not isinstance(seen, WorkFailure):
            plain = seen if setup[0] is None else plain
            changed = sum(
                bool(new.find_difference(old, ignore_history=True)) for new, old in zip(seen, plain, strict=False)
            )
            changed = 0 if setup[0] and has_mocks(setup[0]) else changed
            if (score := (sum(not each.raises for each in seen), changed)) > best_score and score[0]:
                best, best_score = setup, score
    return best


def _keep_unset_variables(version: LoadedCode, variables: Case) -> Case | None:
    """Return only the recorded variables that are mocks or are empty after the import, or `None` if there are none.

    Any other variable already has the value that real callers get, and a test may have patched it.
    """
    kept = {
        name: value
        for name, value in unpack_call(variables, keep_paths=True)[1].items()
        if isinstance(value, MockStandIn) or _is_empty(dict.get(*version.locate_variable(variables.target_index, name)))
    }
    return (
        version.pack_case(variables.target_index, ((), kept), "recorded")
        if not all(map(_is_empty, kept.values()))
        else None
    )


def _is_empty(value: object) -> bool:
    return value is None or (isinstance(value, Sized) and not len(value))


def _replay_with_setup(version: LoadedCode, trial: tuple[_Setup, Sequence[Case]]) -> list[Observation]:
    """Observe the cases under a setup.

    The list is empty if no call reaches the target's body, as when a decorator swallows the error.
    """
    (variables, depth), cases = trial
    if variables:
        restore_recorded_files(files_of(variables))
        version.set_variables(variables)
    version.bypass_decorators(cases[0].target_index, depth)
    seen = [observe(version, case) for case in cases]
    found = trace_cases(version, (cases, 0.02))
    return seen if found.lines[cases[0].target_index] & found.hits.keys() else []


def _draft_or_guess(
    request: ScoringRequest, original: CodeProcess, number: int
) -> tuple[list[tuple[Case, Observation]], str]:
    """Return valid cases from the model's generator, or else from guesses, and the reason if they are unusable."""
    made = original.run_one(run_drafted_generator if request.generator else guess_cases, number, 20)
    if isinstance(made, WorkFailure):
        return [], f"`inputs(rng)` {made.why}"
    known = validate_cases(original, made, limit=_ONE_GENERATED_SECONDS, total_seconds=_VALIDATION_SECONDS)
    working = [pair for pair in known if not pair[0].raises]
    if not request.generator:  # A wrong guess may work too, as text does for a list. The likeliest sets the types.
        return sorted(working, key=lambda pair: [each.packed for each in made].index(pair[0].packed))[:1], ""
    if 2 * len(working) > len(known):
        return known, ""
    name = request.targets[number].name
    return [], f"Of the {len(made)} inputs for {name}, the original returned in time for only {len(working)}."


def _generate_valid_cases(
    request: ScoringRequest,
    original: CodeProcess,
    number: int,
    seen: Sequence[tuple[Case, Observation]],
    rng: random.Random,
) -> list[tuple[Case, Observation]]:
    """Generate cases for one target, and keep those that fit the limits of time and size.

    An input whose NaN the original only passes on is dropped, since correct versions of a sort, say, disagree on it.
    """
    target_count, target, known = len(request.targets), request.targets[number], [case for case, _ in seen]
    source = request.original_source(target.path)
    expects_nan = any(each.passes_nan_on for _, each in seen) or mentions_nan(
        source, outline.lines_of(outline.find_functions(source)[target.name])
    )
    spec = GenerationSpec(
        target_index=number,
        known=tuple([case for case in known if not case.raises] or known),
        count=request.limit_inputs(max(_MIN_GENERATED, _GENERATED // target_count)),
        seed=rng.getrandbits(32),
        with_nan=True,
    )
    fresh = _exclude_known(original.run_one(generate_cases, spec, 60), known)
    kept: list[tuple[Case, Observation]] = []

    def generate_and_validate() -> Iterator[tuple[Case, Observation]]:
        yield from validate_cases(
            original,
            fresh,
            limit=_ONE_GENERATED_SECONDS,
            total_seconds=_VALIDATION_SECONDS / target_count,
            at_least=_ENOUGH_CASES - len(known),
        )
        yield from generate_heavy_cases(original, [case for case, _ in kept])
        if known and len(known) + len(kept) < _ENOUGH_CASES:
            changed = _exclude_known(original.run_one(mutate_cases, spec, 20), known)
            yield from validate_cases(original, changed, limit=_ONE_GENERATED_SECONDS, total_seconds=2)

    seconds, size = _CHECKING_SECONDS / target_count, _MAX_GENERATED_BYTES / target_count
    for case, each in generate_and_validate():
        is_fair = not each.passes_nan_on or expects_nan or b"pandas" in decompress_case(case)
        is_needed = (
            len(known) + len(kept) < _ENOUGH_CASES and seconds > -_CHECKING_SECONDS and size > -_MAX_GENERATED_BYTES
        )
        if is_fair and (is_needed or (case.seconds < seconds / 4 and len(case.packed) < size / 4)):
            seconds, size = seconds - case.seconds, size - len(case.packed)
            kept.append((case, each))
    return kept


def generate_heavy_cases(original: CodeProcess, cases: Sequence[Case]) -> list[tuple[Case, Observation]]:
    """Return more cases like the slowest one that can be timed, if it is much slower than the rest.

    Otherwise either the search or the holdout would time only trivial calls, on which a better algorithm often loses.
    """
    timeable = (case for case in cases if not case.raises and case.seconds < TIMED_SECONDS / 2)
    heaviest = sorted(timeable, key=lambda case: -case.seconds)[:HELD_ONE_IN]
    if not heaviest or heaviest[0].seconds < 2 * heaviest[-1].seconds:
        return []
    fresh = _exclude_known(original.run_one(shorten_case, heaviest[0], 20), cases)
    return validate_cases(original, fresh, limit=_ONE_GENERATED_SECONDS, total_seconds=1)


def _exclude_known(made: list[Case] | WorkFailure, known: Sequence[Case]) -> list[Case]:
    old = {case.packed for case in known}
    return [] if isinstance(made, WorkFailure) else [case for case in made if case.packed not in old]


def _keep_repeatable(original: CodeProcess, seen: list[tuple[Case, Observation]]) -> tuple[list[Case], list[str]]:
    """Return the cases on which the original is repeatable, and a warning if any were dropped.

    Every call is made once more, all in one process and in the opposite order.
    """
    cases = [case for case, _ in seen]
    again = _observe_all(original, cases[::-1])[::-1]
    finished = [(case, one, other) for (case, one), other in zip(seen, again, strict=True) if other]
    unrepeatable = {
        case: why
        for case, one, other in finished
        if (why := one.find_difference(other, exactly=True, ignore_history=True))
    }
    usable = [case for case, _, _ in finished]
    returning = [case for case in usable if not case.raises]
    if len(unrepeatable) > _MAX_UNREPEATABLE_SHARE * len(returning) or not returning:
        case = min(unrepeatable, key=lambda each: len(each.packed), default=cases[0])
        why = unrepeatable.get(case, "it did not finish again").replace("where the original's is", "and another time")
        raise RefusalError(
            f"The original is not repeatable: {len(unrepeatable)} of {len(usable)} calls gave different results "
            "when repeated, so no rewrite can be compared with it.\n"
            f"For {original.run_or_raise(format_call, case, 30)}: {why}.\n"
            "Pass in the seed, the time or the state that it depends on, or write a scorer: `evolve design` drafts one."
        )
    warnings = []
    if unrepeatable:
        warnings.append(f"{len(unrepeatable)} inputs were left out, since the original's results on them vary.")
    warm = {  # The lesser of the two times leaves out one-time set-up.
        case: replace(case, seconds=min(case.seconds, other.seconds))
        for case, _, other in finished
        if case.seconds < LONGEST_SET_UP
    }
    return [warm.get(case, case) for case in usable if case not in unrepeatable], warnings


def _observe_all(original: CodeProcess, cases: Sequence[Case]) -> list[Observation | None]:
    """Observe every case, with `None` for each that did not finish."""
    seen: list[Observation | None] = []
    while rest := cases[len(seen) :]:
        done = original.run_each(observe, rest, [time_limit_for(case) for case in rest])
        seen += [None if isinstance(each, WorkFailure) else each for each in done]
    return seen
