"""OpenTelemetry spans. They are made when a request has ended, and sent from the SDK's own thread."""

import os
import threading
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import TYPE_CHECKING, Any

from omnirt.engine.observability.trace import Trace, exporters
from omnirt.errors import ConfigError

if TYPE_CHECKING:
    from opentelemetry.sdk.trace import TracerProvider
    from opentelemetry.trace import Tracer

_FLUSH_S = 1.0


@contextmanager
def exporting_spans(endpoint: str | None) -> Iterator[None]:
    """To `endpoint`, or else to where the standard variables say. With neither, the SDK is not even imported."""
    turned_off = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    turned_off |= os.environ.get("OTEL_TRACES_EXPORTER") == "none"
    if turned_off or not (url := endpoint or _setting("ENDPOINT")):
        yield
        return
    if not url.startswith(("http://", "https://")):
        raise ConfigError(f"the OTLP endpoint {url!r} is not an http:// or https:// URL")
    if (protocol := _setting("PROTOCOL")) not in (None, "http/protobuf"):
        raise ConfigError(f"spans cannot be sent by {protocol}; set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf")
    provider = _provider(endpoint)
    exporters.append(export := partial(_export, provider.get_tracer("omnirt")))
    try:
        yield
    finally:
        exporters.remove(export)
        flush = threading.Thread(target=provider.shutdown, daemon=True)  # It would wait 30 s for a dead collector.
        flush.start()
        flush.join(_FLUSH_S)


def _setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}") or None


def _provider(endpoint: str | None) -> "TracerProvider":
    try:
        from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
        from opentelemetry.sdk.resources import OTELResourceDetector, Resource
        from opentelemetry.sdk.trace import TracerProvider
        from opentelemetry.sdk.trace.export import BatchSpanProcessor
    except ImportError as error:
        raise ConfigError("an OTLP endpoint is set, but OpenTelemetry is missing; install the `otel` extra") from error
    resource = Resource.create({"service.name": "omnirt"}).merge(OTELResourceDetector().detect())
    provider = TracerProvider(resource=resource, shutdown_on_exit=False)
    provider.add_span_processor(BatchSpanProcessor(OTLPSpanExporter(endpoint)))
    return provider


def _export(tracer: "Tracer", trace: Trace) -> None:
    from opentelemetry.trace import SpanKind, StatusCode, set_span_in_context
    from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

    now, epoch_ns = time.monotonic(), time.time_ns() - time.monotonic_ns()

    def at(moment: float) -> int:
        return epoch_ns + int(moment * 1e9)

    caller = TraceContextTextMapPropagator().extract(trace.origin.trace_context)
    request = tracer.start_span(trace.task, caller, SpanKind.SERVER, _named(trace.figures()), None, at(trace.began))
    if not request.is_recording():
        return
    trace.trace_id = f"{request.get_span_context().trace_id:032x}"
    for visit in trace.visits:
        finish = visit.finish
        began = trace.began if finish.busy_s is None else max(trace.began, visit.ended - finish.busy_s - finish.queue_s)
        stage = tracer.start_span(
            visit.name, set_span_in_context(request), attributes=_named(visit.figures()), start_time=at(began)
        )
        if finish.reason == "error":
            stage.set_status(StatusCode.ERROR, finish.message)
        stage.end(at(visit.ended))
    if trace.outcome in ("error", "overloaded"):
        request.set_status(StatusCode.ERROR, trace.cause)
    request.end(at(now))


def _named(figures: Mapping[str, Any]) -> dict[str, Any]:
    return {f"omnirt.{name}": value for name, value in figures.items()}
