"""What a plan's stages have done and spent. It is stored with the plan's run.

It is stored with the plan's run.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Literal

from evolve.database import ProgramDatabase, Storage
from evolve.database.charges import Charge
from evolve.database.summary import stored_summary
from evolve.database.tally import Tally
from evolve.program import STARTER, Usage
from evolve.result import Counts, Result, StageResult, StopReason
from evolve.runner.plans.budget import left_of, total
from evolve.runner.plans.stages import Stage
from evolve.search.run import Run


@dataclass(kw_only=True)
class StageAttempt:
    """One run of a stage. A stage has several only where reviews divide it."""

    run: str
    budget: dict[str, float]
    used: dict[str, float] = field(default_factory=dict)
    counts: Counts = field(default_factory=Counts)
    usage: Usage = field(default_factory=Usage)
    largest_request: Charge = field(default_factory=Charge)
    largest_scoring_request: Charge = field(default_factory=Charge)
    """A resumed plan expects requests as large as these."""
    metrics: dict[str, float] = field(default_factory=dict)
    """Of its best program."""
    stop_reason: StopReason | None = None
    """`None` until it has ended for good."""


@dataclass(kw_only=True)
class StageState:
    status: Literal["running", "completed", "skipped"] = "running"
    budget: dict[str, float] = field(default_factory=dict)
    legs: list[StageAttempt] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    """The runs that hold its best programs. A stage that was skipped passes on those before it."""

    @property
    def left(self) -> dict[str, float]:
        return left_of(self.budget, total(leg.used for leg in self.legs))


@dataclass(kw_only=True)
class PlanState:
    stages: dict[str, StageState] = field(default_factory=dict)
    reviewed: int = 0
    """How many candidates there were at the latest review."""
    awaits_review: bool = False
    parents: list[str] = field(default_factory=list)
    """The programs that the latest review chose to go on from."""

    @property
    def legs(self) -> list[StageAttempt]:
        return [leg for entry in self.stages.values() for leg in entry.legs]


@dataclass
class LiveLeg:
    leg: StageAttempt
    run: Run
    _starters: Counts | None = None
    """Once all of them are scored."""

    def note(self) -> None:
        database = self.run.database
        starters = self._starters or _starters_in(database)
        is_scored = sum(asdict(starters).values()) == 2 * starters.proposed
        self._starters = starters if is_scored and database.tally.counts.proposed else None
        _note(self.leg, database, starters)
        self.leg.metrics = dict(next((each.metrics for each in self.run.leaders()), {}))


def catch_up(ledger: PlanState, storage: Storage) -> None:
    """After a kill, the runs of the unfinished legs hold more than the ledger does."""
    for leg in (leg for leg in ledger.legs if not leg.stop_reason):
        database = ProgramDatabase(storage, leg.run)
        database.tally.charges.charge_in_flight()
        _note(leg, database, _starters_in(database))
        summary = stored_summary(database.log)  # The tally's clock has run on since then.
        leg.used["max_time"] = summary.result.seconds if summary else 0


def _note(leg: StageAttempt, database: ProgramDatabase, starters: Counts) -> None:
    """Bring a leg up to its run's tally. The programs that it started from were candidates of other stages."""
    tally = database.tally
    leg.counts = Counts(**{name: max(0, count - starters[name]) for name, count in asdict(tally.counts).items()})
    leg.usage = tally.usage
    note_spending(leg, tally)


def note_spending(leg: StageAttempt, tally: Tally) -> None:
    leg.largest_request = tally.charges.largest_request
    leg.largest_scoring_request = tally.charges.largest_scoring_request
    leg.used = {
        "iterations": max(0, tally.counts.proposed - tally.unpaid),
        "max_time": tally.seconds(),
        "max_total_tokens": tally.charges.total.tokens,
        "max_cost": tally.charges.total.cost,
        "max_evaluations": tally.evaluations,
    }


def _starters_in(database: ProgramDatabase) -> Counts:
    statuses = list[str]()
    while (program := database.get(f"{database.run}.{len(statuses) + 1}")) and program.applied_by == STARTER:
        statuses.append(program.status)
    return Counts(proposed=len(statuses), **Counter(status for status in statuses if status != "pending"))


def tallied(result: Result, stages: Sequence[Stage], ledger: PlanState) -> Result:
    rows = []
    for stage in stages:
        entry = ledger.stages.get(stage.name)
        legs = entry.legs if entry else []
        is_cut_short = entry and entry.status == "running" and result.status != "running"
        rows.append(
            StageResult(
                name=stage.name,
                status="waiting"
                if not entry or (entry.status == "running" and not legs)
                else "stopped"
                if is_cut_short
                else entry.status,
                runs=[leg.run for leg in legs],
                candidates=sum(leg.counts.proposed for leg in legs),
                metrics=legs[-1].metrics if legs else {},
            )
        )
    counts = Counts(**{name: sum(leg.counts[name] for leg in ledger.legs) for name in asdict(Counts())})
    usage = sum((leg.usage for leg in ledger.legs), Usage()) + result.usage
    is_due = ledger.awaits_review and result.status != "completed"
    return replace(result, stages=rows, counts=counts, usage=usage, advice="", awaits_review=is_due)
