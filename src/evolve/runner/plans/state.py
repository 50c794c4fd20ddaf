"""What a plan's stages have done and spent. It is stored with the plan's run."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace
from typing import Literal

from evolve.database import ProgramDatabase, Storage
from evolve.database.charges import Charge
from evolve.database.summary import load_summary
from evolve.database.tally import Tally
from evolve.program import Usage
from evolve.result import Counts, Result, StageResult, StopReason
from evolve.runner.plans.budget import subtract_used, total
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
    time_spent: dict[str, float] = field(default_factory=dict)
    proposer: str = ""
    strategy: str = ""
    models: list[str] = field(default_factory=list)
    largest_request: Charge = field(default_factory=Charge)
    largest_scoring_request: Charge = field(default_factory=Charge)
    """A resumed plan expects requests as large as these."""
    metrics: dict[str, float] = field(default_factory=dict)
    """The metrics of its best program."""
    keeps_the_original: bool = True
    """Whether the original is among the programs that it started from."""
    stop_reason: StopReason | None = None
    """`None` until it has ended for good."""


@dataclass(kw_only=True)
class StageState:
    """How far a stage has got."""

    status: Literal["running", "completed", "skipped"] = "running"
    budget: dict[str, float] = field(default_factory=dict)
    attempts: list[StageAttempt] = field(default_factory=list, metadata={"stored_as": "legs"})
    sources: list[str] = field(default_factory=list)
    """The runs that hold its best programs. A stage that was skipped passes on those before it."""
    continues: str = ""
    """The run whose line of descent it took up, if it has a `place`."""

    @property
    def left(self) -> dict[str, float]:
        """What is left of the stage's budget."""
        return subtract_used(self.budget, total(attempt.used for attempt in self.attempts))


@dataclass(kw_only=True)
class PlanState:
    """How far a plan has got. A stage that has not begun has no entry."""

    stages: dict[str, StageState] = field(default_factory=dict)
    reviewed: int = 0
    """How many candidates there were at the latest review."""
    awaits_review: bool = False
    parents: list[str] = field(default_factory=list)
    """The programs that the latest review chose to go on from."""

    @property
    def attempts(self) -> list[StageAttempt]:
        """The attempts of all the stages."""
        return [attempt for entry in self.stages.values() for attempt in entry.attempts]


@dataclass
class LiveAttempt:
    """A stage attempt whose run is in progress."""

    attempt: StageAttempt
    run: Run

    def update(self) -> None:
        """Copy the run's counts, spending and best metrics into the attempt."""
        _update_attempt(self.attempt, self.run.database)
        self.attempt.metrics = dict(next((each.metrics for each in self.run.leaders()), {}))


def catch_up(state: PlanState, storage: Storage) -> None:
    """Update the unfinished attempts from their runs' logs, which after a kill are ahead of the plan's state."""
    for attempt in (attempt for attempt in state.attempts if not attempt.stop_reason):
        database = ProgramDatabase(storage, attempt.run)
        database.tally.charges.charge_in_flight()
        _update_attempt(attempt, database)
        summary = load_summary(database.log)  # The tally's clock has run on since then.
        attempt.used["max_time"] = summary.result.seconds if summary else 0


def _update_attempt(attempt: StageAttempt, database: ProgramDatabase) -> None:
    """Copy a run's tally into its attempt. Its starters are not counted, since they were other stages' candidates."""
    tally = database.tally
    attempt.counts, attempt.usage, attempt.time_spent = tally.own_counts, tally.usage, tally.time_spent
    if started := database.started:
        attempt.proposer, attempt.strategy, attempt.models = started.proposer, started.strategy, started.models
    update_spending(attempt, tally)


def update_spending(attempt: StageAttempt, tally: Tally) -> None:
    """Copy what a run has spent, and the size of its largest requests, into its attempt."""
    attempt.largest_request = tally.charges.largest_request
    attempt.largest_scoring_request = tally.charges.largest_scoring_request
    attempt.used = {
        "iterations": max(0, tally.counts.proposed - tally.unpaid),
        "max_time": tally.seconds(),
        "max_total_tokens": tally.charges.total.tokens,
        "max_cost": tally.charges.total.cost,
        "max_evaluations": tally.evaluations,
    }


def add_stage_results(
    result: Result, stages: Sequence[Stage], state: PlanState, stop_reason: StopReason | None
) -> Result:
    """Return the result with a row for each stage, and with the stages' candidates, usage and times.

    `stop_reason` says why the plan's search has ended, or is `None` while it goes on.
    """
    rows = []
    for stage in stages:
        entry = state.stages.get(stage.name)
        attempts = entry.attempts if entry else []
        status: Literal["waiting", "running", "stopped", "completed", "skipped"]
        if not entry or (entry.status == "running" and not attempts):
            status = "waiting"
        elif entry.status == "running" and stop_reason:
            status = "stopped"
        else:
            status = entry.status
        rows.append(_sum_attempts(StageResult(name=stage.name, status=status), attempts))
    counts = Counts(**{name: sum(attempt.counts[name] for attempt in state.attempts) for name in asdict(Counts())})
    usage = sum((attempt.usage for attempt in state.attempts), Usage()) + result.usage
    is_due = state.awaits_review and stop_reason in (None, "interrupted", "error")
    time_spent = Counter(result.time_spent)
    for attempt in state.attempts:
        time_spent.update(attempt.time_spent)
    times = {part: round(seconds, 3) for part, seconds in time_spent.items()}
    return replace(result, stages=rows, counts=counts, usage=usage, time_spent=times, advice="", awaits_review=is_due)


def _sum_attempts(row: StageResult, attempts: Sequence[StageAttempt]) -> StageResult:
    """Return a stage's row with the figures of its attempts."""
    if not attempts:
        return row
    last = attempts[-1]
    return replace(
        row,
        runs=[attempt.run for attempt in attempts],
        candidates=sum(attempt.counts.proposed for attempt in attempts),
        failed=sum(attempt.counts.failed + attempt.counts.timeout for attempt in attempts),
        usage=sum((attempt.usage for attempt in attempts), Usage()),
        seconds=round(sum(attempt.used.get("max_time", 0) for attempt in attempts), 3),
        metrics=last.metrics,
        proposer=last.proposer,
        strategy=last.strategy,
        models=last.models,
    )
