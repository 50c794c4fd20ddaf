"""The overview of a plan or a whole-program run, as the sum of the overviews of its stages."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from evolve.database.failures import OTHER_CAUSES, merge_causes, strip_details
from evolve.database.summary import Summary
from evolve.program import STARTER, number_of

_MOST_POINTS, _MOST_CAUSES, _EXAMPLES = 300, 40, 5
_Plain = dict[str, Any]


@dataclass(frozen=True)
class RunOverview:
    """A run's summary, with its own overview as plain data."""

    summary: Summary
    overview: _Plain


def sum_overviews(plan: RunOverview, stages: Sequence[RunOverview]) -> _Plain:
    """Return the plan's overview with the curve, the failures and the contributions of all its stages.

    A point of the curve has a `run` if its program is a stage's. A group of failures has `examples` in place of
    `programs`, each with its `run` and its `program`. The family tree stays that of the plan's own programs.
    """
    is_whole_program = plan.summary.started.optimize_request is not None
    curve = list(_follow_gains(plan, stages) if is_whole_program else _follow_stages(plan, stages))
    everyone = [each.overview for each in (plan, *stages)]
    kinds = _sum_contributions(overview["kinds"] for overview in everyone)
    kinds.pop(STARTER, None)  # Those are other stages' candidates.
    return {
        **plan.overview,
        "curve": [*curve[: -1 : len(curve) // _MOST_POINTS + 1], *curve[-1:]],
        "failures": _merge_failures(stages),
        "models": _sum_contributions(overview["models"] for overview in everyone),
        "kinds": kinds,
    }


def _follow_stages(plan: RunOverview, stages: Sequence[RunOverview]) -> Iterator[_Plain]:
    """Yield each change of the best score, with the stages laid end to end in the order in which they began."""
    if not plan.overview["curve"]:
        return
    ranking = plan.summary.started.ranking
    yield (best := plan.overview["curve"][0])
    seconds = sum(stage.summary.result.seconds for stage in stages)
    squeeze = min(1, plan.summary.result.seconds / seconds) if seconds else 1  # Stages may have run side by side.
    spent = dict.fromkeys(_totals_of(plan.summary), 0.0)
    for stage in stages:
        earlier = best
        for point in _list_points(stage, ranking.metric):
            leads = ranking.loss(point["score"]) < ranking.loss(earlier["score"])
            leader = {**point, "run": stage.summary.result.run} if leads else earlier
            if leader["score"] != best["score"]:
                at = {axis: before + point[axis] for axis, before in spent.items()}
                yield (best := {**leader, **_round_axes(at | {"seconds": at["seconds"] * squeeze})})
        spent = {axis: spent[axis] + amount for axis, amount in _totals_of(stage.summary).items()}


def _list_points(stage: RunOverview, metric: str) -> list[_Plain]:
    """Return a stage's curve without the original. Of a stage that ranks by another metric, only the end is known."""
    summary, leader = stage.summary, stage.summary.leader
    if summary.started.ranking.metric == metric:
        return [point for point in stage.overview["curve"] if point["program"]]
    if leader is None or metric not in leader.metrics:
        return []
    return [{"program": number_of(leader.id), "score": leader.metrics[metric], **_totals_of(summary)}]


def _follow_gains(plan: RunOverview, stages: Sequence[RunOverview]) -> Iterator[_Plain]:
    """Yield a whole program's own points, each with what had been spent by the end of the stage that found its gain.

    A stage's scores are those of one function, so they are no part of this curve.
    """
    spent = {"candidates": 0.0, "cost_usd": 0.0, "tokens": 0.0}
    at_gain = [spent]
    for stage in stages:
        spent = {axis: before + _totals_of(stage.summary)[axis] for axis, before in spent.items()}
        if stage.summary.result.improved:
            at_gain.append(spent)
    reached = 0
    for point in plan.overview["curve"]:
        reached = min(max(reached, point["program"]), len(at_gain) - 1)
        yield {**point, **_round_axes(at_gain[reached])}


def _totals_of(summary: Summary) -> dict[str, float]:
    """Return where a run ends on each axis of the curve."""
    result, usage = summary.result, summary.result.usage
    return {
        "candidates": result.counts.proposed,
        "seconds": result.seconds,
        "cost_usd": usage.cost_usd or 0,
        "tokens": usage.input_tokens + usage.output_tokens,
    }


def _round_axes(at: Mapping[str, float]) -> dict[str, float]:
    return {axis: round(amount) if axis in ("candidates", "tokens") else amount for axis, amount in at.items()}


def _merge_failures(stages: Sequence[RunOverview]) -> list[_Plain]:
    """Return the stages' groups of failures, the largest first, with those of the same cause made one."""
    merged: dict[tuple[str, str], _Plain] = {}
    for stage in stages:
        for group in stage.overview["failures"]:
            cause = group["cause"]
            key = group["status"], strip_details(cause)
            if key not in merged and len(merged) >= _MOST_CAUSES:
                key, cause = (group["status"], OTHER_CAUSES), OTHER_CAUSES
            total = merged.setdefault(key, {**group, "cause": cause, "count": 0, "programs": [], "examples": []})
            examples = [{"run": stage.summary.result.run, "program": number} for number in group["programs"]]
            total["cause"] = merge_causes(total["cause"], cause)
            total["count"] += group["count"]
            total["examples"] = [*total["examples"], *examples][-_EXAMPLES:]
    return sorted(merged.values(), key=lambda group: -group["count"])


def _sum_contributions(tables: Iterable[Mapping[str, _Plain]]) -> dict[str, _Plain]:
    """Add up what each model, or each kind of step, did in several runs. A cost that is unknown in one stays so."""
    summed: dict[str, _Plain] = {}
    for table in tables:
        for name, contribution in table.items():
            total = summed.setdefault(name, {})
            for key, amount in contribution.items():
                before = total.get(key, 0)
                total[key] = None if before is None or amount is None else before + amount
    return summed
