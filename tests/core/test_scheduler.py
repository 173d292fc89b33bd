import subprocess
import sys

import pytest

from omnirt.core.deadline import SchedulingState
from omnirt.core.request import Request
from omnirt.core.scheduler import Scheduler, SchedulerConfig, StageTraits
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import Append, EndInput, MultiModalItem, Snapshot, TokenInputs
from omnirt.testing.harness import Harness
from omnirt.testing.reference import ReferencePlatform
from omnirt.testing.toy_models import ToyVocoder
from tests.support.stages import step_sizes


@pytest.fixture(scope="module")
def harness():
    return Harness(ReferencePlatform())


def test_scheduler_imports_no_tensor_library():
    code = "import sys, omnirt.core.scheduler; print(sorted({'torch', 'numpy'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


@pytest.mark.parametrize(("now", "expected"), [(100.3, ["prefill"]), (100.5, ["decode", "prefill"])])
def test_prefills_delay_batch_decodes_only_for_a_bounded_time(now, expected):
    def request(request_id, length):
        request = Request(request_id, SamplingParams(), SchedulingState(100), None, arrived_at=100)
        request.history.extend(TokenInputs([1] * length))
        request.update_num_pending()
        return request

    traits = StageTraits(block_size=4, cached_share=1, asynchronous=False, has_kv=True, batch_size=64)
    scheduler = Scheduler(SchedulerConfig(4, 64, max_model_len=16, kv_blocks=8, step_s=0.05), traits)
    assert scheduler.schedule([], now=100) == []  # The decodes last had their chance now.
    step = scheduler.schedule([request("decode", 1), request("prefill", 8)], now)
    assert [scheduled.request.id for scheduled in step] == expected


def test_long_prompt_is_chunked_around_the_decodes(harness):
    stage = harness.decoder_stage(step_tokens=10)
    stage.submit("stream", Append(harness.prompt(3)), max_tokens=50)
    stage.step()
    stage.submit("long", Append(harness.prompt(20, seed=1)), max_tokens=50)
    assert [step_sizes(stage) for _ in range(4)] == [{"stream": 1, "long": n} for n in (9, 9, 2, 1)]


def test_prompts_that_come_together_are_prefilled_one_after_another(harness):
    stage = harness.decoder_stage(step_tokens=10)
    for seed, name in enumerate("ab"):
        stage.submit(name, Append(harness.prompt(25, seed)), max_tokens=1)
    assert [step_sizes(stage) for _ in range(4)] == [{"a": 10}, {"a": 10}, {"a": 5}, {"b": 10}]


def test_very_long_prompt_gives_a_short_one_its_turn(harness):
    stage = harness.decoder_stage(step_tokens=4)
    for name, length in (("long", 40), ("short", 4)):
        stage.submit(name, Append(harness.prompt(length, length)), max_tokens=1)
    assert [step_sizes(stage) for _ in range(3)] == [{"long": 4}, {"short": 4}, {"long": 4}]


def test_step_stops_at_the_media_that_its_encoder_has_no_room_for(harness):
    stage = harness.decoder_stage()
    media = [MultiModalItem(harness.noise(4, n), bytes([n]), 5 * n, 4) for n in range(3)]
    stage.submit("a", Append(TokenInputs(harness.prompt(16).token_ids, media)), max_tokens=1)
    assert [step_sizes(stage), step_sizes(stage)] == [{"a": 10}, {"a": 6}]
    assert stage.model.encodings.created == 3


def test_large_request_is_not_starved_by_small_ones_behind_it(harness):
    stage = harness.decoder_stage(blocks=4)
    for name, length in (("running", 17), ("large", 60), ("small", 2)):
        stage.submit(name, Append(harness.prompt(length, length)), EndInput(), max_tokens=2)
    assert [list(step_sizes(stage)) for _ in range(5)] == [["running"]] * 2 + [["large"]] * 2 + [["small"]]


def test_long_speech_takes_turns_for_the_only_slot(harness):
    stage = harness.stepwise(ToyVocoder(), slots=1)
    for name in "ab":
        stage.submit(name, *[Snapshot({"codes": [1]})] * 2)
    assert [list(step_sizes(stage)) for _ in range(4)] == [["a"], ["b"], ["a"], ["b"]]


def test_media_outside_its_tokens_fails_that_request(harness):
    stage = harness.decoder_stage()
    stage.submit("a", Append(TokenInputs([1, 2], [MultiModalItem(harness.noise(3, 0), b"k", 0, 3)])))
    stage.drain()
    assert "outside its tokens" in stage.finish("a").message
