"""Tells the user what was checked, and what was not."""

import statistics
from collections import Counter
from collections.abc import Iterator, Sequence

from evolve.program import Evaluation
from evolve.scorers.function.sandboxed.messages import TOLERANCE, Baseline, ScoringRequest, cause_in
from evolve.text import counted

_SLOWER = 0.9


def inputs_of(baseline: Baseline) -> str:
    origins = Counter(case.origin for case in baseline.cases)
    parts = ", ".join(f"{count:,} {origin}" for origin, count in sorted(origins.items(), reverse=True))
    held = sum(case.held for case in baseline.cases)
    return f"{counted(len(baseline.cases), 'input')} ({parts}; {held:,} held out)"


def account(order: ScoringRequest, final: Evaluation | None) -> list[str]:
    """`final` is the winner's last check, if there is a winner."""
    baseline, suite, said = order.baseline, order.baseline.suite, list[str]()
    if baseline.cases and final:
        said.append(
            f"The winner matches the original on {inputs_of(baseline)}: in results, exceptions, printed output and "
            f"changes to arguments, with floats within a relative {TOLERANCE:.0e}.".replace("e-0", "e-")
        )
    if baseline.lines:
        covered = f"The inputs covered {_share(baseline.lines, len(baseline.missed))} of the original"
        winners = final and f", and {_share(int(final.metrics['lines']), int(final.metrics['missed']))} of the winner"
        said.append(f"{covered}{winners or ''}.")
    if final and not order.keeps_behaviour:
        mended = len(suite.mendable) - int(final.metrics["failing_tests"])
        said.append(f"The winner passes {mended} of the {counted(len(suite.mendable), 'test')} that failed.")
    if final and suite.passing:
        idle = "" if suite.reaching or suite.mendable else ", but no test calls a target"
        said.append(f"It passes the {counted(len(suite.passing), 'test')} that the original passes{idle}.")
    elif final and order.keeps_behaviour:
        said.append("No test was run, since none was found that passes.")
    return said


def doubts(order: ScoringRequest, final: Evaluation | None, timings: Sequence[Evaluation]) -> Iterator[str]:
    baseline = order.baseline
    yield from baseline.warnings
    suite = baseline.suite
    if files := list(suite.unimportable):
        yield f"The tests in {_some(files)} cannot be imported, and did not count. {suite.unimportable[files[0]]}"
    if others := [
        id for id in suite.failing if id not in files and (id not in suite.mendable or order.keeps_behaviour)
    ]:
        why = "" if files else cause_in(suite.first_failure)
        tests = counted(len(others), "test")
        yield f"The original fails {tests} here, which did not count: {_some(others)}. {why}".strip()
    if (
        final
        and {"speed", "memory"} & set(order.evaluators)
        and not any(each.held and each.timed for each in baseline.cases)
    ):
        yield "There were too few calls to hold one out of the timing, so the holdout measured the search's own."
    if baseline.cases and not any(each.origin == "generated" for each in baseline.cases):
        yield "No further input could be generated, so the check is weak. Annotations or more tests would widen it."
    if baseline.unchecked:
        names = _some([order.subjects[number].name for number in baseline.unchecked])
        yield f"No input reaches {names}, so no change there is accepted."
    if baseline.missed:
        yield f"No input ran these lines of the original: {_some(baseline.missed)}."
    if final and final.notes.get("missed lines"):
        yield f"No input ran these lines of the winner, so read them with care: {final.notes['missed lines']}."
    if baseline.bypassed:
        yield "The inputs go past a target's decorators, which supply an argument. Only the tests go through them."
    if any(case.origin == "guessed" for case in baseline.cases):
        yield "The types of the inputs were guessed. Annotate the parameters if the code takes others."
    on_recorded = [each.metrics["speedup_on_recorded"] for each in timings if "speedup_on_recorded" in each.metrics]
    if on_recorded and (speedup := statistics.median(on_recorded)) < _SLOWER:
        yield (
            f"The gain is on larger, generated inputs. On those of the tests the winner takes {1 / speedup:.2g} times "
            "as long. To time the calls that matter to you, give a --workload."
        )


def _share(lines: int, missed: int) -> str:
    return f"{100 * (lines - missed) // max(1, lines)}% ({lines - missed} of {counted(lines, 'line')})"


def _some(names: Sequence[str]) -> str:
    return ", ".join(names[:3]) + f" and {len(names) - 3:,} more" * (len(names) > 3)
