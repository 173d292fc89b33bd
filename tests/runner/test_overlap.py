"""Overlap scheduling: on an asynchronous device, the next decode is queued before the host waits for its token."""

import pytest

from omnirt.protocol.stage import Append, EndInput
from omnirt.runner.model_runner import ModelRunner
from omnirt.testing.harness import Harness
from omnirt.testing.reference import ReferencePlatform


class RecordingRunner(ModelRunner):
    def forward(self, batch):
        self.platform.events.append(batch.positions.tolist())
        return super().forward(batch)


class AsynchronousPlatform(ReferencePlatform):
    asynchronous = True

    def __init__(self):
        self.events = []

    def runner_class(self):
        return RecordingRunner

    def download(self, *tensors):
        return lambda: self.events.append("wait") or tensors


@pytest.fixture
def harness():
    return Harness(AsynchronousPlatform())


def test_each_token_runs_once_and_before_the_wait_for_its_token_even_across_a_block(harness):
    stage = harness.decoder_stage()
    stage.submit("a", Append(harness.prompt(14)), EndInput(), max_tokens=4)
    stage.drain()
    assert harness.platform.events == [[*range(14)], [14], "wait", [15], "wait", [16], "wait", [17], "wait"]
    assert stage.finish("a").usage.computed_tokens == 14 + 3


def test_decodes_share_the_pass_of_a_prompt_that_is_still_being_prefilled(harness):
    stage = harness.decoder_stage(step_tokens=4)
    stage.submit("a", Append(harness.prompt(1)), EndInput(), max_tokens=9)
    stage.submit("long", Append(harness.prompt(8, seed=1)), EndInput(), max_tokens=9)
    stage.step(3)
    assert harness.platform.events == [[0, 0, 1, 2], "wait", [1, 3, 4, 5], "wait", [2, 6, 7], [3, 8], "wait"]


def test_nothing_runs_past_the_context(harness):
    stage = harness.decoder_stage(context=5)
    stage.submit("a", Append(harness.prompt(4)), EndInput())
    stage.drain()
    assert harness.platform.events == [[0, 1, 2, 3], [4], "wait", "wait"]
