"""OpenTelemetry traces, where the operator has named a collector. They hold no patient's data."""

import os
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from aida_core.errors import AidaError
from aida_gateway.monitoring.metrics import STAGES, StageTimer
from aida_gateway.request_context import RequestContext

_tracer: Any = None


def start_tracing() -> None:
    global _tracer
    if not any(os.environ.get(f"OTEL_EXPORTER_OTLP{infix}_ENDPOINT") for infix in ("", "_TRACES")):
        return
    from opentelemetry.exporter.otlp.proto.grpc.trace_exporter import OTLPSpanExporter
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.sdk.trace.export import BatchSpanProcessor

    os.environ.setdefault("OTEL_SERVICE_NAME", "aida-gateway")
    provider = TracerProvider()
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    _tracer = provider.get_tracer("aida")


@contextmanager
def trace_request(name: str, call: RequestContext, timer: StageTimer) -> Iterator[dict[str, str]]:
    """Export spans for the stages that `timer` has recorded when the block exits."""
    attributes: dict[str, str] = {}
    try:
        yield attributes
    except Exception as error:  # Never its text.
        attributes["error.type"] = error.status if isinstance(error, AidaError) else "INTERNAL"
        raise
    finally:
        if _tracer:
            _export(name, call, timer.timestamps, attributes)


def _export(name: str, call: RequestContext, times: list[int], attributes: dict[str, str]) -> None:
    from opentelemetry import trace
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    parent = TraceContextTextMapPropagator().extract({"traceparent": call.traceparent or ""})
    offset = time.time_ns() - time.perf_counter_ns()
    wall_times = [timestamp + offset for timestamp in times]
    span = _tracer.start_span(
        name, parent, trace.SpanKind.SERVER, attributes, start_time=wall_times[0]
    )
    for stage, start_time, end_time in zip(STAGES, wall_times, wall_times[1:], strict=False):
        _tracer.start_span(stage, trace.set_span_in_context(span), start_time=start_time).end(
            end_time
        )
    if "error.type" in attributes:
        span.set_status(trace.StatusCode.ERROR)
    span.end()
