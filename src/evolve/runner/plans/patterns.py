"""Unrolls each pattern into plain stages.

What a pattern decides while the plan runs, it decides through its stages' conditions and weights.
"""

import math
import re
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from itertools import combinations, pairwise
from statistics import fmean

from evolve.errors import InvalidConfigError
from evolve.program import Program
from evolve.ranking import Ranking
from evolve.runner.plans.budget import Amounts
from evolve.runner.plans.stages import PlanContext, PlanProgress, Stage, ends_of, require_stage_limit

_ROUNDS, _ROUNDS_UNTIL_SPENT = 3, 100
_WEIGHT_OF_A_STALLED_OBJECTIVE = 0.2
_COMPARED = 8


def unroll_halving(stage: Stage) -> list[Stage]:
    """Return one bracket of successive halving within the stage's budget.

    Each of the best programs starts a line of descent, and the best third of the lines go on to the next rung.
    """
    generations = stage.budget.get("iterations", 6)
    if generations >= 27:
        widths = [9, 3, 1]
    elif generations >= 6:
        widths = [3, 1]
    else:
        widths = [1]
    stages, after = list[Stage](), stage.after
    for rung, width in enumerate(widths):
        part = replace(stage, after=after, share=stage.share / len(widths) / width)
        rung_stages = [
            replace(
                part, name=f"{stage.name} {rung + 1}.{at + 1}", place=at if rung else None, line=None if rung else at
            )
            for at in range(width)
        ]
        stages, after = stages + rung_stages, tuple(each.name for each in rung_stages)
    return stages


def unroll_hyperband(base: Stage, least: Amounts, most: Amounts, eta: float, phases: Sequence[str]) -> list[Stage]:
    """Return the stages of Hyperband, which is Algorithm 1 of Li et al. (2018).

    A line that goes on gets only the difference between its rung's budget and that of the rung before.

    The paper draws new configurations for each bracket. New lines would lose all that the earlier brackets gained, so
    here each later bracket takes up the best lines so far, including those that an earlier bracket dropped.
    """
    keys = [key for key in most if key in least]
    if not keys or any(not 0 < least[key] <= most[key] for key in keys):
        raise InvalidConfigError("`initial_budget` and `max_budget` must be of one kind, above 0, and in that order.")
    deepest = min(int(math.log(most[key] / least[key], eta) + 1e-9) for key in keys)
    require_stage_limit(deepest * deepest / 2, "`hyperband_search`")
    stages = list[Stage]()
    for depth in range(deepest, -1, -1):
        lines = math.ceil((deepest + 1) / (depth + 1) * eta**depth)
        after = tuple(stage.name for stage in stages) or base.after
        had = dict.fromkeys(keys, 0.0)
        require_stage_limit(len(stages) + lines, "`hyperband_search`")
        for rung in range(depth + 1):
            has = {key: most[key] * eta ** (rung - depth) for key in keys}
            has |= {key: round(has[key]) for key in keys if isinstance(most[key], int)}
            level = deepest - depth + rung
            label = f", {phases[min(level, len(phases) - 1)]}" if phases else ""
            names = [
                f"{base.name} {deepest - depth + 1}.{rung + 1}.{at + 1}{label}"
                for at in range(max(1, int(lines / eta**rung)))
            ]
            budget = {key: has[key] - had[key] for key in keys}
            part = replace(base, after=after, budget=budget, share=budget[keys[0]])
            if stages:
                stages += [replace(part, name=name, pool=name, place=at) for at, name in enumerate(names)]
            else:
                stages += [replace(part, name=name, pool=name, line=at, keep=lines) for at, name in enumerate(names)]
            after, had = tuple(names), has
    return stages


def unroll_objectives(base: Stage, objectives: Mapping[str, str], weights: Mapping[str, float] | None) -> list[Stage]:
    """Return rounds with one stage for each objective, which ranks by that objective first.

    Without `weights`, an objective that has stopped improving gets less of the budget.
    """
    stages, after = list[Stage](), base.after
    for number in range(1, _ROUNDS + 1):
        for metric, direction in objectives.items():
            rounds = [f"{base.name} {each}, {metric}" for each in range(1, _ROUNDS + 1)]
            aim = Ranking(metric=metric, direction=direction)  # type: ignore[arg-type]
            stages.append(
                replace(
                    base,
                    name=rounds[number - 1],
                    after=after,
                    settings={**base.settings, "objectives": {metric: direction, **objectives}},
                    share=(weights[metric] / sum(weights.values()) if weights else 1 / len(objectives)) / _ROUNDS,
                    reweigh=None if weights else partial(_weigh_objective, aim, base.after, rounds),
                )
            )
        after = tuple(stage.name for stage in stages[-len(objectives) :])
    return stages


def _weigh_objective(aim: Ranking, start: Sequence[str], rounds: Sequence[str], progress: PlanProgress) -> float:
    """Return an objective's weight, which is low if its latest round did not improve it."""
    ended = [name for name in rounds if progress.has_ended(name)]
    if not ended:
        return 1
    before = [progress.so_far().baseline.metrics, *(each.metrics for each in progress.leaders([*start, *ended[:-1]]))]
    moved = any(all(aim.beats(each.metrics, old) for old in before) for each in progress.leaders(ended[-1:]))
    return 1 if moved else _WEIGHT_OF_A_STALLED_OBJECTIVE


def unroll_coevolution(base: Stage, context: PlanContext, components: Sequence[str], frequency: int) -> list[Stage]:
    """Return rounds with one stage for each target.

    In each, the other targets stay at their best of the round before.
    """
    targets = list(dict.fromkeys(map(context.target, components))) or [target.id for target in context.targets]
    budget = base.budget or context.budget
    generations = budget.get("iterations")
    rounds = _ROUNDS_UNTIL_SPENT if budget else _ROUNDS
    rounds = rounds if generations is None else max(1, math.ceil(generations / frequency / len(targets)))
    require_stage_limit(rounds * len(targets), "`co_evolve`")
    stages, partners = list[Stage](), dict[str, str]()
    for number in range(1, rounds + 1):
        names = {target: f"{base.name} {number}, {_shorten_name(target, targets)}" for target in targets}
        part = replace(base, after=tuple(partners.values()) or base.after, partners=partners)
        for target, name in names.items():
            stage = replace(part, name=name, focus=target, share=1 / rounds / len(targets))
            if not budget:
                stage = replace(stage, pool=name, budget={"iterations": frequency})
            stages.append(replace(stage, most={"iterations": frequency}) if budget and generations is None else stage)
        partners = names
    return stages


def unroll_cycles(
    body: Sequence[Stage],
    context: PlanContext,
    components: Sequence[str],
    count: int,
    criteria: Mapping[str, float | None],
) -> list[Stage]:
    """Repeat the stages in `body`, for each component in turn.

    A cycle runs only if the one before has not converged.
    """
    targets = list(map(context.target, components)) or [""]
    require_stage_limit(count * len(targets) * len(body), "`iterate_cycle`")
    stages, ends = list[Stage](), list[tuple[str, ...]]()
    for number in range(1, count + 1):
        should_repeat = partial(_has_not_converged, tuple(ends), criteria) if ends and criteria else None
        for target in targets:
            suffix = f", cycle {number}"
            if target:
                suffix += f", {_shorten_name(target, targets)}"
            entry = ends_of(stages)
            stages += [
                replace(
                    stage,
                    name=stage.name + suffix,
                    after=tuple(name + suffix for name in stage.after) or entry,
                    pool=stage.pool and stage.pool + suffix,
                    focus=stage.focus or target,
                    partners={key: name + suffix for key, name in stage.partners.items()},
                    condition=partial(_both_hold, should_repeat, stage.condition) if should_repeat else stage.condition,
                )
                for stage in body
            ]
        ends.append(ends_of(stages))
    return stages


def _both_hold(first: partial[bool], second: object, progress: PlanProgress) -> bool:
    return first(progress) and (not callable(second) or bool(second(progress)))


def _has_not_converged(
    ends: Sequence[Sequence[str]], criteria: Mapping[str, float | None], progress: PlanProgress
) -> bool:
    """Return whether another cycle should run. `ends` holds the last stages of each earlier cycle."""
    original, latest = progress.so_far().baseline.metrics, progress.leaders(ends[-1])
    if "performance_plateau" in criteria:
        patience = int(criteria["performance_plateau"] or 1)
        bests = [original, *(next((each.metrics for each in progress.leaders(end)), original) for end in ends)]
        if len(bests) > patience and not progress.ranking.beats(bests[-1], bests[-1 - patience]):
            return False
    if "diversity_threshold" in criteria:
        return _measure_diversity(latest[:_COMPARED]) >= (criteria["diversity_threshold"] or 0.1)
    return True


def _measure_diversity(programs: Sequence[Program]) -> float:
    """Return the mean Jaccard distance between the programs' sets of neighbouring tokens, from 0 to 1."""
    words = [re.findall(r"\w+|\S", program.code) for program in programs]
    sets = [set(pairwise(each)) for each in words]
    distances = [1 - len(one & other) / (len(one | other) or 1) for one, other in combinations(sets, 2)]
    return fmean(distances) if distances else 0


def _shorten_name(target: str, among: Sequence[str]) -> str:
    """Return a target's name without its path, unless another target has the same name."""
    name = target.rpartition("::")[2]
    return name if sum(each.rpartition("::")[2] == name for each in among) == 1 else target
