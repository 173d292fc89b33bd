from omnirt.engine.observability.metrics import Metrics
from omnirt.engine.observability.trace import Trace
from omnirt.protocol.stage import Finish, Usage


def test_metric_that_cannot_be_recorded_fails_nothing(caplog):
    trace = Trace("chat", None)
    trace.visited(0, "llm", 0, Finish("stop", usage=Usage(prompt_tokens=-1)))
    Metrics("model").succeeded(trace, "stop", 0)
    assert "could not be recorded" in caplog.text and "non-negative" in caplog.text
