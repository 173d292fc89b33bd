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
from tests.support.realtime_client import TEXT_ONLY, RealtimeClient, response_text, sessions, wait_for_sessions
from tests.support.server import Server, url_part, wav

SAMPLE = SHARED / "deploy-samples/minicpmo_4_5.yaml"
SPEECH = SHARED / "speech/LJ001-0001.wav"
# Seeds of input audio, named for how the tiny model responds when it is greedy and in its default voice.
BRIEF = 12  # a turn of two units, and then it listens
ENDLESS = 1  # a turn of more than five
RESTLESS = 4  # a whole long turn in one unit, and then another at once
RECORDING = wav(samples(2, 7))
REFERENCE = url_part("audio", RECORDING)["audio_url"]["url"]


class DuplexClient(RealtimeClient):
    def __init__(self, server, seed=BRIEF, **session):
        super().__init__(server, {"seed": seed, **session}, duplex="1")
        self._seed, self._units = seed, 0

    def __exit__(self, *exception):
        self.send("session.close")
        self.until("session.closed")
        super().__exit__()

    def send_units(self, units, **fields):
        for _ in range(units):
            self.speak(second(self._seed, self._units).tobytes(), 64_000, format="pcm_f32le", **fields)
            self._units += 1

    def first_audio(self):
        self.send_units(1)
        return self.until("response.output_audio.delta")["delta"]


def pcm(data):
    return np.frombuffer(data, "<i2").astype(int)


def test_responses_begin_and_end_with_the_models_turns(minicpm):
    with DuplexClient(minicpm) as client:
        client.send_units(4)
        response = client.done()
        while len(client.of("response.listen")) < 3:
            client.next()
        assert response["status"] == "completed" and len(client.of("response.created")) == 1
        deltas = [event["delta"] for event in client.of("response.output_audio_transcript.delta", response)]
        assert response_text(response) == "".join(deltas) != "" and "<" not in response_text(response)
        assert len(client.sound(response)) > 2 * 24_000 and response["usage"]["input_tokens"] > 22
        assert client.refusal("response.create")["code"] == "unsupported"
        changed = client.refusal("session.update", session={"instructions": "Change."})
        assert changed["code"] == "session_update_unsupported"
        assert client.update(max_output_tokens=5, speed=1.5)["ignored"] == ["max_output_tokens"]


def test_four_sessions_equal_each_alone_and_the_fifth_is_refused(minicpm):
    def opening(client):
        client.send_units(1)
        while len(client.of("response.output_audio.delta")) < 2:
            client.next()
        audio = b"".join(base64.b64decode(event["delta"]) for event in client.of("response.output_audio.delta"))
        return [event["delta"] for event in client.of("response.output_audio_transcript.delta")], pcm(audio)

    wait_for_sessions(minicpm)
    seeds, alone = (BRIEF, ENDLESS, 13, 14), []
    for seed in seeds:
        with DuplexClient(minicpm, seed, temperature=0.7) as client:
            alone.append(opening(client))
    wait_for_sessions(minicpm)
    clients = [DuplexClient(minicpm, seed, temperature=0.7) for seed in seeds]
    with clients[0], clients[1], clients[2], clients[3], ThreadPoolExecutor(4) as pool:
        with RealtimeClient(minicpm, duplex="1") as fifth:
            error = fifth.created["error"]
        assert (error["code"], error["retryable"]) == ("resource_exhausted", True)
        assert error["message"].endswith("limit=4") and sessions(minicpm) == {"limit": 4, "active": 4}
        for (words, audio), (expected, expected_audio) in zip(pool.map(opening, clients), alone, strict=True):
            assert words == expected and np.abs(audio - expected_audio).max() <= 8
    assert len({audio.tobytes() for _, audio in alone}) == 4 and len({"".join(words) for words, _ in alone}) > 2


def test_barge_in_stops_the_audio_and_the_model_keeps_listening(minicpm):
    with DuplexClient(minicpm, ENDLESS) as client:
        client.send_units(2)
        client.until("response.output_audio.delta")
        client.send("barge_in")
        interrupted = client.done()
        assert (interrupted["status"], interrupted["status_details"]["reason"]) == ("cancelled", "turn_detected")
        sent = len(client.sound(interrupted))
        client.send_units(3)
        client.until("response.listen")
        assert "response_id" not in client.until("response.listen")
        later = client.until("response.output_audio.delta")
        assert later["response_id"] != interrupted["id"] and len(client.sound(interrupted)) == sent


def test_each_response_counts_in_the_request_and_audio_metrics(minicpm):
    names = ("requests_success_total", "audio_ttfp_s_count", "audio_underrun_s_count", "speech_stream_aborted_total")
    names += ("audio_duration_s_sum", "generation_tokens_total")
    before = list(map(minicpm.metric, names))
    with DuplexClient(minicpm) as client:
        client.send_units(2)
        response = client.done()
    with DuplexClient(minicpm, ENDLESS) as interrupted:
        interrupted.first_audio()
    *counts, seconds, tokens = (minicpm.metric(name) - earlier for name, earlier in zip(names, before, strict=True))
    assert counts == [1, 1, 1, 1] and 0 < tokens <= response["usage"]["output_tokens"]
    assert seconds == pytest.approx(len(client.sound(response)) / 48_000, abs=0.01)


def steps_of(server, stage):
    return server.metric("stage_gen_time_s_count", stage=str(stage))


def test_output_tokens_are_all_that_the_thinker_sampled_for_the_turn(minicpm):
    minicpm.wait_idle()
    before = steps_of(minicpm, 0)
    with DuplexClient(minicpm) as client:
        client.send_units(2)
        usage = client.done()["usage"]
    assert usage["output_tokens"] == steps_of(minicpm, 0) - before - 1  # One step reads the instructions.
    assert usage["total_tokens"] == usage["input_tokens"] + usage["output_tokens"]


@pytest.mark.slow
def test_by_default_a_call_outlasts_both_contexts_and_barge_in_spares_it_the_rest_of_a_long_turn(tiny_minicpm_o):
    """The later stages have a process of their own, so the interruption has to cross to it."""
    stages = '{"0": {"max_model_len": 256}, "1": {"max_model_len": 64, "devices": "1"}, "2": {"devices": "1"}}'
    with Server(tiny_minicpm_o, "--dtype", "float32", "--stage-overrides", stages) as server:
        with DuplexClient(server, extra_body={"force_listen_count": 99}) as client:
            client.send_units(25)
            for _ in range(25):
                client.until("response.listen")
        steps = []
        for interrupts in (False, True):
            before = steps_of(server, 1)
            with DuplexClient(server, RESTLESS) as client:
                client.first_audio()
                if interrupts:
                    client.send("barge_in")
                    assert client.done()["status"] == "cancelled"
                    client.send_units(1)
                    while "response_id" in client.until("response.listen"):
                        pass
                else:
                    assert len(client.sound(client.done())) > 5 * 48_000  # 64 positions hold under 3 s.
            steps.append(steps_of(server, 1) - before)
        assert steps[1] < steps[0] / 2 and "Traceback" not in server.log


def test_speech_interrupts_with_server_vad(minicpm):
    if not SPEECH.exists():
        pytest.skip(f"the recording is not at {SPEECH}")
    with (
        wave.open(str(SPEECH)) as file,
        DuplexClient(minicpm, ENDLESS, turn_detection={"type": "server_vad"}) as client,
    ):
        client.first_audio()
        client.speak(file.readframes(file.getframerate() * 3 // 4), sample_rate_hz=file.getframerate())
        assert client.done()["status_details"]["reason"] == "turn_detected"
        assert (
            client.of("input_audio_buffer.speech_started") and client.of("overlap.decision")[0]["action"] == "barge_in"
        )


@pytest.mark.slow
def test_speech_that_is_cut_at_its_limit_leaves_the_response_incomplete(tiny_minicpm_o, tmp_path):
    folder = shutil.copytree(tiny_minicpm_o, tmp_path / "endless")
    for path in folder.glob("*.safetensors"):
        tensors = load(path.read_bytes())
        if (gains := tensors.get("tts.head_code.0.parametrizations.weight.original0")) is not None:
            gains[-1] = 0  # The end code is then never among the likely ones.
            save_file(tensors, path)
    with Server(folder, "--dtype", "float32") as server, DuplexClient(server, RESTLESS) as client:
        client.send_units(1)
        response = client.done()
        assert (response["status"], response["status_details"]["reason"]) == ("incomplete", "max_output_tokens")
        assert client.next()["type"] == "response.listen"


@pytest.mark.slow
def test_turn_that_follows_at_once_does_not_cut_off_the_one_before(tiny_minicpm_o):
    """Only from another process can the thinker get ahead of the talker."""
    overrides, audios = '{"1": {"devices": "1"}, "2": {"devices": "1"}}', []
    with Server(tiny_minicpm_o, "--dtype", "float32", "--stage-overrides", overrides) as server:
        for units in (1, 2):
            with DuplexClient(server, RESTLESS) as client:
                client.send_units(units)
                audios.append(client.sound(client.done()))
                if units == 2:
                    client.until("response.output_audio.delta")
    assert audios[0] == audios[1] and len(audios[0]) > 10 * 48_000


def test_forced_listening_with_frames_and_a_commit_of_half_a_second(minicpm):
    with DuplexClient(minicpm, extra_body={"force_listen_count": 2}, **TEXT_ONLY) as client:
        client.send_units(1, video_frames=[base64.b64encode(solid_image("red")).decode()])
        client.speak(bytes(16_000))
        client.send("input_audio_buffer.commit")
        assert [client.next()["type"], client.next()["type"]] == ["response.listen"] * 2
        client.send_units(4)
        client.until("response.output_text.delta")
        assert not client.of("response.output_audio.delta")


def test_voice_is_cloned_from_ref_audio_or_a_stored_recording(minicpm):
    stored = minicpm.http.post("/v1/audio/voices", files={"audio_sample": RECORDING}, data={"name": "caller"})
    assert stored.status_code == 200, stored.text
    audios = []
    for voice in ({}, {"voice": "caller"}, {"ref_audio": REFERENCE}):
        with DuplexClient(minicpm, temperature=0.7, **voice) as client:
            wrong = client.refusal("session.update", session={"ref_audio": "data:,x"})
            assert (wrong["code"], wrong["param"]) == ("invalid_session_config", "session.ref_audio")
            client.send_units(1)
            client.until("response.output_audio.delta")
            audios.append(client.until("response.output_audio.delta")["delta"])
    minicpm.http.delete("/v1/audio/voices/caller")
    assert audios[0] != audios[1] == audios[2]


def test_session_without_the_query_takes_turns_and_can_clone_a_voice(minicpm):
    audios = []
    with RealtimeClient(minicpm, {"max_output_tokens": 2}) as client:
        for voice in ({}, {"ref_audio": REFERENCE}):
            client.update(**voice)
            audios.append(client.sound(client.ask(conversation="none", input=[])))
    assert all(audios) and audios[0] != audios[1]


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
        with DuplexClient(server) as other:
            other.first_audio()
            full = DuplexClient(server, extra_body={"force_listen_count": 99})
            full.send_units(19)
            error = full.until("error")["error"]
            assert error["code"] == full.next()["reason"] == "context_length_exceeded"
            assert "thinker_window_tokens" in error["message"] and len(full.of("response.listen")) > 10
            with pytest.raises(websockets.ConnectionClosedOK):
                full.next()
            wait_for_sessions(server, 1)
            other.send_units(1)
            while len(other.of("response.output_audio.delta")) < 4:
                assert other.next()["type"] != "error"
            clients = [DuplexClient(server) for _ in range(3)]
            with clients[0], clients[1], clients[2]:
                assert len({client.first_audio() for client in clients}) == 1
                assert server.say("Hi", "alloy") and server.chat("Hi", max_tokens=1).usage.completion_tokens == 1
                assert not server.metric("num_preemptions")
        server.wait_idle()
        server.say("Hi", "alloy")
        assert "Traceback" not in server.log
        lost = DuplexClient(server)
        lost.first_audio()
        server.worker().kill()
        lost.send_units(1)
        error = lost.until("error")["error"]
        assert error["retryable"] and lost.next()["reason"] == error["code"]
        assert lost.of("response.done")[-1]["response"]["status"] == "failed"
