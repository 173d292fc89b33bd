"""Exports traces as OpenTelemetry spans. They are built when a request ends, and sent from the SDK's thread."""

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

_FLUSH_TIMEOUT_S = 1.0


@contextmanager
def exporting_spans(endpoint: str | None) -> Iterator[None]:
    """Export to `endpoint`, or to the one in the OTEL variables. With neither, the SDK is not imported."""
    disabled = os.environ.get("OTEL_SDK_DISABLED", "").lower() == "true"
    disabled |= os.environ.get("OTEL_TRACES_EXPORTER") == "none"
    if disabled or not (url := endpoint or _otlp_setting("ENDPOINT")):
        yield
        return
    if not url.startswith(("http://", "https://")):
        raise ConfigError(f"the OTLP endpoint {url!r} is not an http:// or https:// URL")
    if (protocol := _otlp_setting("PROTOCOL")) not in (None, "http/protobuf"):
        raise ConfigError(f"spans cannot be sent by {protocol}; set OTEL_EXPORTER_OTLP_TRACES_PROTOCOL=http/protobuf")
    provider = _make_provider(endpoint)
    exporters.append(export := partial(_export, provider.get_tracer("omnirt")))
    try:
        yield
    finally:
        exporters.remove(export)
        flush = threading.Thread(target=provider.shutdown, daemon=True)  # It would wait 30 s for a dead collector.
        flush.start()
        flush.join(_FLUSH_TIMEOUT_S)


def _otlp_setting(name: str) -> str | None:
    return os.environ.get(f"OTEL_EXPORTER_OTLP_TRACES_{name}") or os.environ.get(f"OTEL_EXPORTER_OTLP_{name}") or None


def _make_provider(endpoint: str | None) -> "TracerProvider":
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

    now = time.monotonic()
    offset_ns = time.time_ns() - time.monotonic_ns()

    def to_epoch_ns(moment: float) -> int:
        return offset_ns + int(moment * 1e9)

    parent = TraceContextTextMapPropagator().extract(trace.origin.trace_context)
    attributes = _to_attributes(trace.fields())
    request = tracer.start_span(
        trace.task, parent, SpanKind.SERVER, attributes, start_time=to_epoch_ns(trace.started_at)
    )
    if not request.is_recording():
        return
    trace.trace_id = f"{request.get_span_context().trace_id:032x}"
    for stage in trace.stages:
        finish = stage.finish
        began = (
            trace.started_at
            if finish.busy_s is None
            else max(trace.started_at, stage.ended - finish.busy_s - finish.queue_s)
        )
        span = tracer.start_span(
            stage.name,
            set_span_in_context(request),
            attributes=_to_attributes(stage.fields()),
            start_time=to_epoch_ns(began),
        )
        if finish.reason == "error":
            span.set_status(StatusCode.ERROR, finish.message)
        span.end(to_epoch_ns(stage.ended))
    if trace.outcome in ("error", "overloaded"):
        request.set_status(StatusCode.ERROR, trace.cause)
    request.end(to_epoch_ns(now))


def _to_attributes(fields: Mapping[str, Any]) -> dict[str, Any]:
    return {f"omnirt.{name}": value for name, value in fields.items()}
