from omnirt.engine.observability.metrics import Metrics
from omnirt.engine.observability.trace import Trace
from omnirt.protocol.outputs import Finish, Usage


def test_metric_that_cannot_be_recorded_fails_nothing(caplog):
    trace = Trace("chat", None)
    trace.record_stage(0, "llm", 0, Finish("stop", usage=Usage(prompt_tokens=-1)))
    Metrics("model").record_success(trace, "stop", 0)
    assert "could not be recorded" in caplog.text and "non-negative" in caplog.text
