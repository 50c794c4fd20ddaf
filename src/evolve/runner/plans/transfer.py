"""Passes programs from stage to stage, and into the plan's own run."""

import asyncio
import math
from collections.abc import Callable, Mapping, Sequence

from evolve.database import ProgramDatabase
from evolve.program import Program
from evolve.ranking import Ranking
from evolve.runner.plans.focus import as_proposal, combined
from evolve.runner.plans.runs import PlanRun
from evolve.runner.plans.stages import Stage
from evolve.search.pareto import ParetoFront
from evolve.search.run import Run
from evolve.source.fingerprint import fingerprint

MOST_STARTERS = 20


def ranked(programs: Sequence[Program], ranking: Ranking) -> list[Program]:
    """Each once, best first. One that a stage ranked by other metrics may lack these."""
    known = (each for each in programs if all(aim.metric in each.metrics for aim in ranking.objectives))
    ordered = sorted(known, key=lambda each: (ranking.key(each.metrics), len(each.code)))
    return _first_of_each(ordered)


def _first_of_each(programs: Sequence[Program]) -> list[Program]:
    first: dict[str, Program] = {}
    for program in programs:
        first.setdefault(fingerprint(program), program)
    return list(first.values())


def best_and_front(programs: Sequence[Program], ranking: Ranking, count: int) -> list[Program]:
    ordered = ranked(programs, ranking)
    return _first_of_each([*ordered[:count], *ParetoFront(ranking, ordered).programs()])


def starts_of(
    stage: Stage,
    before: Sequence[Sequence[Program]],
    ranking: Ranking,
    populations: Callable[[str], Sequence[Program]],
) -> list[Program]:
    """`before` holds the best programs of each run that it follows, and `populations` gives those of a stage."""
    if stage.partners:
        return _with_partners(stage, {target: populations(name) for target, name in stage.partners.items()})
    lines = sorted(
        filter(None, (ranked(each, ranking) for each in before)), key=lambda each: ranking.key(each[0].metrics)
    )
    if stage.place is not None and lines:
        lines = [lines[stage.place % len(lines)]]
    programs = ranked([program for line in lines for program in line], ranking)
    count = min(MOST_STARTERS, math.ceil(stage.keep * len(programs) if stage.keep < 1 else stage.keep))
    if stage.line is not None and programs:
        return [programs[stage.line % min(count, len(programs))]]
    return best_and_front(programs, ranking, count)


def _with_partners(stage: Stage, populations: Mapping[str, Sequence[Program]]) -> list[Program]:
    """Its own best, each beside the others' best. Each best also comes as it was, in case they do not fit together."""
    others = {target: programs[0] for target, programs in populations.items() if programs and target != stage.focus}
    own = populations[stage.focus][: int(stage.keep)]
    return [*(combined(program, others) for program in own), *others.values(), *own[:1]]


_LEADERS, HANDED_IN = 100, 2


class Harvest:
    def __init__(self, run: PlanRun) -> None:
        self._run = run
        self._leaders: dict[str, list[Program]] = {}
        self._ripe: dict[str, Stage] = {}
        """The runs whose best have yet to be handed in, each with its stage."""
        self.components: dict[str, str] = {}
        """For each target that is evolved apart, its latest run."""
        self._known = {fingerprint(program) for program in run.database if program.targets}
        self._work: asyncio.Task[None] | None = None

    def add(self, id: str, stage: Stage, run: Run | None = None) -> None:
        """Without the `run` at hand, its log is read."""
        self._ripe[id] = stage
        self.components |= {stage.focus: id} if stage.focus else {}
        if run:
            self._leaders[id] = run.leaders()[:_LEADERS]

    def leaders(self, id: str) -> list[Program]:
        if id not in self._leaders:
            database = ProgramDatabase(self._run.database.storage, id)
            scored = [program for program in database if program.status == "ok"]
            self._leaders[id] = best_and_front(scored, database.ranking, _LEADERS)
        return self._leaders[id]

    def together(self) -> list[Program]:
        """The one program that has the best of each target that is evolved apart, if there are several."""
        bests = {target: best for target, id in self.components.items() for best in self.leaders(id)[:1]}
        changed = [program for program in bests.values() if program.parents]
        return [combined(changed[0], bests)] if len(changed) > 1 else []

    async def hand_in(self) -> None:
        """The plan's run scores them afresh. They are its finalists, and what a reviewer chooses from.

        If the caller is cancelled the scoring goes on, and the next call waits for it.
        """
        if self._work is None or self._work.done():
            self._work = asyncio.create_task(self._hand_in_all())
        await asyncio.shield(self._work)

    async def _hand_in_all(self) -> None:
        sources = self._run.executor.project.sources
        while self._ripe:
            stage = self._ripe.pop(id := next(iter(self._ripe)))
            best = best_and_front(self.leaders(id), self._run.database.ranking, HANDED_IN)
            found = {fingerprint(each): each for each in (*best, *(self.together() if stage.focus else ()))}
            new = [each for mark, each in found.items() if each.parents and mark not in self._known]
            self._known |= found.keys()
            ideas = (f"From {stage.name} ({each.id}). {each.idea}".strip() for each in new)
            await self._run.take_in([as_proposal(each, sources, idea) for each, idea in zip(new, ideas, strict=True)])
