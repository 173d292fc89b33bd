"""Runs a whole pipeline in this process: the worker's router, stepped by the test."""

from collections import defaultdict
from functools import partial

import torch

from omnirt.core.scheduler import SchedulerConfig
from omnirt.pipelines.base import StageSetup
from omnirt.protocol.outputs import AudioChunk, Frames, TextDelta
from omnirt.protocol.stage import Append, Snapshot
from omnirt.protocol.worker import AddRequest
from omnirt.runner.input_processor import StageFeeder
from omnirt.worker.router import Router


class LocalPipeline:
    """Records every stage's output and the second stage's input. `rows` is the token budget of a step."""

    def __init__(self, pipeline, platform, dtype, models=None, rows=256, context=1024, blocks=None, slots=8, **more):
        self.models = models or [spec.load(platform, dtype) for spec in pipeline.stages]
        scheduler_config = SchedulerConfig(
            slots, rows, context, blocks or slots * context // platform.block_size, **more
        )
        setup = StageSetup(platform, dtype, scheduler_config, lambda: None)
        self.stages = {index: setup.make_runner(model) for index, model in enumerate(self.models)}
        self._router = Router(
            self.stages, lambda stage, options: StageFeeder(pipeline.stages[stage].input_processor(options)), None
        )
        self._items, self.finishes = defaultdict(list), defaultdict(dict)
        for stage in self.stages.values():
            stage.poll = partial(self._record_outputs, stage.poll)
        self._media, self._read = defaultdict(list), defaultdict(list)
        if len(self.stages) > 1:
            self.stages[1].update = partial(self._record_input, self.stages[1].update)

    def _record_input(self, deliver, name, update):
        self._media[name] += update.inputs.media if isinstance(update, Append) else []
        self._read[name] += update.payload.get("tokens", []) if isinstance(update, Append | Snapshot) else []
        deliver(name, update)

    def _record_outputs(self, poll):
        outputs = poll()
        for output in outputs:
            self._items[output.request_id] += output.items
        return outputs

    def start(self, name, stage_requests):
        self._router.add_request(AddRequest(name, stage_requests))
        self._router.start_request(name)

    def step(self, *stages):
        """Run one step of the most urgent of `stages` (default: all). Return False if none had work."""
        due = [index for index in self._router.order_stages() if not stages or index in stages]
        for stage in map(self.stages.get, due):
            if (step := stage.start_step()) is not None:
                stage.run_step(step)
                stage.finish_step(step)
                break
        for index, output in self._router.collect().outputs:
            if finish := output.finish:
                assert not finish.failed, finish.traceback or finish.message
                self.finishes[output.request_id][index] = finish
        return bool(due)

    def drain(self, *stages):
        for _ in range(10_000):
            if not self.step(*stages):
                return
        raise AssertionError("the stages still have work")

    def idle(self):
        return not len(self._router) and not any(
            s.stats().running or s.stats().blocks_used for s in self.stages.values()
        )

    def tokens(self, name):
        return [item.token_id for item in self._items[name] if isinstance(item, TextDelta)]

    def codes(self, name):
        return [frame for item in self._items[name] if isinstance(item, Frames) for frame in item.data.tolist()]

    def hidden(self, name):
        """Return the hidden states that the second stage received as media."""
        return torch.cat([torch.empty(0), *(media.data.cpu() for media in self._media[name])])

    def read(self, name):
        """Return the tokens that the second stage received to speak."""
        return self._read[name]

    def audio(self, name):
        return torch.cat([item.samples for item in self._items[name] if isinstance(item, AudioChunk)])
