"""What is speech, in which language, and when; on whisper-base, through the official client."""

import base64
import math
import re
import shutil
import subprocess
import wave
from functools import cache
from pathlib import Path

import numpy as np
import openai
import psutil
import pytest

from omnirt.media.audio import decode_audio
from omnirt.media.encode import resample
from omnirt.media.protocol import DecodeAudio
from tests.support.paths import DATA
from tests.support.server import JOHN, LINDA, WHISPER_TINY, Server, audio_part, wav, word_errors, words

RATE, MIB = 16000, 2**20
CLIPS = DATA / "whisper"
RINGING_THEN_SPANISH, CLICKS = (
    (CLIPS / f"{name}.flac").read_bytes() for name in ("ringing-then-spanish", "key-clicks")
)
PROMPT = "Notes on Grafana, Postgres and the Marlowe cluster."
FIRST, SECOND = "The village gave him a new coat and a basket of apples.", "One night a storm broke the window."
TEXT = "It is a fine day. We shall walk to the river."
SPANISH = "Buenos días a todos. Mañana vamos a visitar el museo de la ciudad."

needs_espeak = pytest.mark.skipif(not shutil.which("espeak-ng"), reason="espeak-ng is not installed")


def samples_of(data):
    return decode_audio(data, DecodeAudio(RATE, 60))


def espeak(text, voice):
    return samples_of(subprocess.check_output(["espeak-ng", "-v", voice, "-s", "150", "--stdout", text]))


def silence(seconds):
    return np.zeros(int(seconds * RATE))


def ringing():
    time = np.arange(2 * RATE) / RATE
    return np.tile(np.r_[0.1 * (np.sin(2 * np.pi * 440 * time) + np.sin(2 * np.pi * 480 * time)), silence(2)], 2)


def music(seconds):
    time = np.arange(RATE // 2) / RATE
    pitches = 220 * 2 ** (np.random.default_rng(1).choice([0, 2, 4, 5, 7, 9, 11], 2 * seconds) / 12)
    notes = [sum(np.sin(2 * np.pi * k * pitch * time) / k for k in range(1, 7)) for pitch in pitches]
    return np.concatenate([0.15 * note * np.exp(-3 * time) for note in notes])


def joined(*pieces):
    return wav(np.concatenate(pieces), RATE)


@pytest.fixture(scope="module")
def spoken(cascade):
    return cache(lambda text, voice=LINDA: samples_of(cascade.say(text, voice)))


@pytest.mark.parametrize("sound", [CLICKS, joined(ringing()), joined(music(6))], ids=["clicks", "ringing", "music"])
def test_audio_that_is_not_speech_gives_no_text_and_no_language(cascade, sound):
    result = cascade.hear(sound, prompt=PROMPT)
    assert (result.text, result.languages) == ("", [])
    assert cascade.hear(sound, language="en", response_format="srt") == ""
    assert cascade.client.audio.translations.create(model="any", file=("clip", sound)).text == ""


def test_clicks_add_nothing_to_a_chat(cascade):
    def prompt_tokens(*parts):
        return cascade.chat([{"type": "text", "text": "Hi"}, *parts], max_tokens=1).usage.prompt_tokens

    assert prompt_tokens(audio_part(CLICKS)) == prompt_tokens(audio_part(joined(silence(1))))


def test_clicks_in_a_realtime_turn_give_no_text(cascade, spoken):
    def transcript(samples):
        pcm = (resample(samples, RATE, 24000).clip(-1, 1) * 32767).astype("<i2").tobytes()
        call.input_audio_buffer.append(audio=base64.b64encode(pcm).decode())
        call.input_audio_buffer.commit()
        event = next(event for event in call if event.type.endswith(("error", ".failed", "transcription.completed")))
        return event.transcript

    heard = {"turn_detection": None, "transcription": {"prompt": PROMPT, "languages": ["en", "de"]}}
    with cascade.client.realtime.connect(model="any") as call:
        call.session.update(session={"type": "transcription", "audio": {"input": heard}})
        assert transcript(samples_of(CLICKS)) == ""
        assert words(transcript(np.r_[samples_of(CLICKS), spoken(SECOND)])) == words(SECOND)
        assert words(transcript(spoken("Yes.", JOHN))) == ["yes"]


@pytest.mark.parametrize("prompt", [openai.omit, PROMPT], ids=["plain", "prompted"])
def test_ringing_sets_no_language(cascade, prompt):
    result = cascade.hear(RINGING_THEN_SPANISH, response_format="verbose_json", prompt=prompt)
    assert result.language == "spanish" and result.segments[0].start == pytest.approx(12, abs=0.3)
    assert words(result.text)[:4] == words(SPANISH)[:4] and words(result.text)[-3:] == ["cerca", "del", "río"]


def test_segments_and_words_end_with_their_speech(cascade, spoken):
    first, second = spoken(FIRST), spoken(SECOND)
    pieces = [music(4), first, silence(2.5), second, samples_of(CLICKS), music(3)]
    edges = np.cumsum([len(piece) for piece in pieces]) / RATE
    result = cascade.hear(joined(*pieces), response_format="verbose_json", timestamp_granularities=["word"])
    assert words(result.text) == words(f"{FIRST} {SECOND}")
    assert [time for each in result.segments for time in (each.start, each.end)] == pytest.approx(edges[:4], abs=0.35)
    assert all(word.end <= edges[1] + 0.2 or edges[2] - 0.2 <= word.start < edges[3] for word in result.words)


@needs_espeak
def test_each_stretch_is_written_in_its_own_language(cascade, spoken):
    clip = joined(spoken(FIRST), silence(0.3), espeak(SPANISH, "es"), spoken(SECOND))
    for options in ({}, {"languages": ["en", "es", "de"]}):
        result = cascade.hear(clip, **options)
        assert [language.code for language in result.languages] == ["en", "es"]
        heard = " ".join(words(result.text))
        assert re.fullmatch(f"{' '.join(words(FIRST))} buenos días a todos .* {' '.join(words(SECOND))}", heard)


@needs_espeak
def test_languages_bound_the_choice(cascade):
    (language,) = cascade.hear(joined(espeak("Buenos días a todos.", "es")), languages=["it", "pt-BR"]).languages
    assert language.code in ("it", "pt")


@needs_espeak
def test_whispering_is_heard_alone_and_after_a_loud_voice(cascade, spoken):
    whispered = 0.3 * espeak("Please close the door.", "en+whisper")
    assert "close the door" in cascade.hear(joined(whispered), prompt=PROMPT).text
    assert "close the door" in cascade.hear(joined(spoken(SECOND), silence(4), whispered)).text


def test_faint_speech_and_a_word_in_a_room_are_heard(cascade, spoken):
    assert words(cascade.hear(joined(0.004 * spoken(SECOND))).text) == words(SECOND)
    word = np.r_[silence(2), 0.05 * spoken("Yes.", JOHN), silence(2)]
    assert words(cascade.hear(joined(word + np.random.default_rng(0).normal(0, 0.001, len(word)))).text) == ["yes"]


def test_subtitles_of_a_long_sentence_are_short_and_in_time(cascade, spoken):
    text = (
        "The old lighthouse keeper climbed the stairs every evening with a heavy can of oil and a clean cloth for the "
        "glass because from the top he could see the fishing boats coming home across the water before the storm"
    )
    speech = spoken(text)
    srt = cascade.hear(joined(silence(3), speech, silence(5)), response_format="srt")
    cues = re.findall(r"00:00:([\d,]+) --> 00:00:([\d,]+)\n(.+?)\n\n", srt, re.DOTALL)
    times = [float(time.replace(",", ".")) for cue in cues for time in cue[:2]]
    assert times == sorted(times) and max(np.diff(times)) <= 7
    assert [times[0], times[-1]] == pytest.approx([3, 3 + len(speech) / RATE], abs=0.35)
    assert all(re.fullmatch(".{1,42}(\n.{1,42})?", cue[2]) for cue in cues)
    assert word_errors(text, " ".join(cue[2] for cue in cues)) < 0.1


def test_logprobs_spell_the_text_whole_and_streamed(cascade, spoken):
    clip = joined(spoken(FIRST), silence(4), spoken(SECOND))
    result = cascade.hear(clip, include=["logprobs"])
    assert "".join(entry.token for entry in result.logprobs) == result.text
    assert all(0.05 < math.exp(entry.logprob) <= 1 for entry in result.logprobs)
    assert len({entry.logprob for entry in result.logprobs}) > 10
    *deltas, done = cascade.hear(clip, include=["logprobs"], stream=True)
    assert len(deltas) == 2 and [language.code for language in done.languages] == ["en"]
    for text, entries in [(done.text, done.logprobs), *((delta.delta, delta.logprobs) for delta in deltas)]:
        assert b"".join(bytes(entry.bytes) for entry in entries) == text.encode()
    assert cascade.hear(CLICKS).logprobs is None


@pytest.mark.parametrize(
    ("fields", "param", "cause"),
    [
        ({"languages[]": ["en", "elvish"]}, "languages", "'elvish'"),
        ({"languages[]": "en", "language": "en"}, "languages", "not both"),
        ({"include[]": "speakers"}, "include[0]", "'logprobs'"),
        ({"include[]": "logprobs", "response_format": "srt"}, "include", "use json"),
        ({"prompt": "你好".encode("gbk")}, "prompt", "not UTF-8"),
    ],
)
def test_bad_field_is_named(cascade, fields, param, cause):
    response = cascade.http.post("/v1/audio/transcriptions", data=fields, files={"file": CLICKS})
    error = response.json()["error"]
    assert (response.status_code, error["param"]) == (400, param) and cause in error["message"]


@pytest.mark.parametrize("encoding", ["utf-16", "utf-16-be", "gbk", "cp932"])
def test_json_in_another_encoding_is_refused(cascade, encoding):
    response = cascade.http.post("/v1/audio/speech", content='{"input": "好天"}'.encode(encoding))
    assert response.status_code == 400 and "UTF-8" in response.json()["error"]["message"]


def test_413_names_the_limit_and_its_key(cascade):
    def refusal(response):
        assert response.status_code == 413
        return response.json()["error"]["message"]

    message = {"role": "user", "content": [audio_part(bytes(33 * MIB))]}
    assert "33554432 bytes (limits.max_media_bytes)" in refusal(
        cascade.http.post("/v1/chat/completions", json={"messages": [message]})
    )
    assert "67108864 bytes (limits.max_request_bytes)" in refusal(
        cascade.http.post("/v1/chat/completions", content=bytes(65 * MIB))
    )
    assert "limit of 1048576 bytes" in refusal(
        cascade.http.post("/v1/audio/transcriptions", data={"prompt": "a" * 2 * MIB}, files={"file": CLICKS})
    )


def test_large_recording_goes_by_way_of_the_disk(spoken, tmp_path):
    """Its 147 MiB are 100 s long, so that what is decoded is small beside them."""

    def peak():
        processes = [front := psutil.Process(server.process.pid), *front.children()]
        statuses = [Path(f"/proc/{each.pid}/status").read_text() for each in processes if each != server.worker()]
        return max(int(re.search(r"VmHWM:\s*(\d+)", status)[1]) for status in statuses) * 1024

    with wave.open(str(path := tmp_path / "large.wav"), "wb") as file:
        file.setparams((2, 2, 24 * RATE, 0, "NONE", ""))
        file.writeframes(bytes(98 * 24 * RATE * 4))
        file.writeframes((spoken(SECOND) * 32767).astype("<i2").repeat(2 * 24).tobytes())
    (config := tmp_path / "deploy.yaml").write_text(f"limits: {{max_recording_bytes: {160 * MIB}}}")
    with Server("--asr", WHISPER_TINY, "--deploy-config", config) as server:
        server.hear(CLICKS)
        before = peak()
        with path.open("rb") as file:
            *_, done = server.hear(file, stream=True)
        assert words(done.text) == words(SECOND) and peak() - before < 60 * MIB
        with path.open("r+b") as file, pytest.raises(openai.APIStatusError) as refusal:
            file.truncate(161 * MIB)
            server.hear(file)
        assert refusal.value.status_code == 413
        assert "167772160 bytes (limits.max_recording_bytes)" in refusal.value.message


@pytest.fixture(scope="module")
def clip(cascade):
    return cascade.say(TEXT, LINDA)


def test_verbose_transcript_has_language_duration_and_segments(cascade, clip):
    result = cascade.hear(clip, response_format="verbose_json")
    type(result).model_validate(result.model_dump())
    assert (result.language, result.duration) == ("english", pytest.approx((len(clip) - 44) / 48000, abs=0.01))
    assert words("".join(segment.text for segment in result.segments)) == words(result.text) == words(TEXT)
    assert result.segments[0].start == 0 and result.segments[-1].end == pytest.approx(result.duration, abs=0.6)


def test_plain_transcript_formats(cascade, clip):
    assert cascade.hear(clip, response_format="text") == cascade.hear(clip).text + "\n"
    srt, vtt = (cascade.hear(clip, response_format=name) for name in ("srt", "vtt"))
    assert re.fullmatch(r"(\d\n00:00:0\d,\d{3} --> 00:00:0\d,\d{3}\n(.+\n){1,2}\n)+", srt)
    assert re.fullmatch(r"WEBVTT\n\n(00:00:0\d\.\d{3} --> 00:00:0\d\.\d{3}\n(.+\n){1,2}\n)+", vtt)


def test_streamed_transcript_adds_up(cascade, clip):
    *deltas, done = cascade.hear(clip, stream=True)
    assert done.type == "transcript.text.done"
    assert "".join(delta.delta for delta in deltas) == done.text == cascade.hear(clip).text


def test_prompt_steers_the_spelling(cascade):
    clip = cascade.say("Please call Kathryn tomorrow.", LINDA)
    for name in ("Kathryn", "Catherine"):
        assert name in cascade.hear(clip, prompt=f"I met {name}. {name} is a friend.").text
