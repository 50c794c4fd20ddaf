"""What a plan has done and spent. It is stored with the plan's run."""

from dataclasses import dataclass, field
from typing import Literal

from evolve.database.charges import Charge
from evolve.program import Usage
from evolve.result import Counts, StopReason
from evolve.workflows.plans.budgets import left_of, total


@dataclass(kw_only=True)
class Leg:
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
class Entry:
    status: Literal["running", "completed", "skipped"] = "running"
    budget: dict[str, float] = field(default_factory=dict)
    legs: list[Leg] = field(default_factory=list)
    sources: list[str] = field(default_factory=list)
    """The runs that hold its best programs. A stage that was skipped passes on those before it."""

    @property
    def left(self) -> dict[str, float]:
        return left_of(self.budget, total(leg.used for leg in self.legs))


@dataclass(kw_only=True)
class Ledger:
    stages: dict[str, Entry] = field(default_factory=dict)
    reviewed: int = 0
    """How many candidates there were at the latest review."""
    awaits_review: bool = False
    parents: list[str] = field(default_factory=list)
    """The programs that the latest review chose to go on from."""

    @property
    def legs(self) -> list[Leg]:
        return [leg for entry in self.stages.values() for leg in entry.legs]
