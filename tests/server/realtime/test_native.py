"""Native duplex with a tiny MiniCPM-o, through the official client."""

import base64
import shutil
import wave
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import websockets
from safetensors.torch import load, save_file

from tests.support.media_files import solid_image
from tests.support.minicpm_o_chats import samples
from tests.support.minicpm_o_duplex import second
from tests.support.paths import SHARED
from tests.support.realtime_client import WRITTEN, Caller, said, sessions, wait_for_sessions
from tests.support.server import Server, url_part, wav

SAMPLE = SHARED / "deploy-samples/minicpmo_4_5.yaml"
SPEECH = SHARED / "speech/LJ001-0001.wav"
# What the tiny model, greedy and in its default voice, makes of these callers' seconds.
BRIEF = 12  # a turn of two units, and then it listens
ENDLESS = 1  # a turn of more than five
RESTLESS = 4  # a whole long turn in one unit, and then another at once
RECORDING = wav(samples(2, 7))
REFERENCE = url_part("audio", RECORDING)["audio_url"]["url"]


class Call(Caller):
    def __init__(self, server, seed=BRIEF, **session):
        super().__init__(server, {"seed": seed, **session}, duplex="1")
        self._seed, self._units = seed, 0

    def __exit__(self, *exception):
        self.send("session.close")
        self.until("session.closed")
        super().__exit__()

    def hear(self, units, **fields):
        for _ in range(units):
            self.speak(second(self._seed, self._units).tobytes(), 64_000, format="pcm_f32le", **fields)
            self._units += 1

    def first_sound(self):
        self.hear(1)
        return self.until("response.output_audio.delta")["delta"]


def pcm(data):
    return np.frombuffer(data, "<i2").astype(int)


def test_responses_begin_and_end_with_the_models_turns(minicpm):
    with Call(minicpm) as call:
        call.hear(4)
        response = call.done()
        while len(call.of("response.listen")) < 3:
            call.next()
        assert response["status"] == "completed" and len(call.of("response.created")) == 1
        deltas = [event["delta"] for event in call.of("response.output_audio_transcript.delta", response)]
        assert said(response) == "".join(deltas) != "" and "<" not in said(response)
        assert len(call.sound(response)) > 2 * 24_000 and response["usage"]["input_tokens"] > 22
        assert call.refusal("response.create")["code"] == "unsupported"
        changed = call.refusal("session.update", session={"instructions": "Change."})
        assert changed["code"] == "session_update_unsupported"
        assert call.update(max_output_tokens=5, speed=1.5)["ignored"] == ["max_output_tokens"]


def test_four_sessions_equal_each_alone_and_the_fifth_is_refused(minicpm):
    def opening(call):
        call.hear(1)
        while len(call.of("response.output_audio.delta")) < 2:
            call.next()
        sound = b"".join(base64.b64decode(event["delta"]) for event in call.of("response.output_audio.delta"))
        return [event["delta"] for event in call.of("response.output_audio_transcript.delta")], pcm(sound)

    wait_for_sessions(minicpm)
    seeds, alone = (BRIEF, ENDLESS, 13, 14), []
    for seed in seeds:
        with Call(minicpm, seed, temperature=0.7) as call:
            alone.append(opening(call))
    wait_for_sessions(minicpm)
    calls = [Call(minicpm, seed, temperature=0.7) for seed in seeds]
    with calls[0], calls[1], calls[2], calls[3], ThreadPoolExecutor(4) as pool:
        with Caller(minicpm, duplex="1") as fifth:
            error = fifth.created["error"]
        assert (error["code"], error["retryable"]) == ("resource_exhausted", True)
        assert error["message"].endswith("limit=4") and sessions(minicpm) == {"limit": 4, "active": 4}
        for (words, sound), (expected, wanted) in zip(pool.map(opening, calls), alone, strict=True):
            assert words == expected and np.abs(sound - wanted).max() <= 8
    assert len({sound.tobytes() for _, sound in alone}) == 4 and len({"".join(words) for words, _ in alone}) > 2


def test_barge_in_stops_the_sound_and_the_model_listens_on(minicpm):
    with Call(minicpm, ENDLESS) as call:
        call.hear(2)
        call.until("response.output_audio.delta")
        call.send("barge_in")
        cut = call.done()
        assert (cut["status"], cut["status_details"]["reason"]) == ("cancelled", "turn_detected")
        sent = len(call.sound(cut))
        call.hear(3)
        call.until("response.listen")
        assert "response_id" not in call.until("response.listen")
        later = call.until("response.output_audio.delta")
        assert later["response_id"] != cut["id"] and len(call.sound(cut)) == sent


def test_each_response_of_a_call_counts_in_the_request_and_audio_metrics(minicpm):
    names = ("requests_success_total", "audio_ttfp_s_count", "audio_underrun_s_count", "speech_stream_aborted_total")
    names += ("audio_duration_s_sum", "generation_tokens_total")
    before = list(map(minicpm.metric, names))
    with Call(minicpm) as call:
        call.hear(2)
        response = call.done()
    with Call(minicpm, ENDLESS) as cut:
        cut.first_sound()
    *counts, seconds, tokens = (minicpm.metric(name) - earlier for name, earlier in zip(names, before, strict=True))
    assert counts == [1, 1, 1, 1] and 0 < tokens <= response["usage"]["output_tokens"]
    assert seconds == pytest.approx(len(call.sound(response)) / 48_000, abs=0.01)


def steps_of(server, stage):
    return server.metric("stage_gen_time_s_count", stage=str(stage))


def test_output_tokens_are_all_that_the_thinker_drew_for_the_turn(minicpm):
    minicpm.wait_idle()
    before = steps_of(minicpm, 0)
    with Call(minicpm) as call:
        call.hear(2)
        usage = call.done()["usage"]
    assert usage["output_tokens"] == steps_of(minicpm, 0) - before - 1  # One step reads the instructions.
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]


@pytest.mark.slow
def test_by_default_a_call_outlasts_both_contexts_and_barge_in_spares_it_the_rest_of_a_long_turn(tiny_minicpm_o):
    """The later stages have a process of their own, so the interruption has to cross to it."""
    stages = '{"0": {"max_model_len": 256}, "1": {"max_model_len": 64, "devices": "1"}, "2": {"devices": "1"}}'
    with Server(tiny_minicpm_o, "--dtype", "float32", "--stage-overrides", stages) as server:
        with Call(server, extra_body={"force_listen_count": 99}) as call:
            call.hear(25)
            for _ in range(25):
                call.until("response.listen")
        steps = []
        for interrupts in (False, True):
            before = steps_of(server, 1)
            with Call(server, RESTLESS) as call:
                call.first_sound()
                if interrupts:
                    call.send("barge_in")
                    assert call.done()["status"] == "cancelled"
                    call.hear(1)
                    while "response_id" in call.until("response.listen"):
                        pass
                else:
                    assert len(call.sound(call.done())) > 5 * 48_000  # 64 positions hold under 3 s.
            steps.append(steps_of(server, 1) - before)
        assert steps[1] < steps[0] / 2 and "Traceback" not in server.log


def test_speech_interrupts_with_server_vad(minicpm):
    if not SPEECH.exists():
        pytest.skip(f"the recording is not at {SPEECH}")
    with wave.open(str(SPEECH)) as file, Call(minicpm, ENDLESS, turn_detection={"type": "server_vad"}) as call:
        call.first_sound()
        call.speak(file.readframes(file.getframerate() * 3 // 4), sample_rate_hz=file.getframerate())
        assert call.done()["status_details"]["reason"] == "turn_detected"
        assert call.of("input_audio_buffer.speech_started") and call.of("overlap.decision")[0]["action"] == "barge_in"


@pytest.mark.slow
def test_speech_that_is_cut_at_its_limit_leaves_the_response_incomplete(tiny_minicpm_o, tmp_path):
    folder = shutil.copytree(tiny_minicpm_o, tmp_path / "endless")
    for path in folder.glob("*.safetensors"):
        tensors = load(path.read_bytes())
        if (gains := tensors.get("tts.head_code.0.parametrizations.weight.original0")) is not None:
            gains[-1] = 0  # The end code is then never among the likely ones.
            save_file(tensors, path)
    with Server(folder, "--dtype", "float32") as server, Call(server, RESTLESS) as call:
        call.hear(1)
        response = call.done()
        assert (response["status"], response["status_details"]["reason"]) == ("incomplete", "max_output_tokens")
        assert call.next()["type"] == "response.listen"


@pytest.mark.slow
def test_turn_that_follows_at_once_does_not_cut_off_the_one_before(tiny_minicpm_o):
    """Only from another process can the thinker get ahead of the talker."""
    apart, sounds = '{"1": {"devices": "1"}, "2": {"devices": "1"}}', []
    with Server(tiny_minicpm_o, "--dtype", "float32", "--stage-overrides", apart) as server:
        for units in (1, 2):
            with Call(server, RESTLESS) as call:
                call.hear(units)
                sounds.append(call.sound(call.done()))
                if units == 2:
                    call.until("response.output_audio.delta")
    assert sounds[0] == sounds[1] and len(sounds[0]) > 10 * 48_000


def test_forced_listening_with_frames_and_a_commit_of_half_a_second(minicpm):
    with Call(minicpm, extra_body={"force_listen_count": 2}, **WRITTEN) as call:
        call.hear(1, video_frames=[base64.b64encode(solid_image("red")).decode()])
        call.speak(bytes(16_000))
        call.send("input_audio_buffer.commit")
        assert [call.next()["type"], call.next()["type"]] == ["response.listen"] * 2
        call.hear(4)
        call.until("response.output_text.delta")
        assert not call.of("response.output_audio.delta")


def test_voice_is_cloned_from_ref_audio_or_a_stored_recording(minicpm):
    stored = minicpm.http.post("/v1/audio/voices", files={"audio_sample": RECORDING}, data={"name": "caller"})
    assert stored.status_code == 200, stored.text
    sounds = []
    for voice in ({}, {"voice": "caller"}, {"ref_audio": REFERENCE}):
        with Call(minicpm, temperature=0.7, **voice) as call:
            wrong = call.refusal("session.update", session={"ref_audio": "data:,x"})
            assert (wrong["code"], wrong["param"]) == ("invalid_session_config", "session.ref_audio")
            call.hear(1)
            call.until("response.output_audio.delta")
            sounds.append(call.until("response.output_audio.delta")["delta"])
    minicpm.http.delete("/v1/audio/voices/caller")
    assert sounds[0] != sounds[1] == sounds[2]


def test_session_without_the_query_takes_turns_and_can_clone_a_voice(minicpm):
    sounds = []
    with Caller(minicpm, {"max_output_tokens": 2}) as caller:
        for voice in ({}, {"ref_audio": REFERENCE}):
            caller.update(**voice)
            sounds.append(caller.sound(caller.ask(conversation="none", input=[])))
    assert all(sounds) and sounds[0] != sounds[1]


@pytest.mark.slow
def test_sample_file_serves_calls_and_without_the_window_a_full_context_ends_only_its_own(tiny_minicpm_o, tmp_path):
    if not SAMPLE.exists():
        pytest.skip(f"the sample is not at {SAMPLE}")
    short = ["--stage-overrides", '{"0": {"max_model_len": 256}}']
    (off := tmp_path / "off.yaml").write_text(
        f"base_config: {SAMPLE}\nduplex_session: {{max_sessions: 4, thinker_window_tokens: null}}"
    )
    with Server(tiny_minicpm_o, "--deploy-config", off, "--dtype", "float32", *short) as server:
        assert "Realtime sessions: 4 at once, each with a context of 256" in server.log
        with Call(server) as other:
            other.first_sound()
            full = Call(server, extra_body={"force_listen_count": 99})
            full.hear(19)
            error = full.until("error")["error"]
            assert error["code"] == full.next()["reason"] == "context_length_exceeded"
            assert "thinker_window_tokens" in error["message"] and len(full.of("response.listen")) > 10
            with pytest.raises(websockets.ConnectionClosedOK):
                full.next()
            wait_for_sessions(server, 1)
            other.hear(1)
            while len(other.of("response.output_audio.delta")) < 4:
                assert other.next()["type"] != "error"
            calls = [Call(server) for _ in range(3)]
            with calls[0], calls[1], calls[2]:
                assert len({call.first_sound() for call in calls}) == 1
                assert server.say("Hi", "alloy") and server.chat("Hi", max_tokens=1).usage.completion_tokens == 1
                assert not server.metric("num_preemptions")
        server.wait_idle()
        server.say("Hi", "alloy")
        assert "Traceback" not in server.log
        lost = Call(server)
        lost.first_sound()
        server.worker().kill()
        lost.hear(1)
        error = lost.until("error")["error"]
        assert error["retryable"] and lost.next()["reason"] == error["code"]
        assert lost.of("response.done")[-1]["response"]["status"] == "failed"
