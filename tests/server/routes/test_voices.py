"""Stored and inline voices on a tiny CosyVoice3, whose seeded audio depends on the recording and its transcript."""

import base64
import json
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import httpx
import numpy as np
import openai
import pytest
from websockets.sync.client import connect

from omnirt.cli.serve import _example_command
from omnirt.services.voices.store import VoiceStore
from tests.support.realtime_client import MANUAL, RealtimeClient, wait_for_sessions
from tests.support.server import LINDA, Server, wav, words

VOICES, SPEECH = "/v1/audio/voices", "/v1/audio/speech"
LETTER = 67  # a token of the tiny chat model
SHORT = {"input": "Good morning to you.", "seed": 1, "max_new_tokens": 4, "response_format": "pcm"}


def hum(pitch, seconds=1.0, level=0.3, rate=16000):
    time = np.arange(round(seconds * rate)) / rate
    return wav(level * np.sin(2 * np.pi * pitch * time * (1 + time / 4)), rate)


def url(data):
    return f"data:audio/wav;base64,{base64.b64encode(data).decode()}"


LOW, HIGH = hum(120), hum(900)
INLINE = {"ref_audio": url(LOW), "ref_text": "Low."}


def upload(server, name, data=LOW, ref_text="Low.", **fields):
    return server.http.post(VOICES, data={"name": name, "ref_text": ref_text, **fields}, files={"audio_sample": data})


def request(server, **fields):
    return server.http.post(SPEECH, json=SHORT | fields)


def synthesize(server, **fields):
    response = request(server, **fields)
    assert response.status_code == 200 and response.content, response.text
    return response.content


def refused(response, param, cause, status=400):
    error = response.json()["error"]
    return (response.status_code, error["param"]) == (status, param) and cause in error["message"]


@pytest.fixture
def server(cosy):
    def clear():
        for voice in cosy.http.get(VOICES).json()["voices"]:
            cosy.client.audio.voices.delete(voice)

    clear()
    yield cosy
    clear()


@pytest.fixture(scope="module")
def low(cosy):
    return synthesize(cosy, **INLINE)


def test_official_client_stores_uses_replaces_and_deletes_a_voice(server, low):
    voices, name = server.client.audio.voices, "../Zoë / 声?#%"
    voice = voices.create(name=name, consent="cons_1", audio_sample=LOW, extra_body={"ref_text": "Low."})
    assert type(voice).model_validate(voice.model_dump()).id == voice.name == name and voice.success
    shown = {"name": name, "created_at": voice.created_at, "ref_text": "Low.", "file_size": len(LOW)}
    assert voice.voice == shown | {"consent": "cons_1", "speaker_description": None}
    assert server.http.get(VOICES).json() == {"voices": [name], "uploaded_voices": [voice.voice]}
    spoken = server.client.audio.speech.create(model="any", input="", voice={"id": name.upper()}, extra_body=SHORT)
    assert spoken.content == low
    upload(server, name, HIGH)
    assert synthesize(server, voice=name) == synthesize(server, ref_audio=url(HIGH), ref_text="Low.") != low
    deleted = voices.delete(name.lower())
    assert type(deleted).model_validate(deleted.model_dump()).deleted and deleted.id == name
    assert refused(request(server, voice=name), "voice", "no voice is named")
    with pytest.raises(openai.NotFoundError):
        voices.delete(name)


def test_each_way_of_cloning_is_its_own_and_the_same_for_a_stored_voice(server, low):
    upload(server, "low")
    heard = {low, synthesize(server, **INLINE | {"ref_text": "Other words."})}
    for way in ({"instructions": "Whisper."}, {"instructions": "Shout."}, {"x_vector_only_mode": True}):
        heard.add(inline := synthesize(server, ref_audio=url(LOW), **way))
        assert synthesize(server, voice="low", **way) == inline
    assert (
        len(heard) == 5 and synthesize(server, references=[{"audio_path": url(LOW), "text": "\ufeffLow.\r\n"}]) == low
    )


def test_ignored_fields_are_named(server, cascade):
    assert "x-omnirt-ignored" not in request(server, **INLINE).headers
    response = request(server, **INLINE, voice="alloy", instructions="Whisper.", task_type="Base")
    assert response.headers["x-omnirt-ignored"] == "voice, ref_text, task_type"
    response = request(cascade, input="Hi.", ref_text="Hi.", x_vector_only_mode=True, instructions="x" * 501)
    assert response.headers["x-omnirt-ignored"] == "ref_text, x_vector_only_mode, instructions, max_new_tokens"


def test_missing_transcript_is_transcribed_once_for_each_content(server, cascade):
    clip = cascade.say(text := "It is a fine day.", LINDA)
    heard = server.log.count("transcription request finished")
    with ThreadPoolExecutor(3) as pool:
        list(pool.map(lambda _: synthesize(server, ref_audio=url(clip)), range(3)))
    voice = server.client.audio.voices.create(name="linda", consent="yes", audio_sample=clip).voice
    assert words(voice["ref_text"]) == words(text)
    assert synthesize(server, ref_audio=url(clip)) == synthesize(server, voice="linda")
    assert server.log.count("transcription request finished") == heard + 1


BAD_RECORDINGS = {
    "short": (hum(200, 0.999), "lasts 0.99 s; a voice needs 1 to 30 s"),
    "long": (hum(200, 30.1, rate=4000), "30.1 s and the limit is 30 s"),
    "silent": (hum(200, level=0.0005), "silent"),
    "constant": (wav(np.full(24000, 0.5)), "silent"),
    "no audio": (b"%PDF-1.7 " * 50, "audio"),
    "empty": (b"", "empty"),
}


@pytest.mark.parametrize(("data", "cause"), BAD_RECORDINGS.values(), ids=BAD_RECORDINGS)
def test_bad_recording_is_refused_by_its_field_and_replaces_nothing(server, data, cause):
    kept = upload(server, "a").json()["voice"]
    assert refused(request(server, ref_audio=url(data), stream_format="sse"), "ref_audio", cause)
    assert refused(request(server, references=[{"audio_path": url(data)}]), "references[0].audio_path", cause)
    assert refused(upload(server, "a", data), "audio_sample", cause)
    assert server.http.get(VOICES).json()["uploaded_voices"] == [kept]


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({}, "voice", "there is no default voice"),
        ({"voice": "nova"}, "voice", "there is no default voice"),
        ({"voice": "../../secret"}, "voice", "no voice is named"),
        ({"ref_audio": "file:///voice.wav"}, "ref_audio", "--allowed-local-media-path"),
        ({"ref_audio": "voice.wav"}, "ref_audio", "must begin with"),
        (INLINE | {"ref_text": "a" * 4097}, "ref_text", "limit of 4096"),
        (INLINE | {"instructions": "a" * 501}, "instructions", "limit of 500"),
        (INLINE | {"references": [{"audio_path": url(LOW)}]}, "references", "either"),
        ({"references": [{"audio_path": "data:,"}] * 2}, "references", "at most 1"),
        (INLINE | {"speaker_embedding": [0.0]}, "speaker_embedding", "cannot clone"),
        (INLINE | {"max_new_tokens": 0}, "max_new_tokens", "greater than 0"),
    ],
)
def test_bad_speech_request(server, fields, param, cause):
    assert refused(request(server, **fields), param, cause)


def test_url_policy_holds_for_a_recording(server):
    assert refused(request(server, ref_audio=f"{server.url}/health"), "ref_audio", "--allow-private-media-urls")


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"name": ""}, "name", "required"),
        ({"name": " "}, "name", "1 to 128"),
        ({"name": "a" * 129}, "name", "1 to 128"),
        ({"name": "a\0b"}, "name", "U+0000"),
        ({"name": ".."}, "name", "could not be deleted"),
        ({"name": "Default"}, "name", "--voice"),
        ({"ref_text": "Low.".encode("utf-16")}, "ref_text", "UTF-8"),
        ({"ref_text": "声7" * 2000}, "ref_text", "tokens"),
        ({"consent": "a" * 1025}, "consent", "1024"),
        ({"type": "prompt"}, "type", "audio_sample"),
    ],
)
def test_bad_upload(server, fields, param, cause):
    assert refused(upload(server, **{"name": "a"} | fields), param, cause)
    assert server.http.get(VOICES).json()["voices"] == []


def test_upload_needs_a_file_within_the_limit_and_a_model_that_clones(server, cascade):
    assert refused(upload(server, "a", bytes(10 * 2**20 + 1)), "audio_sample", "limit is 10485760", 413)
    assert refused(server.http.post(VOICES, json={"name": "a"}), "audio_sample", "multipart")
    assert refused(upload(cascade, "a"), "audio_sample", "cannot clone")
    assert refused(cascade.http.delete(f"{VOICES}/a"), "voice", "cannot clone")
    upload(server, "a")
    assert "a" not in cascade.http.get(VOICES).json()["voices"]


def test_stock_name_may_be_stored_and_a_near_name_is_suggested(server, low):
    upload(server, "Alloy")
    assert synthesize(server, voice="alloy") == low
    assert refused(request(server, voice="nova"), "voice", "no default")
    assert refused(request(server, voice="aloy"), "voice", "did you mean Alloy?")


def test_changes_to_the_folder_show_at_once_and_its_faults_are_named(server, cosy_data, low):
    upload(server, "a")
    store = VoiceStore(cosy_data)
    (path,) = store.folder.glob("*.voice")
    whole = path.read_bytes()
    path.write_bytes(whole[:-1])
    assert refused(request(server, voice="a"), "voice", "is damaged") and f"{path} is damaged" in server.log
    listing = server.http.get(VOICES).json()
    assert listing["voices"] == listing["uploaded_voices"] == []
    assert [(voice["id"], voice["name"]) for voice in listing["damaged_voices"]] == [(path.name, "a")]
    upload(server, "a").raise_for_status()
    assert synthesize(server, voice="a") == low
    path.write_bytes(b"")
    assert server.http.delete(f"{VOICES}/{path.name}").json()["deleted"] and not path.exists()
    path.write_bytes(whole)
    (lock := store.folder / ".lock").unlink(missing_ok=True)
    lock.mkdir()
    try:
        assert refused(upload(server, "b"), None, "cannot be written: Is a directory", 507)
        assert synthesize(server, voice="a") == low
    finally:
        lock.rmdir()
    store.delete("a")
    assert refused(request(server, voice="a"), "voice", "no voice is named")


def test_speech_that_a_limit_cut_never_ends_as_if_whole(server, cascade, low):
    assert request(server, **INLINE).headers["x-omnirt-finish-reason"] == "length"
    assert request(cascade, input="Hi.", response_format="wav").headers["x-omnirt-finish-reason"] == "stop"
    for served, fields, reason in ((server, INLINE, "length"), (cascade, {"input": "Hi."}, "stop")):
        last = request(served, **fields, stream_format="sse").text.split("data: ")[-1]
        assert json.loads(last).items() >= {"type": "speech.audio.done", "finish_reason": reason}.items()
    received = bytearray()
    with (
        server.http.stream("POST", SPEECH, json=SHORT | INLINE | {"stream_format": "audio"}) as response,
        pytest.raises(httpx.RemoteProtocolError),
    ):
        for piece in response.iter_raw():
            received += piece
    assert received == low


@pytest.mark.parametrize("stream_audio", [False, True])
def test_socket_clones_and_follows_a_stored_voice(server, low, stream_audio):
    def configure(**fields):
        settings = {name: value for name, value in SHORT.items() if name != "input"}
        socket.send(json.dumps({"type": "session.config", "stream_audio": stream_audio, **settings, **fields}))

    def utter():
        socket.send(json.dumps({"type": "input.text", "text": SHORT["input"]}))
        socket.send('{"type": "input.done"}')
        events, audio = {}, b""
        while "session.done" not in events:
            if isinstance(message := socket.recv(60), bytes):
                audio += message
            else:
                events[json.loads(message)["type"]] = json.loads(message)
        return audio, events

    upload(server, "a", HIGH)
    with connect(f"ws{server.url.removeprefix('http')}{SPEECH}/stream", proxy=None) as socket:
        configure(ref_audio=url(hum(200, 0.5)))
        assert json.loads(socket.recv(60))["error"]["param"] == "ref_audio"
        configure(**INLINE, language="en")
        audio, events = utter()
        assert (audio, events["audio.start"]["ignored"]) == (low, ["language"])
        assert (events["audio.done"]["finish_reason"], events["audio.done"]["error"]) == ("length", False)
        configure(voice="A")
        assert utter()[0] != low
        upload(server, "a")
        assert utter()[0] == low
        server.client.audio.voices.delete("a")
        _, events = utter()
        assert (events["error"]["error"]["param"], events["audio.done"]["finish_reason"]) == ("voice", "error")


def test_chat_speaks_in_a_stored_voice_and_counts_each_stage_truly(server):
    def ask(voice, **options):
        stages = {"sampling_params_list": [{}, {}, {"max_tokens": 5, "min_tokens": 5}]}
        spoken = {"modalities": ["audio"], "audio": {"voice": voice, "format": "pcm16"}, "extra_body": stages}
        return server.chat("Hello", **spoken, **written, **options)

    def counted():
        names = ("stage_prompt_tokens_total", "stage_generation_tokens_total")
        return np.array([server.metric(name, stage=stage) for name in names for stage in "12"])

    written = {"max_tokens": 3, "logit_bias": {LETTER: 100}}
    upload(server, "low"), upload(server, "high", HIGH)
    before = counted()
    reply = ask("LOW")
    audio = base64.b64decode(reply.choices[0].message.audio.data)
    llm, talker, _ = (stage["usage"] for stage in reply.metrics["stages"])
    assert llm["generated_tokens"] == reply.usage.completion_tokens == 3
    assert (counted() - before).tolist() == [llm["prompt_tokens"], talker["prompt_tokens"], 3, 5]
    assert talker["generated_tokens"] == 5 == len(audio) / (2 * 960)
    assert all(use["computed_tokens"] + use["cached_tokens"] >= use["prompt_tokens"] > 0 for use in (llm, talker))
    assert llm["prompt_tokens"] == server.chat("Hello", **written).usage.prompt_tokens
    *_, last = ask("low", stream=True, stream_options={"include_usage": True})
    assert [stage["usage"]["generated_tokens"] for stage in last.metrics["stages"][:2]] == [3, 5]
    assert ask("high").choices[0].message.audio.data != reply.choices[0].message.audio.data
    with pytest.raises(openai.BadRequestError, match=r"audio\.voice: no voice is named"):
        ask("nobody")


def test_session_speaks_in_a_stored_voice_and_needs_none_to_write(server):
    upload(server, "a")
    with RealtimeClient(server, MANUAL | {"output_modalities": ["text"], "max_output_tokens": 3}) as caller:
        assert caller.ask("Hello")["status"] == "incomplete"
        spoken = {"type": "realtime", "output_modalities": ["audio"]}
        assert caller.refusal("session.update", session=spoken)["param"] == "session.audio.output.voice"
        caller.update(output_modalities=["audio"], audio={"output": {"voice": "A"}})
        first = caller.sound(caller.ask("Hello", conversation="none", input=[]))
        assert first == caller.sound(caller.ask(conversation="none", input=[])) != b""
        upload(server, "a", HIGH)
        assert caller.sound(caller.ask(conversation="none", input=[])) not in (first, b"")
    wait_for_sessions(server)


def run_example(command, folder):
    (folder / "speech.wav").write_bytes(hum(120, 1.0, rate=96000))  # Its base64 is too long for an argument.
    subprocess.run(["sh", "-c", command.replace("curl", "curl -sS --noproxy '*'", 1)], cwd=folder, check=True)
    return (folder / "hello.wav").read_bytes()


def test_example_for_a_server_without_a_voice_works(server, tmp_path):
    hello = run_example(_example_command(server.url, ["speech"], has_voice=False, has_key=False), tmp_path)
    assert hello.startswith(b"RIFF") and len(hello) > 44


@pytest.mark.slow
def test_two_servers_share_a_folder_that_outlasts_their_kill(tiny_cosyvoice3, tmp_path, low):
    data = tmp_path / "data"
    flags = [tiny_cosyvoice3, "--data-dir", data, "--voice", "Mine", "--allowed-local-media-path", tmp_path]
    flags += ["--dtype", "float32"]
    with Server(*flags) as first, Server(*flags, "--allow-private-media-urls") as second:
        assert run_example(first.log.partition("Try: ")[2].splitlines()[0], tmp_path).startswith(b"RIFF")
        assert "'Mine' is not stored" in first.log and refused(request(first), "voice", "'Mine' is not stored")
        assert refused(upload(first, "mine", ref_text=""), "ref_text", "--asr") and not data.exists()
        (tmp_path / "low.wav").write_bytes(LOW)
        assert synthesize(first, ref_audio=(tmp_path / "low.wav").as_uri(), ref_text="Low.") == low
        with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=tmp_path)) as files:
            Thread(target=files.handle_request, daemon=True).start()
            assert synthesize(second, ref_audio=f"http://127.0.0.1:{files.server_port}/low.wav", ref_text="Low.") == low
        upload(first, "mine", HIGH), upload(first, "another")
        assert synthesize(second) != low
        upload(second, "MINE")
        assert synthesize(first, voice="nova") == low
        for server in (first, second):
            server.process.kill()
    with Server(*flags) as third:
        assert third.http.get(VOICES).json()["voices"] == ["MINE", "another"] and synthesize(third) == low
        assert "base64" not in (example := third.log.partition("Try: ")[2].splitlines()[0])
        assert run_example(example, tmp_path).startswith(b"RIFF")
