import pytest

from omnirt.protocol.stage import Append, EndInput, MultiModalItem, Snapshot, TokenInputs
from omnirt.testing.probes import Vocoder
from omnirt.testing.reference import ReferencePlatform
from omnirt.testing.rig import Rig


@pytest.fixture(scope="module")
def rig():
    return Rig(ReferencePlatform())


def shares(stage):
    step = stage.runner.start_step()
    stage.complete(step)
    return {work.request.id: len(work.token_ids) for work in step}


def test_long_prompt_is_chunked_around_the_decodes(rig):
    stage = rig.actor(rows=10)
    stage.submit("stream", Append(rig.prompt(3)), max_tokens=50)
    stage.step()
    stage.submit("long", Append(rig.prompt(20, seed=1)), max_tokens=50)
    assert [shares(stage) for _ in range(4)] == [{"stream": 1, "long": n} for n in (9, 9, 2, 1)]


def test_prompts_that_come_together_are_read_one_after_another(rig):
    stage = rig.actor(rows=10)
    for seed, name in enumerate("ab"):
        stage.submit(name, Append(rig.prompt(25, seed)), max_tokens=1)
    assert [shares(stage) for _ in range(4)] == [{"a": 10}, {"a": 10}, {"a": 5}, {"b": 10}]


def test_very_long_prompt_gives_a_short_one_its_turn(rig):
    stage = rig.actor(rows=4)
    for name, length in (("long", 40), ("short", 4)):
        stage.submit(name, Append(rig.prompt(length, length)), max_tokens=1)
    assert [shares(stage) for _ in range(3)] == [{"long": 4}, {"short": 4}, {"long": 4}]


def test_step_stops_at_the_media_that_its_encoder_has_no_room_for(rig):
    stage = rig.actor()
    media = [MultiModalItem(rig.noise(4, n), bytes([n]), 5 * n, 4) for n in range(3)]
    stage.submit("a", Append(TokenInputs(rig.prompt(16).token_ids, media)), max_tokens=1)
    assert [shares(stage), shares(stage)] == [{"a": 10}, {"a": 6}]
    assert stage.model.encodings.made == 3


def test_large_request_is_not_starved_by_small_ones_behind_it(rig):
    stage = rig.actor(blocks=4)
    for name, length in (("running", 17), ("large", 60), ("small", 2)):
        stage.submit(name, Append(rig.prompt(length, length)), EndInput(), max_tokens=2)
    assert [list(shares(stage)) for _ in range(5)] == [["running"]] * 2 + [["large"]] * 2 + [["small"]]


def test_long_speech_takes_turns_for_the_only_slot(rig):
    stage = rig.stepwise(Vocoder(), slots=1)
    for name in "ab":
        stage.submit(name, *[Snapshot({"codes": [1]})] * 2)
    assert [list(shares(stage)) for _ in range(4)] == [["a"], ["b"], ["a"], ["b"]]


def test_media_outside_its_rows_fails_that_request(rig):
    stage = rig.actor()
    stage.submit("a", Append(TokenInputs([1, 2], [MultiModalItem(rig.noise(3, 0), b"k", 0, 3)])))
    stage.drain()
    assert "outside its rows" in stage.finish("a").message
