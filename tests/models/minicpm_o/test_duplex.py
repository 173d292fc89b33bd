"""MiniCPM-o's calls, through its three stages in this process."""

import gc
from dataclasses import replace
from unittest import mock

import pytest
import torch

from omnirt.errors import InvalidRequestError
from omnirt.models.minicpm_o.config import Token
from omnirt.models.minicpm_o.duplex_memory import Percept
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import ChatInput, ChatMessage, DuplexConfig
from omnirt.protocol.stage import AudioChunk, SamplingParams, StageMetadata
from tests.support import minicpm_o_duplex
from tests.support.minicpm_o_duplex import (
    BEGINS,
    CODE2WAV,
    ENDS,
    ENDS_NOTHING,
    GOES_ON,
    TALKER,
    THINKER,
    Calls,
    brief_units,
)

NOWHERE = -1  # No stage takes a step, and the router only passes on what there is.


@pytest.fixture(scope="module")
def on_cpu(tiny_minicpm_o):
    yield tiny_minicpm_o, load_platform("cpu")
    minicpm_o_duplex.loaded.cache_clear()


def test_sampled_call_across_the_encoders_reset_is_the_makers(on_cpu):
    said = minicpm_o_duplex.assert_call_is_the_makers(*on_cpu, "sampled")
    assert said.count(Token.END_UNIT) == 36 and said.count(Token.LISTEN) > 2 and Token.TTS_BOS in said


def test_greedy_call_is_the_makers(on_cpu):
    minicpm_o_duplex.assert_call_is_the_makers(*on_cpu, "greedy")


@pytest.mark.parametrize("running", [False, True])
def test_repeated_turn_end_replays_nothing(on_cpu, running):
    minicpm_o_duplex.assert_repeated_turn_end_replays_nothing(*on_cpu, running)


@pytest.mark.parametrize("in_flight", [False, True])
def test_new_turn_frees_the_talker_once_and_drops_its_output(on_cpu, in_flight):
    minicpm_o_duplex.assert_new_turn_replaces_the_talkers(*on_cpu, in_flight)


@pytest.mark.parametrize("units", [2, pytest.param(34, marks=pytest.mark.slow)])
def test_four_calls_equal_each_alone(on_cpu, units):
    minicpm_o_duplex.assert_four_calls_equal_each_alone(*on_cpu, units)


def test_last_words_are_spoken_though_a_listen_follows_them(on_cpu):
    calls = Calls(*on_cpu)
    calls.open("call", voice=None)
    calls.say("call", [Token.SPEAK, 1000, Token.TURN_EOS, Token.LISTEN], [Token.TURN_EOS, Token.LISTEN], BEGINS)
    calls.say("call", [Token.TURN_EOS, Token.LISTEN])
    cues = [
        (cue.payload["tokens"], cue.payload["turn"], cue.payload["turn_end"])
        for cue in calls.of("call", 0, StageMetadata)
    ]
    assert cues == [([1000, Token.TURN_EOS], 0, True), ([1000, 2000], 1, False), ([], 1, True)]
    turns = [output.turn.reason for output in calls.outputs["call", THINKER] if output.turn]
    assert turns == ["stop", "stop", "length", "stop"]


def test_interrupted_model_ends_its_turn_listens_and_keeps_the_call(on_cpu):
    calls = Calls(*on_cpu)
    calls.open("call", voice=None)
    calls.say("call", BEGINS)
    before = list(calls.request("call").history.token_ids)
    calls.interrupt("call")
    calls.say("call", [], [Token.LISTEN])
    heard, request = [Token.END_UNIT, Token.UNIT, *[Token.SLOT] * 10], calls.request("call")
    assert request.history.token_ids == [*before, Token.CHUNK_EOS, *heard, Token.TURN_EOS, Token.LISTEN, *heard]
    assert request.usage.computed_tokens == len(request.history)
    assert request.state.call.memory.ear.cache.shape[2] == 150


def test_turn_end_without_words_is_silent_after_an_interruption_too(on_cpu):
    calls = Calls(*on_cpu)
    calls.open("call")
    calls.say("call", BEGINS, stages=(THINKER, TALKER))
    windows = calls.sent_windows()
    calls.interrupt("call")
    calls.say("call", [], ENDS_NOTHING, stages=(THINKER, TALKER))
    assert calls.sent_windows() == windows and not calls.stages[TALKER].load().blocks_used


@pytest.mark.parametrize("in_flight", [False, True])
def test_interruption_stops_the_later_stages_at_once_and_every_unit_is_still_reported(on_cpu, in_flight):
    calls = Calls(*on_cpu)
    calls.open("call")
    calls.say("call", BEGINS, stages=(THINKER, TALKER))
    calls.say("call", GOES_ON, stages=[THINKER])
    vocoder, codes = calls.stages[CODE2WAV], calls.codes("call")
    step = vocoder.start_step() if in_flight else None
    with calls.drawing(iter(GOES_ON)):  # The thinker has yet to write this unit when the interruption comes.
        calls.hear("call")
        calls.interrupt("call")
        calls.step(NOWHERE)
        if step:
            vocoder.run_step(step)
            vocoder.finish_step(step)
        calls.drain()
    assert calls.codes("call") == codes != [] and not calls.of("call", CODE2WAV, AudioChunk)
    assert not calls.stages[TALKER].load().blocks_used
    for stage in (THINKER, TALKER, CODE2WAV):
        assert sum(output.turn is not None for output in calls.outputs["call", stage]) == 3
    calls.say("call", [], BEGINS)
    assert len(calls.of("call", CODE2WAV, AudioChunk)) == 1 and not calls.finishes


@pytest.mark.parametrize("slots", [1, 2])
@brief_units
def test_call_and_chat_do_not_change_each_other_in_one_step_or_by_preemption(on_cpu, slots):
    def run(calling, chatting):
        calls = Calls(*on_cpu, slots=slots, prefix_caching=False)
        for unit in range(3):
            if chatting:
                sampling = [SamplingParams(seed=unit, max_tokens=4)] * 3
                calls.start(f"chat {unit}", calls.pipeline.chat(ChatInput([ChatMessage("user", ["Hello"])]), sampling))
            if calling and not unit:
                calls.open("call", voice=None)
            if calling:
                calls.hear("call", frames=unit == 1)
            calls.drain()
        return calls

    both, call, chats = run(True, True), run(True, False), run(False, True)
    assert both.stages[THINKER].load().preemptions == (2 if slots == 1 else 0)
    assert both.tokens("call") == call.tokens("call") != []
    assert [both.tokens(f"chat {n}") for n in range(3)] == [chats.tokens(f"chat {n}") for n in range(3)]
    for given, alone in zip(
        both.of("call", THINKER, StageMetadata), call.of("call", THINKER, StageMetadata), strict=True
    ):
        torch.testing.assert_close(given.payload["states"], alone.payload["states"], atol=1e-3, rtol=0)


def test_window_keeps_the_prefix_and_the_latest_whole_units_and_encodes_nothing_again(on_cpu):
    calls, whole = Calls(*on_cpu), Calls(*on_cpu)
    calls.open("call", voice=None, window=256, listens=100)
    whole.open("call", voice=None, listens=100)
    hearing, lengths = calls.models[THINKER].hearing, []
    for unit in range(19):
        whole.hear("call", frames=unit == 9)
        whole.drain()
        with mock.patch.object(hearing, "stream", wraps=hearing.stream) as stream:
            calls.hear("call", frames=unit == 9)
            calls.drain()
        assert stream.call_count == 1
        lengths.append(len(calls.request("call").history))
    kept, everything = calls.request("call").history.rows(), whole.request("call").history.rows()
    prefix = everything.token_ids.index(Token.UNIT)
    assert min(lengths[13:]) > 224 - 13 and max(lengths) <= 256 + 11 < len(everything.token_ids)
    assert kept.token_ids == everything.token_ids[:prefix] + everything.token_ids[prefix - len(kept.token_ids) :]
    assert kept.token_ids[prefix] == Token.UNIT and Token.IMAGE in kept.token_ids
    for media, same in zip(reversed(kept.media), reversed(everything.media), strict=False):
        given = media.data if media.encoded else media.metadata["percept"].data
        assert given.equal(same.metadata["percept"].data)


def test_state_stays_bounded_with_both_policies(on_cpu):
    calls = Calls(*on_cpu, context=512)
    calls.open("call", window=256, rollover=True, context=512)
    calls.say("call", BEGINS, *[GOES_ON] * 34, stages=(THINKER, TALKER))
    gc.collect()
    assert len(calls.codes("call")) > 512 and not calls.finishes
    assert len(calls.request("call").history) < 300 and len(calls.request("call", TALKER).history) <= 512
    ear = calls.request("call").state.call.memory.ear
    assert sum(type(each) is Percept and each.ear is ear for each in gc.get_objects()) < 20
    assert ear.cache.shape[2] == 6 * 50


@brief_units
def test_full_context_ends_that_call_and_no_other(on_cpu):
    calls, alone = Calls(*on_cpu), Calls(*on_cpu)
    calls.open("short", 2, None, context=96)
    for each in (calls, alone):
        each.open("call", 1, None)
    for _ in range(6):
        calls.hear("short")
        for each in (calls, alone):
            each.hear("call")
            each.drain()
    assert list(calls.finishes) == ["short"] and calls.finishes["short"][THINKER].reason == "context_full"
    assert calls.tokens("call") == alone.tokens("call") != []
    calls.close("call")
    assert calls.idle()


def test_turn_that_outlasts_the_talker_ends_the_call_once_its_codes_are_heard(on_cpu):
    calls = Calls(*on_cpu)
    calls.stages[TALKER].scheduler_config = replace(calls.stages[TALKER].scheduler_config, max_model_len=30)
    calls.open("call")
    calls.say("call", BEGINS, GOES_ON)
    assert calls.finishes["call"][TALKER].reason == "context_full" and calls.idle()
    assert calls.sent_windows()[-1]["last"] and len(calls.of("call", CODE2WAV, AudioChunk)) == len(calls.sent_windows())


def test_rollover_holds_a_last_unit_whose_codes_alone_outlast_the_talker(on_cpu):
    calls = Calls(*on_cpu)
    calls.stages[TALKER].scheduler_config = replace(calls.stages[TALKER].scheduler_config, max_model_len=32)
    calls.open("call", rollover=True)
    calls.say("call", BEGINS, stages=(THINKER, TALKER))
    chooser = calls.request("call", TALKER).state.chooser
    chooser.params = chooser.shifts.params = SamplingParams(logit_bias={6561: -100.0})
    calls.say("call", ENDS, stages=(THINKER, TALKER))
    assert not calls.finishes and len(calls.codes("call")) > 100 and calls.sent_windows()[-1]["last"]
    assert calls.request("call", TALKER).history.rows().media[0].offset == 0


def test_instructions_that_leave_a_call_no_room_are_refused(on_cpu):
    with pytest.raises(InvalidRequestError, match="a call has room for 128"):
        Calls(*on_cpu).open("call", instructions="Say much. " * 100, window=256)


@pytest.mark.parametrize(
    ("context", "sentences", "least", "most"), [(256, 0, 256, 256), (8192, 0, 4000, 4000), (16384, 300, 4001, 16384)]
)
def test_default_window_is_the_makers_unless_the_context_or_the_instructions_need_another(
    on_cpu, context, sentences, least, most
):
    pipeline, _ = minicpm_o_duplex.loaded(*on_cpu)
    call = pipeline.duplex(DuplexConfig("Say much. " * sentences, None, context, window="auto"), [SamplingParams()] * 3)
    assert least <= call.stage_requests[0].updates[0].payload["call"]["window"] <= most


def test_window_as_large_as_the_context_slides_before_a_unit_with_frames_would_overflow_it(on_cpu):
    calls = Calls(*on_cpu)
    calls.open("call", voice=None, context=256, window="auto", listens=100)
    for _ in range(4):
        calls.hear("call", frames=2)
        calls.drain()
        assert not calls.finishes and len(calls.request("call").history) <= 256
