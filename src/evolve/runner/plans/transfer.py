"""Passes programs from stage to stage, and into the plan's own run."""

import asyncio
import math
from collections.abc import Callable, Collection, Mapping, Sequence

from evolve.database import ProgramDatabase
from evolve.program import Program
from evolve.proposers import Proposer
from evolve.ranking import Ranking
from evolve.runner.plans.focus import as_proposal, combine_targets
from evolve.runner.plans.runs import PlanRun, StageRun
from evolve.runner.plans.stages import Stage
from evolve.search.pareto import ParetoFront
from evolve.search.run import Run
from evolve.source.fingerprint import fingerprint

MOST_STARTERS = 20
BEST_SUBMITTED = 2
"""How many of a stage's best programs the plan's run scores again."""
_LEADERS = 100


def rank_programs(programs: Sequence[Program], ranking: Ranking) -> list[Program]:
    """Sort programs best first, without duplicates. One that lacks a metric of the ranking is left out."""
    known = (each for each in programs if all(aim.metric in each.metrics for aim in ranking.objectives))
    ordered = sorted(known, key=lambda each: (ranking.key(each.metrics), len(each.code)))
    return _drop_duplicates(ordered)


def _drop_duplicates(programs: Sequence[Program]) -> list[Program]:
    first: dict[str, Program] = {}
    for program in programs:
        first.setdefault(fingerprint(program), program)
    return list(first.values())


def select_best_and_front(programs: Sequence[Program], ranking: Ranking, count: int) -> list[Program]:
    """Return the best `count` programs, and then the rest of the Pareto front."""
    ordered = rank_programs(programs, ranking)
    return _drop_duplicates([*ordered[:count], *ParetoFront(ranking, ordered).programs()])


def select_starters(
    stage: Stage,
    before: Sequence[Sequence[Program]],
    ranking: Ranking,
    populations: Callable[[str], Sequence[Program]],
) -> list[Program]:
    """Return the programs that a stage starts from.

    `before` holds the best programs of each run that it follows, and `populations` gives those of a named stage.
    """
    if stage.partners:
        return _combine_with_partners(stage, {target: populations(name) for target, name in stage.partners.items()})
    programs = rank_programs([program for each in before for program in each], ranking)
    count = min(MOST_STARTERS, math.ceil(stage.keep * len(programs) if stage.keep < 1 else stage.keep))
    if stage.line is not None and programs:
        return [programs[stage.line % min(count, len(programs))]]
    return select_best_and_front(programs, ranking, count)


def select_line(place: int, lines: Mapping[str, Sequence[Program]], ranking: Ranking) -> str:
    """Return the run whose best program has this place among the runs' best, or "" if none has a program."""
    keys = {id: ranking.key(best.metrics) for id, each in lines.items() for best in rank_programs(each, ranking)[:1]}
    return sorted(keys, key=keys.__getitem__)[place % len(keys)] if keys else ""


def _combine_with_partners(stage: Stage, populations: Mapping[str, Sequence[Program]]) -> list[Program]:
    """Return the best versions of the stage's target, each combined with the best of the other targets.

    Each target's best program is also included unchanged, in case the combinations do not work.
    """
    others = {target: programs[0] for target, programs in populations.items() if programs and target != stage.focus}
    own = populations[stage.focus][: int(stage.keep)]
    return [*(combine_targets(program, others) for program in own), *others.values(), *own[:1]]


class ProposerMemory:
    """Passes the built-in proposer from a stage to one that follows it.

    The proposer needs dozens of trials before it can aim, which a short stage would otherwise spend again. Only one
    stage gets each proposer, so that the order in which branches run does not change what they find.
    """

    def __init__(self) -> None:
        self._left: dict[str, tuple[str, Ranking, Proposer]] = {}

    def add(self, stage: Stage, run: StageRun) -> None:
        """Keep the proposer of a stage's run that has ended."""
        if run.builtin_proposer and run.budget.taken:
            self._left[run.database.run] = stage.name, run.started.ranking, run.builtin_proposer

    def take(self, runs: Sequence[str], ranking: Ranking) -> Proposer | None:
        """Remove and return the proposer of the first of the runs that had this ranking."""
        id = next((id for id in runs if id in self._left and self._left[id][1] == ranking), None)
        return self._left.pop(id)[2] if id else None

    def retain(self, stages: Collection[str]) -> None:
        """Free the proposers of all other stages."""
        self._left = {id: each for id, each in self._left.items() if each[0] in stages}


class StageLeaders:
    """Keeps the best programs of each stage's run, and has the plan's run score them again."""

    def __init__(self, run: PlanRun) -> None:
        self._run = run
        self._leaders: dict[str, list[Program]] = {}
        self._pending: dict[str, Stage] = {}
        """The runs whose best programs the plan's run has not scored yet, each with its stage."""
        self.components: dict[str, str] = {}
        """For each target that is evolved apart, its latest run."""
        self._known = {fingerprint(program) for program in run.database if program.targets}
        self._work: asyncio.Task[None] | None = None

    def add(self, id: str, stage: Stage, run: Run | None = None) -> None:
        """Register a stage's run that has ended. Without `run`, its programs are read from its log when needed."""
        self._pending[id] = stage
        if stage.focus:
            self.components[stage.focus] = id
        if run:
            self._leaders[id] = select_best_and_front(run.leaders(), run.database.ranking, _LEADERS)

    def leaders(self, id: str) -> list[Program]:
        """Return the best programs of a stage's run, best first."""
        if id not in self._leaders:
            database = ProgramDatabase(self._run.database.storage, id)
            scored = [program for program in database if program.status == "ok"]
            self._leaders[id] = select_best_and_front(scored, database.ranking, _LEADERS)
        return self._leaders[id]

    def combine_components(self) -> list[Program]:
        """Return one program with the best version of each co-evolved target, or none unless several have changed."""
        bests = {target: best for target, id in self.components.items() for best in self.leaders(id)[:1]}
        changed = [program for program in bests.values() if program.parents]
        return [combine_targets(changed[0], bests)] if len(changed) > 1 else []

    async def submit_best(self) -> None:
        """Have the plan's run score the best programs that it has not seen yet.

        They become its finalists, and what a reviewer chooses from. If the caller is cancelled, the scoring goes on and
        the next call waits for it.
        """
        if self._work is None or self._work.done():
            self._work = asyncio.create_task(self._submit_all())
        await asyncio.shield(self._work)

    async def _submit_all(self) -> None:
        """Submit the best programs of each pending run, until none is pending."""
        sources = self._run.executor.project.sources
        while self._pending:
            stage = self._pending.pop(id := next(iter(self._pending)))
            best = select_best_and_front(self.leaders(id), self._run.database.ranking, BEST_SUBMITTED)
            found = {fingerprint(each): each for each in (*best, *(self.combine_components() if stage.focus else ()))}
            new = [each for mark, each in found.items() if each.parents and mark not in self._known]
            self._known |= found.keys()
            ideas = (f"From {stage.name} ({each.id}). {each.idea}".strip() for each in new)
            await self._run.score_from_stage(
                [as_proposal(each, sources, idea) for each, idea in zip(new, ideas, strict=True)]
            )
