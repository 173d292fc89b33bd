"""MiniCPM-o's duplex sessions, through its three stages in this process."""

import gc
from dataclasses import replace
from unittest import mock

import pytest
import torch

from omnirt.errors import InvalidRequestError
from omnirt.models.minicpm_o.config import Token
from omnirt.models.minicpm_o.duplex.state import EncoderInput, get_encoder_input
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import ChatInput, ChatMessage, DuplexConfig
from omnirt.protocol.outputs import AudioChunk, StageMetadata
from omnirt.protocol.sampling import SamplingParams
from tests.support import minicpm_o_duplex
from tests.support.minicpm_o_duplex import (
    BEGINS,
    CODE2WAV,
    ENDS,
    ENDS_NOTHING,
    GOES_ON,
    TALKER,
    THINKER,
    DuplexDriver,
    short_units,
)

NOWHERE = -1  # No stage takes a step, and the router only passes on what there is.


@pytest.fixture(scope="module")
def on_cpu(tiny_minicpm_o):
    yield tiny_minicpm_o, load_platform("cpu")
    minicpm_o_duplex.loaded.cache_clear()


@pytest.mark.extended
def test_sampled_session_across_the_encoders_reset_matches_the_reference(on_cpu):
    tokens = minicpm_o_duplex.assert_session_matches_the_reference(*on_cpu, "sampled")
    assert tokens.count(Token.END_UNIT) == 36 and tokens.count(Token.LISTEN) > 2 and Token.TTS_BOS in tokens


def test_greedy_session_matches_the_reference(on_cpu):
    minicpm_o_duplex.assert_session_matches_the_reference(*on_cpu, "greedy")


@pytest.mark.parametrize("running", [False, True])
def test_repeated_turn_end_replays_nothing(on_cpu, running):
    minicpm_o_duplex.assert_repeated_turn_end_replays_nothing(*on_cpu, running)


@pytest.mark.parametrize("in_flight", [False, True])
def test_new_turn_frees_the_talker_once_and_drops_its_output(on_cpu, in_flight):
    minicpm_o_duplex.assert_new_turn_replaces_the_talkers(*on_cpu, in_flight)


@pytest.mark.parametrize("units", [2, pytest.param(34, marks=pytest.mark.slow)])
def test_four_sessions_equal_each_alone(on_cpu, units):
    minicpm_o_duplex.assert_four_sessions_equal_each_alone(*on_cpu, units)


def test_last_words_are_spoken_though_a_listen_follows_them(on_cpu):
    driver = DuplexDriver(*on_cpu)
    driver.open("session", voice=None)
    driver.say("session", [Token.SPEAK, 1000, Token.TURN_EOS, Token.LISTEN], [Token.TURN_EOS, Token.LISTEN], BEGINS)
    driver.say("session", [Token.TURN_EOS, Token.LISTEN])
    payloads = [
        (item.payload["tokens"], item.payload["turn"], item.payload["turn_end"])
        for item in driver.of("session", 0, StageMetadata)
    ]
    assert payloads == [([1000, Token.TURN_EOS], 0, True), ([1000, 2000], 1, False), ([], 1, True)]
    turns = [output.turn.reason for output in driver.outputs["session", THINKER] if output.turn]
    assert turns == ["stop", "stop", "length", "stop"]


def test_interrupted_model_ends_its_turn_listens_and_keeps_the_session(on_cpu):
    driver = DuplexDriver(*on_cpu)
    driver.open("session", voice=None)
    driver.say("session", BEGINS)
    before = list(driver.request("session").history.token_ids)
    driver.interrupt("session")
    driver.say("session", [], [Token.LISTEN])
    unit_tokens, request = [Token.END_UNIT, Token.UNIT, *[Token.PLACEHOLDER] * 10], driver.request("session")
    assert request.history.token_ids == [
        *before,
        Token.CHUNK_EOS,
        *unit_tokens,
        Token.TURN_EOS,
        Token.LISTEN,
        *unit_tokens,
    ]
    assert request.usage.computed_tokens == len(request.history)
    assert request.state.session.history.audio_cache.kv.shape[2] == 150


def test_turn_end_without_words_is_silent_after_an_interruption_too(on_cpu):
    driver = DuplexDriver(*on_cpu)
    driver.open("session")
    driver.say("session", BEGINS, stages=(THINKER, TALKER))
    windows = driver.sent_windows()
    driver.interrupt("session")
    driver.say("session", [], ENDS_NOTHING, stages=(THINKER, TALKER))
    assert driver.sent_windows() == windows and not driver.stages[TALKER].stats().blocks_used


@pytest.mark.parametrize("in_flight", [False, True])
def test_interruption_stops_the_later_stages_at_once_and_every_unit_is_still_reported(on_cpu, in_flight):
    driver = DuplexDriver(*on_cpu)
    driver.open("session")
    driver.say("session", BEGINS, stages=(THINKER, TALKER))
    driver.say("session", GOES_ON, stages=[THINKER])
    vocoder, codes = driver.stages[CODE2WAV], driver.codes("session")
    step = vocoder.start_step() if in_flight else None
    with driver.forcing(iter(GOES_ON)):  # The thinker has yet to write this unit when the interruption comes.
        driver.feed_unit("session")
        driver.interrupt("session")
        driver.step(NOWHERE)
        if step:
            vocoder.run_step(step)
            vocoder.finish_step(step)
        driver.drain()
    assert driver.codes("session") == codes != [] and not driver.of("session", CODE2WAV, AudioChunk)
    assert not driver.stages[TALKER].stats().blocks_used
    for stage in (THINKER, TALKER, CODE2WAV):
        assert sum(output.turn is not None for output in driver.outputs["session", stage]) == 3
    driver.say("session", [], BEGINS)
    assert len(driver.of("session", CODE2WAV, AudioChunk)) == 1 and not driver.finishes


@pytest.mark.parametrize("slots", [1, 2])
@short_units
def test_session_and_chat_do_not_change_each_other_in_one_step_or_by_preemption(on_cpu, slots):
    def run(with_session, with_chats):
        driver = DuplexDriver(*on_cpu, slots=slots, prefix_caching=False)
        for unit in range(3):
            if with_chats:
                sampling = [SamplingParams(seed=unit, max_tokens=4)] * 3
                driver.start(
                    f"chat {unit}", driver.pipeline.chat(ChatInput([ChatMessage("user", ["Hello"])]), sampling)
                )
            if with_session and not unit:
                driver.open("session", voice=None)
            if with_session:
                driver.feed_unit("session", frames=unit == 1)
            driver.drain()
        return driver

    both, session, chats = run(True, True), run(True, False), run(False, True)
    assert both.stages[THINKER].stats().preemptions == (2 if slots == 1 else 0)
    assert both.tokens("session") == session.tokens("session") != []
    assert [both.tokens(f"chat {n}") for n in range(3)] == [chats.tokens(f"chat {n}") for n in range(3)]
    for actual, alone in zip(
        both.of("session", THINKER, StageMetadata), session.of("session", THINKER, StageMetadata), strict=True
    ):
        torch.testing.assert_close(actual.payload["states"], alone.payload["states"], atol=1e-3, rtol=0)


def test_window_keeps_the_prefix_and_the_latest_whole_units_and_encodes_nothing_again(on_cpu):
    driver, whole = DuplexDriver(*on_cpu), DuplexDriver(*on_cpu)
    driver.open("session", voice=None, window=256, listen_units=100)
    whole.open("session", voice=None, listen_units=100)
    hearing, lengths = driver.models[THINKER].audio_encoder, []
    for unit in range(19):
        whole.feed_unit("session", frames=unit == 9)
        whole.drain()
        with mock.patch.object(hearing, "stream", wraps=hearing.stream) as stream:
            driver.feed_unit("session", frames=unit == 9)
            driver.drain()
        assert stream.call_count == 1
        lengths.append(len(driver.request("session").history))
    windowed, everything = driver.request("session").history.to_inputs(), whole.request("session").history.to_inputs()
    prefix = everything.token_ids.index(Token.UNIT)
    assert min(lengths[13:]) > 224 - 13 and max(lengths) <= 256 + 11 < len(everything.token_ids)
    assert (
        windowed.token_ids == everything.token_ids[:prefix] + everything.token_ids[prefix - len(windowed.token_ids) :]
    )
    assert windowed.token_ids[prefix] == Token.UNIT and Token.IMAGE in windowed.token_ids
    for media, same in zip(reversed(windowed.media), reversed(everything.media), strict=False):
        actual = media.data if media.encoded else get_encoder_input(media).data
        assert actual.equal(get_encoder_input(same).data)


def test_state_stays_bounded_with_both_policies(on_cpu):
    driver = DuplexDriver(*on_cpu, context=512)
    driver.open("session", window=256, rollover=True, context=512)
    driver.say("session", BEGINS, *[GOES_ON] * 34, stages=(THINKER, TALKER))
    gc.collect()
    assert len(driver.codes("session")) > 512 and not driver.finishes
    assert len(driver.request("session").history) < 300 and len(driver.request("session", TALKER).history) <= 512
    audio_cache = driver.request("session").state.session.history.audio_cache
    assert sum(type(each) is EncoderInput and each.audio_cache is audio_cache for each in gc.get_objects()) < 20
    assert audio_cache.kv.shape[2] == 6 * 50


@short_units
def test_full_context_ends_that_session_and_no_other(on_cpu):
    driver, alone = DuplexDriver(*on_cpu), DuplexDriver(*on_cpu)
    driver.open("short", 2, None, context=96)
    for each in (driver, alone):
        each.open("session", 1, None)
    for _ in range(6):
        driver.feed_unit("short")
        for each in (driver, alone):
            each.feed_unit("session")
            each.drain()
    assert list(driver.finishes) == ["short"] and driver.finishes["short"][THINKER].reason == "context_full"
    assert driver.tokens("session") == alone.tokens("session") != []
    driver.close("session")
    assert driver.idle()


def test_turn_that_outlasts_the_talker_ends_the_session_once_its_codes_are_heard(on_cpu):
    driver = DuplexDriver(*on_cpu)
    driver.stages[TALKER].scheduler_config = replace(driver.stages[TALKER].scheduler_config, max_model_len=30)
    driver.open("session")
    driver.say("session", BEGINS, GOES_ON)
    assert driver.finishes["session"][TALKER].reason == "context_full" and driver.idle()
    assert driver.sent_windows()[-1]["last"] and len(driver.of("session", CODE2WAV, AudioChunk)) == len(
        driver.sent_windows()
    )


def test_rollover_holds_a_last_unit_whose_codes_alone_outlast_the_talker(on_cpu):
    driver = DuplexDriver(*on_cpu)
    driver.stages[TALKER].scheduler_config = replace(driver.stages[TALKER].scheduler_config, max_model_len=32)
    driver.open("session", rollover=True)
    driver.say("session", BEGINS, stages=(THINKER, TALKER))
    sampler = driver.request("session", TALKER).state.sampler
    sampler.params = SamplingParams(sampler.params.temperature, logit_bias={6561: -100.0})
    driver.say("session", ENDS, stages=(THINKER, TALKER))
    assert not driver.finishes and len(driver.codes("session")) > 100 and driver.sent_windows()[-1]["last"]
    assert driver.request("session", TALKER).history.to_inputs().media[0].offset == 0


def test_instructions_that_leave_a_session_no_room_are_refused(on_cpu):
    with pytest.raises(InvalidRequestError, match="a session has room for 128"):
        DuplexDriver(*on_cpu).open("session", instructions="Say much. " * 100, window=256)


@pytest.mark.parametrize(
    ("context", "sentences", "least", "most"), [(256, 0, 256, 256), (8192, 0, 4000, 4000), (16384, 300, 4001, 16384)]
)
def test_default_window_is_the_reference_codes_unless_the_context_or_the_instructions_need_another(
    on_cpu, context, sentences, least, most
):
    pipeline, _ = minicpm_o_duplex.loaded(*on_cpu)
    session = pipeline.duplex(
        DuplexConfig("Say much. " * sentences, None, context, window="auto"), [SamplingParams()] * 3
    )
    assert least <= session.stage_requests[0].updates[0].payload["session"].window <= most


def test_window_as_large_as_the_context_slides_before_a_unit_with_frames_would_overflow_it(on_cpu):
    driver = DuplexDriver(*on_cpu)
    driver.open("session", voice=None, context=256, window="auto", listen_units=100)
    for _ in range(4):
        driver.feed_unit("session", frames=2)
        driver.drain()
        assert not driver.finishes and len(driver.request("session").history) <= 256
