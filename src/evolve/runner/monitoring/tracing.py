"""Sends each step as an OpenTelemetry trace. Spans are made from a step's events once it has ended."""

import logging
import threading
from collections.abc import Mapping

from evolve.database.timing import build_timeline
from evolve.errors import importing_extra
from evolve.events import Answered, Evaluated, Event, Proposed
from evolve.runner.monitoring.logs import LOGGER

with importing_extra("otel", "`otlp_endpoint`"):
    from opentelemetry.context import Context
    from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.resources import OTELResourceDetector, Resource
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor
    from opentelemetry.trace import StatusCode, set_span_in_context
    from opentelemetry.util.re import parse_env_headers

_CLOSING_SECONDS = 1


class _WarnOnce(logging.Handler):
    """Turns the exporter's warnings, which come for every batch, into a single one."""

    has_warned = False

    def emit(self, record: logging.LogRecord) -> None:
        """Log the warning if it has not been logged yet."""
        if not self.has_warned:
            self.has_warned = True
            LOGGER.warning("Traces are being lost: `otlp_endpoint` does not take them, or not fast enough.")


logging.getLogger("opentelemetry").addHandler(_WarnOnce(logging.WARNING))


class TraceExporter:
    """Sends a run's steps to an OpenTelemetry collector.

    `variables` are those of the environment and of `.env`. OpenTelemetry itself reads only the environment.
    """

    def __init__(self, endpoint: str, run: str, variables: Mapping[str, str]) -> None:
        service = variables.get("OTEL_SERVICE_NAME") or "evolve"
        headers = variables.get("OTEL_EXPORTER_OTLP_TRACES_HEADERS") or variables.get("OTEL_EXPORTER_OTLP_HEADERS", "")
        resource = Resource.create({"service.name": service}).merge(OTELResourceDetector().detect())
        self._provider = TracerProvider(resource=resource, shutdown_on_exit=False)
        exporter = OTLPSpanExporter(
            endpoint.removesuffix("/v1/traces") + "/v1/traces", headers=dict(parse_env_headers(headers, liberal=True))
        )
        self._provider.add_span_processor(BatchSpanProcessor(exporter, schedule_delay_millis=1000))
        self._tracer = self._provider.get_tracer("evolve")
        self._run = run
        self._steps: dict[str, list[Event]] = {}

    def on_event(self, event: Event) -> None:
        """Add the event to its step, and send the step if the event ends it."""
        if isinstance(event, Answered):
            id, ends = event.program, event.kind == "lessons"
        elif isinstance(event, Proposed):
            id, ends = event.program.id, event.program.status != "pending"
        elif isinstance(event, Evaluated):
            id, ends = event.program, not event.draft
        else:
            return
        self._steps.setdefault(id, []).append(event)
        if ends:
            self._send(id, self._steps.pop(id))

    def close(self) -> None:
        """Send what is still queued, but wait only briefly for the collector."""
        flushing = threading.Thread(target=self._provider.shutdown, daemon=True)
        flushing.start()
        flushing.join(_CLOSING_SECONDS)

    def _send(self, id: str, events: list[Event]) -> None:
        """Send one step as a span, with a child span for each of its parts."""
        spans, about = build_timeline(events), {"evolve.run": self._run, "evolve.program": id}
        step = self._tracer.start_span("step", Context(), attributes=about, start_time=_nanoseconds(spans[0].start))
        for span in spans:
            facts = {f"evolve.{name}": value for name, value in span.facts.items()}
            part = self._tracer.start_span(
                span.name, set_span_in_context(step), attributes=facts, start_time=_nanoseconds(span.start)
            )
            if span.failed:
                part.set_status(StatusCode.ERROR)
                step.set_status(StatusCode.ERROR)
            part.end(_nanoseconds(span.end))
        step.end(_nanoseconds(max(span.end for span in spans)))


def _nanoseconds(seconds: float) -> int:
    return round(seconds * 1e9)
