import logging
import re
import sys

import pytest

from omnirt.engine.observability.spans import exporting_spans
from omnirt.engine.observability.trace import Trace
from omnirt.errors import ConfigError, EngineError
from omnirt.protocol.outputs import Finish
from tests.support.otlp_collector import Collector, attributes
from tests.support.server import wait_until


@pytest.fixture
def collector(monkeypatch):
    with Collector() as collector:
        monkeypatch.setenv("OTEL_EXPORTER_OTLP_ENDPOINT", collector.url)
        yield collector


@pytest.fixture
def without_the_extra(monkeypatch):
    for name in [name for name in sys.modules if name.startswith("opentelemetry")]:
        monkeypatch.setitem(sys.modules, name, None)


def test_failure_is_logged_once_on_one_line_and_internal_work_is_not_logged(caplog):
    caplog.set_level(logging.INFO, "omnirt")
    Trace("turn", None, recorded=False).end("stop")
    trace = Trace("chat", None)
    trace.retries = 1
    trace.record_stage(1, "llm", 2, Finish("error"))
    trace.end("error", EngineError("two\nlines"))
    trace.end("aborted")
    (record,) = caplog.records
    assert record.levelname == "ERROR" and record.message.startswith("chat request failed after ")
    assert "; retries: 1; llm replica 2 ended at " in record.message and record.message.endswith('"two\\nlines"')


def test_log_line_names_a_realtime_turn_and_its_finish_reason(caplog):
    caplog.set_level(logging.INFO, "omnirt")
    Trace("turn", None).end("length")
    (record,) = caplog.records
    assert re.fullmatch(r"realtime turn finished in \d+\.\d\d s \(finish_reason=length\)", record.message)
    assert (record.fields["task"], record.fields["outcome"]) == ("turn", "length")


def test_standard_variables_take_effect_and_a_failure_is_flushed_at_the_end(collector, monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
    with exporting_spans(None):
        trace = Trace("chat", None)
        trace.record_stage(1, "llm", 2, Finish("error", "out of memory"))
        trace.end("error", EngineError("stage 1 failed on \ud800"))
    wait_until(lambda: collector.spans, "the spans", 60)
    stage, request = collector.of(trace.trace_id)
    assert (stage.status.message, request.status.message) == ("out of memory", "stage 1 failed on ?")
    assert attributes(stage)["omnirt.replica"] == 2
    assert (collector.paths, collector.services) == ({"/v1/traces"}, {"mine"})


@pytest.mark.timeout(25)  # The SDK alone gives up after 30 s.
def test_collector_that_never_answers_holds_up_neither_requests_nor_the_end(collector, monkeypatch):
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "1")
    collector.answering.clear()
    with exporting_spans(None):
        Trace("chat", None).end("stop")
        wait_until(lambda: collector.spans, "the export that hangs")
        Trace("chat", None).end("stop")
    assert len(collector.spans) == 1


def test_extra_is_needed_only_with_an_endpoint(without_the_extra, monkeypatch):
    with exporting_spans(None):
        Trace("chat", None).end("stop")
    with pytest.raises(ConfigError, match="`otel` extra"), exporting_spans("http://127.0.0.1/"):
        pass
    monkeypatch.setenv("OTEL_SDK_DISABLED", "true")
    with exporting_spans("http://127.0.0.1/"):
        Trace("chat", None).end("stop")


def test_endpoint_that_cannot_work_is_refused(collector, monkeypatch):
    with pytest.raises(ConfigError, match="not an http"), exporting_spans(collector.url.removeprefix("http://")):
        pass
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_PROTOCOL", "grpc")
    with pytest.raises(ConfigError, match="http/protobuf"), exporting_spans(None):
        pass
