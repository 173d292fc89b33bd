"""Helpers for stepping toy stages and routers in the scheduler's and the worker's tests."""

from omnirt.errors import InvalidRequestError
from omnirt.protocol.outputs import AudioChunk
from omnirt.protocol.stage import ReplacePrompt, Snapshot
from omnirt.runner.input_processor import StageInputProcessor


class CodesProcessor(StageInputProcessor):
    """Turns each token into `seconds` codes. The toy vocoder outputs one second of audio per code."""

    def __init__(self, options):
        self._options = options

    def push(self, items):
        if self._options.get("rejects"):
            raise InvalidRequestError("no", "field")
        return [Snapshot({"codes": [item.token_id] * self._options["seconds"]}) for item in items]

    def reset(self):
        return [ReplacePrompt()]


def step_sizes(stage):
    """Run one step, and return how many tokens each request had in it."""
    step = stage.runner.start_step()
    stage.complete(step)
    return {scheduled.request.id: len(scheduled.token_ids) for scheduled in step}


def run_router(router, steps=100):
    """Step until there is no work. Return the stages in the order that they ran, and the outputs."""
    order, outputs = [], router.collect().outputs
    while len(order) < steps and (ready := router.order_stages()):
        stage = router.stages[ready[0]]
        if step := stage.start_step():
            stage.run_step(step)
            stage.finish_step(step)
            order.append(ready[0])
        outputs += router.collect().outputs
    return order, [output for _, output in outputs]


def audio_of(outputs):
    """Return the request id and first sample of each audio chunk."""
    return [(o.request_id, int(item.samples[0])) for o in outputs for item in o.items if isinstance(item, AudioChunk)]
