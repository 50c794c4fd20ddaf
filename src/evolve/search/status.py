"""What a run stores of itself for other processes: its result so far, and its overview."""

from collections.abc import Mapping
from dataclasses import dataclass, replace

from evolve.database import ProgramDatabase
from evolve.database.charges import Charge
from evolve.database.overview import OVERVIEW, OverviewBuilder
from evolve.database.summary import Ending, PendingReply, Summary, store_summary
from evolve.database.timing import suggest_speedup
from evolve.events import RunStarted
from evolve.executor import Executor
from evolve.program import Program, ReplyProgress, number_of
from evolve.result import Result, Version
from evolve.search.budget import Budget
from evolve.search.population import Population
from evolve.text import CHARACTERS_IN_A_TOKEN


@dataclass
class StatusWriter:
    """Stores a run's summary and overview, which other processes read to show it."""

    started: RunStarted
    database: ProgramDatabase
    overview_builder: OverviewBuilder
    population: Population
    budget: Budget
    executor: Executor
    owner: str
    """The holder of the run's lease."""
    ending: Ending | None = None
    latest: Summary | None = None
    """The summary that was last stored, or that would have been if the database had taken it."""
    _original: Version | None = None
    _published: int = -1
    """The log's length when the overview was last stored."""

    def publish(self, result: Result, progress: float, spent: Mapping[str, tuple[float, float]]) -> None:
        """Store the summary, and also the overview if the log has grown. `spent` is as in `Tally.spent`."""
        database, tally, cap = self.database, self.database.tally, self.budget.cap
        leader = next((Version(id=each.id, metrics=each.metrics) for each in self.population.standings), None)
        is_plan_stage = self.started.part_of and not self.started.optimize_request
        best = leader if leader and is_plan_stage else result.best
        if database.length != self._published or result.status != "running":
            self._published = database.length
            overview = self.overview_builder.overview(number_of(best.id), self.population.niches())
            database.store(database.log.put, OVERVIEW, overview)
        self.latest = summary = Summary(
            started=replace(self.started, limits=replace(self.started.limits, cost=cap.cost, tokens=cap.tokens)),
            result=result,
            reserved=cap.in_flight() + cap.reserved(self.budget.steps) if result.status == "running" else Charge(),
            questions=tally.charges.questions,
            progress=progress,
            verdict=database.verdict_progress if result.status == "running" else None,
            replies=[_describe_reply(reply) for reply in database.streaming],
            paused=tally.is_paused,
            ending=self.ending or ("stopping" if self.budget.steering.stops else None),
            owner=self.owner,
            leader=leader,
            original=self._original,
            began=tally.first_start,
            caps={name: limit for name, (_, limit) in spent.items()} if self.started.plan else {},
            used={name: used for name, (used, _) in spent.items()},
            steered=self.budget.steering.latest,
        )
        database.so_far = result, summary.progress
        database.store(store_summary, database.log, summary)

    def so_far(self, original: Program) -> Result:
        """Build the result of the run as it stands."""
        leader, tally = (self.population.standings or [original])[0], self.database.tally
        has_script = not (self.started.command or self.started.task_folder or self.started.optimize_request)
        advice = suggest_speedup(tally.time_spent, is_held_back=self.budget.holds_back, has_script=has_script)
        self._original = Version(id=original.id, metrics=original.metrics)
        return Result(
            run=self.database.run,
            status="running",
            proposer=self.started.proposer,
            executor=self.started.executor,
            seed=self.started.seed,
            seconds=round(tally.seconds(), 3),
            primary_metric=self.started.ranking.metric,
            direction=self.started.ranking.direction,
            objectives={each.metric: each.direction for each in self.started.ranking.objectives},
            baseline=self._original,
            best=Version(id=leader.id, metrics=leader.metrics),
            front=[Version(id=each.id, metrics=each.metrics) for each in self.population.front.programs()],
            lessons=list(self.database.learned.lessons),
            counts=tally.own_counts,
            usage=tally.usage,
            sandbox_seconds=getattr(self.executor, "sandbox_seconds", None),
            time_spent=tally.time_spent,
            advice=advice if tally.finished else "",
            warnings=list(self.database.warnings),
        )


def _describe_reply(reply: ReplyProgress) -> PendingReply:
    tokens = reply.characters // CHARACTERS_IN_A_TOKEN
    return PendingReply(model=reply.model, is_writing=reply.is_writing, seconds=round(reply.seconds, 1), tokens=tokens)
