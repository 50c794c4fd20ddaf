"""Shows where the time of one step went, and advises how to make a run faster."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field

from evolve.events import Answered, Evaluated, Event, Proposed

_FAULTS = ("failed", "timeout")


@dataclass(frozen=True, kw_only=True)
class TimeSpan:
    """One activity in a step, such as a model request or an evaluation."""

    name: str
    start: float
    end: float
    facts: Mapping[str, str | int | float] = field(default_factory=dict)
    failed: bool = False


def build_timeline(events: Iterable[Event]) -> list[TimeSpan]:
    """Return the activities in one program's events, in order of their start."""
    return sorted((span for event in events for span in _to_spans(event)), key=lambda span: span.start)


def _to_spans(event: Event) -> Iterator[TimeSpan]:
    end = event.time
    if isinstance(event, Answered):
        usage = event.usage
        facts: dict[str, str | int | float] = {"model": event.model, "kind": event.kind}
        facts |= {"input_tokens": usage.input_tokens, "output_tokens": usage.output_tokens}
        if usage.cost_usd is not None:
            facts["cost_usd"] = usage.cost_usd
        if event.waited >= 0.001:
            yield TimeSpan(name="queue", start=end - event.seconds - event.waited, end=end - event.seconds)
        yield TimeSpan(name="request", start=end - event.seconds, end=end, facts=facts)
    elif isinstance(event, Proposed) and event.program.parents:
        program = event.program
        facts = {"parent": program.parents[0], "status": program.status}
        yield TimeSpan(
            name="propose", start=end - event.seconds, end=end, facts=facts, failed=program.status == "rejected"
        )
    elif isinstance(event, Evaluated):
        start, status = event.began or end, event.evaluation.status
        if event.waited >= 0.001:
            yield TimeSpan(name="wait", start=start - event.waited, end=start)
        facts = {"context": event.context, "status": status, "memory_mb": event.evaluation.memory_mb}
        yield TimeSpan(name="evaluate", start=start, end=start + event.took, facts=facts, failed=status in _FAULTS)


def suggest_speedup(seconds: Mapping[str, float], *, is_held_back: bool = False, has_script: bool = True) -> str:
    """Return a sentence on the setting that would make a run faster, given its result's `time_spent`.

    `is_held_back` says that the budget allowed only a few requests at a time. `has_script` says that the user's own
    entry point scores, and so could yield.
    """
    total = sum(seconds.values())
    if not total:
        return ""
    queued, model, proposing, waiting, evaluating = (
        seconds.get(part, 0) / total for part in ("queued", "model", "proposing", "waiting", "evaluating")
    )
    if waiting + evaluating >= 0.5 and waiting >= 0.4:  # Some always wait, so that no worker does.
        return f"Evaluations waited {waiting:.0%} of the time and ran {evaluating:.0%}: raise `workers`."
    if waiting + evaluating >= 0.5:
        remedy = "yield a cheap first score" if has_script else "make each one shorter"
        waited = f", and waited {waiting:.0%}" if waiting > 0.005 else ""
        return f"Evaluations took {evaluating:.0%} of the time{waited}: {remedy}, or add `workers`."
    if is_held_back and model:
        return (
            "Requests took turns, to keep within `max_cost` or `max_total_tokens`. A larger one lets more out at once."
        )
    if queued >= 0.2:
        return f"Model requests waited {queued:.0%} of the time for their turn: raise `concurrency`."
    if model >= proposing / 2:
        return f"Model requests took {model:.0%} of the time: raise `concurrency`, or choose a faster model."
    if model:
        return f"Steps spent {proposing:.0%} of the time on preparing requests and applying their replies."
    return f"Proposing took {proposing:.0%} of the time, which no setting speeds up."
