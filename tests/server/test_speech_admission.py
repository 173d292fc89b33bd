"""Admission of live speech. A frozen worker ends no stream and reports no cost, so admission is deterministic."""

import asyncio
from contextlib import asynccontextmanager, contextmanager

import openai
import pytest

from tests.support.realtime_client import RealtimeClient
from tests.support.server import JOHN, PIPER, Server
from tests.support.speech import audio, configure, opened, utter

WORD, FAST = "Yes.", 4
MAX_STREAMS = 100  # At that speed they would need a voice that is over 400 times as fast as real time.


@pytest.fixture(scope="module")
def server(tiny_model, tmp_path_factory):
    (config := tmp_path_factory.mktemp("admission") / "deploy.yaml").write_text("limits: {max_speech_wait_s: 0.01}")
    with Server("--llm", tiny_model, "--tts", PIPER, "--deploy-config", config) as server:
        yield server
        server.wait_idle()
        assert "Traceback" not in server.log


@pytest.fixture(scope="module")
def measured(server):
    """The server learns a stream's cost only from what follows its first audio."""
    server.say("The river runs past the old mill, and on to the sea. " * 4, response_format="pcm")
    return server


@contextmanager
def frozen(server):
    (worker := server.worker()).suspend()
    try:
        yield
    finally:
        worker.resume()


def client_of(server):
    return openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)


async def stream_word(client, response_format="pcm", stream_format="audio"):
    fields = {"input": WORD, "voice": JOHN, "response_format": response_format, "stream_format": stream_format}
    return (await client.audio.speech.create(model="any", **fields, speed=FAST, extra_body={"seed": 1})).content


@asynccontextmanager
async def saturated(server):
    """Yield a client and the first rejection. Afterwards, every admitted stream must get all of its audio."""
    async with client_of(server) as client:
        alone, streams = await stream_word(client), []
        with frozen(server):
            while not (ended := [stream for stream in streams if stream.done()]):
                if len(streams) < MAX_STREAMS:
                    streams.append(asyncio.create_task(stream_word(client)))
                await asyncio.sleep(0.005)
            yield client, ended[0].exception()
        results = await asyncio.gather(*streams, return_exceptions=True)
        assert {result for result in results if not isinstance(result, openai.RateLimitError)} == {alone}
        assert await stream_word(client) == alone


async def test_cold_server_does_not_overbook_streams(server):
    """It comes first, while nothing has been measured."""
    async with saturated(server) as (_, refusal):
        assert "as many audio streams as it can in real time (1)" in refusal.message


@pytest.mark.parametrize("response_format", [openai.omit, "pcm"])
async def test_plain_speech_requests_queue_and_are_never_refused(measured, response_format):
    async with client_of(measured) as client:
        async with saturated(measured):
            plain = asyncio.gather(*(stream_word(client, response_format, openai.omit) for _ in range(20)))
            await asyncio.wait([plain], timeout=0.5)  # Far longer than a stream may wait here.
        assert len(set(await plain)) == 1


async def test_stream_that_cannot_be_played_in_time_gets_429_and_a_whole_file_does_not(measured):
    async with saturated(measured) as (client, refusal):
        assert isinstance(refusal, openai.RateLimitError) and "as many audio streams as it can" in refusal.message
        assert refusal.code == "resource_exhausted" and refusal.response.headers["Retry-After"]
        file = measured.client.audio.speech.create
        whole = asyncio.create_task(asyncio.to_thread(file, model="any", input=WORD, voice=JOHN, response_format="wav"))
        with pytest.raises(openai.RateLimitError):
            await stream_word(client)
    assert (await whole).content.startswith(b"RIFF")


async def test_session_is_never_refused_a_turn(measured):
    with RealtimeClient(measured, {"audio": {"output": {"speed": FAST}}, "max_output_tokens": 4}) as caller:
        caller.write("Hello")
        async with saturated(measured):
            caller.connection.response.create()
            caller.until("response.created")
            await asyncio.sleep(0.2)  # Far longer than a stream may wait here.
        assert caller.done()["status"] in ("completed", "incomplete")


async def test_speech_socket_that_was_refused_a_sentence_does_not_jump_the_queue_with_the_next(measured):
    with opened(measured) as socket:
        configure(socket, voice=JOHN, speed=FAST, stream_audio=True, split_granularity="sentence")
        async with saturated(measured):
            refused = await asyncio.to_thread(utter, socket, "It is a fine day. The sun is out.")
        assert [event["error"]["code"] for event in refused if event["type"] == "error"] == ["resource_exhausted"] * 2
        assert audio(utter(socket, WORD))
