"""What a run's requests and evaluations have cost, and what the next of each is likely to cost."""

from collections import Counter, defaultdict
from dataclasses import dataclass, replace
from typing import Any, Literal

from evolve.events import SCORING_KINDS, Answered, Evaluated, Event, Requested, RunStarted, Unanswered
from evolve.program import Usage
from evolve.serialization import from_plain

Unit = Literal["cost", "tokens"]
SETTINGS: dict[Unit, str] = {"cost": "max_cost", "tokens": "max_total_tokens"}


@dataclass(frozen=True, slots=True)
class Charge:
    """An amount in the two units that a budget can limit."""

    cost: float = 0.0
    tokens: float = 0.0

    @classmethod
    def of(cls, usage: Usage) -> "Charge":
        """Return the charge for a usage. An unknown cost counts as zero."""
        return cls(usage.cost_usd or 0.0, usage.input_tokens + usage.output_tokens)

    def __add__(self, other: "Charge") -> "Charge":
        return Charge(self.cost + other.cost, self.tokens + other.tokens)

    def __mul__(self, times: float) -> "Charge":
        return Charge(self.cost * times, self.tokens * times)

    def __bool__(self) -> bool:
        return bool(self.cost or self.tokens)

    def at_least(self, other: "Charge") -> "Charge":
        """Return the larger of the two charges in each unit."""
        return Charge(max(self.cost, other.cost), max(self.tokens, other.tokens))


class Charges:
    """Adds up what a run has spent, from its events. So a resumed run counts its earlier part too."""

    def __init__(self) -> None:
        self.in_flight: dict[int, Requested] = {}
        self.sent = 0
        """The number of the latest request."""
        self.answers = 0
        self.unpriced: Counter[str] = Counter()
        """For each model, the number of requests that may be billed at a price that is not known yet."""
        self.questions = Usage()
        """What other processes have spent on questions about the run."""
        self.largest_reply: dict[str, Usage] = {}
        """By model, the most of each kind that one answered request took."""
        self.largest_request = Charge()
        """The largest request for a proposal or for lessons."""
        self.largest_scoring_request = Charge()
        """The largest request that scored a program."""
        self.largest_scoring = {"search": Charge(), "holdout": Charge()}
        """The most that all the requests of one evaluation took, in the search and on the holdout."""
        self.largest_evaluation = Charge()
        """The largest `cost_usd` that an evaluation reported."""
        self.has_holdout = False
        self._usage = Usage()
        self._scoring: dict[str, Charge] = defaultdict(Charge)

    @property
    def usage(self) -> Usage:
        """The total usage. Its cost is `None` while a request that may be billed has no known price."""
        is_unknown = self.unpriced or (self._usage.estimated and not self.answers and not self._usage.cost_usd)
        return (replace(self._usage, cost_usd=None) if is_unknown else self._usage) + self.questions

    @property
    def total(self) -> Charge:
        """All that is known or estimated, without the requests in flight."""
        return Charge.of(self._usage) + Charge.of(self.questions)

    def add(self, event: Event) -> None:
        """Count one event."""
        if isinstance(event, Requested):
            self.in_flight[event.number], self.sent = event, event.number
        elif isinstance(event, Answered):
            self.in_flight.pop(event.request, None)
            self._record_reply(event.model, event.usage)
            self._charge(event.model, event.kind, event.program, event.usage)
        elif isinstance(event, Unanswered):
            self._add_unanswered(event)
        elif isinstance(event, Evaluated):
            self._add_evaluation(event)
        elif isinstance(event, RunStarted):
            self.charge_in_flight()

    def dump(self) -> dict[str, Any]:
        """Return the totals, for a checkpoint. What questions have cost is not in the log, and is left out."""
        state = {**vars(self), "in_flight": list(self.in_flight.values())}
        del state["questions"]
        return state

    def load(self, state: dict[str, Any]) -> None:
        """Take up the totals from a checkpoint."""
        vars(self).update(state)
        self.in_flight = {each["number"]: from_plain(Requested, each) for each in state["in_flight"]}
        self.unpriced = Counter(state["unpriced"])
        self.largest_reply = {model: Usage(**usage) for model, usage in state["largest_reply"].items()}
        self.largest_request = Charge(**state["largest_request"])
        self.largest_scoring_request = Charge(**state["largest_scoring_request"])
        self.largest_scoring = {data: Charge(**charge) for data, charge in state["largest_scoring"].items()}
        self.largest_evaluation = Charge(**state["largest_evaluation"])
        self._usage = Usage(**state["_usage"])
        self._scoring = defaultdict(Charge, {id: Charge(**charge) for id, charge in state["_scoring"].items()})

    def charge_in_flight(self) -> None:
        """Charge the requests of a process that has died. The provider may well have finished them."""
        for number in list(self.in_flight):
            self._add_unanswered(Unanswered(request=number, timed_out=True))

    def learn_prices(self, request: Charge, scoring_request: Charge) -> None:
        """Expect requests as large as those of another run."""
        self.largest_request = self.largest_request.at_least(request)
        self.largest_scoring_request = self.largest_scoring_request.at_least(scoring_request)

    def _add_unanswered(self, event: Unanswered) -> None:
        request = self.in_flight.pop(event.request, None) or Requested()
        usage = event.usage or (request.estimate if event.timed_out else Usage(requests=1))
        if not request.model and event.timed_out:  # Format 1 does not say which model was asked.
            largest = self.largest_request.at_least(self.largest_scoring_request)
            usage = replace(usage, cost_usd=largest.cost, input_tokens=int(largest.tokens))
        elif usage.estimated and (reply := self.largest_reply.get(request.model)):
            usage = _max_usage(usage, reply)
        self._charge(request.model, request.kind, request.program, usage)

    def _record_reply(self, model: str, usage: Usage) -> None:
        """Update the model's largest reply, and charge its earlier unpriced requests once a price is known."""
        self.answers += 1
        self.largest_reply[model] = largest = _max_usage(usage, self.largest_reply.get(model, usage))
        if largest.cost_usd is not None and (earlier := self.unpriced.pop(model, 0)):
            self._usage += Usage(cost_usd=earlier * largest.cost_usd)

    def _charge(self, model: str, kind: str, program: str, usage: Usage) -> None:
        """Add a request to the totals. One with no price is charged like the model's largest reply, if that has one."""
        if usage.cost_usd is None:
            known = self.largest_reply[model].cost_usd if model in self.largest_reply else None
            if known is None:
                self.unpriced[model] += 1
            usage = replace(usage, cost_usd=known or 0.0, estimated=usage.estimated if known is None else 1)
        self._usage += usage
        if kind in SCORING_KINDS:
            self._scoring[program] += Charge.of(usage)
            self.largest_scoring_request = self.largest_scoring_request.at_least(Charge.of(usage))
        else:
            self.largest_request = self.largest_request.at_least(Charge.of(usage))

    def _add_evaluation(self, event: Evaluated) -> None:
        self.has_holdout |= event.context == "holdout"
        if cost := event.evaluation.cost_usd:
            one_run = min(cost, event.evaluation.metrics.get("cost_usd") or cost)  # A survey runs the script again.
            self.largest_evaluation = self.largest_evaluation.at_least(Charge(one_run))
            self._usage += Usage(cost_usd=cost)
        if requests := self._scoring.pop(event.program, None):
            data = "holdout" if event.context == "holdout" else "search"
            self.largest_scoring[data] = self.largest_scoring[data].at_least(requests)


def _max_usage(usage: Usage, other: Usage) -> Usage:
    """Return `usage` with the larger of the two token counts and costs."""
    costs = [cost for cost in (usage.cost_usd, other.cost_usd) if cost is not None]
    return replace(
        usage,
        input_tokens=max(usage.input_tokens, other.input_tokens),
        output_tokens=max(usage.output_tokens, other.output_tokens),
        cost_usd=max(costs, default=None),
    )


def format_charge(charge: Charge, unit: Unit) -> str:
    """Format a charge in one unit, for a message."""
    return f"${charge.cost:.4f}" if unit == "cost" else f"{charge.tokens:,.0f} tokens"
