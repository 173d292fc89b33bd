"""Input processing, on an engine whose workers are never started."""

from unittest.mock import AsyncMock, Mock

import pytest

from omnirt.config.schema import Deployment
from omnirt.engine.requests.chat_utils import Conversation
from omnirt.errors import InvalidRequestError
from omnirt.media.fetch import UrlPolicy
from omnirt.pipelines.builder import ModelSources
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.inputs import ChatOptions, InlineVoice
from omnirt.protocol.stage import RequestClass
from omnirt.services.runtime import Runtime
from tests.support.server import url_part

IMAGE_MESSAGE = {"role": "user", "content": [url_part("image", b"never decoded")]}


@pytest.fixture
async def runtime(tiny_qwen3_omni, tmp_path):
    sources, platform = ModelSources(str(tiny_qwen3_omni)), load_platform("cpu")
    runtime = Runtime(sources, Deployment(), platform, policy=UrlPolicy(), data_dir=tmp_path)
    yield runtime
    await runtime.aclose()


async def process(runtime, messages, options):
    messages = Conversation(messages=messages).messages
    return await runtime.engine._inputs.process_chat(messages, options, RequestClass.INTERACTIVE)


@pytest.mark.parametrize(
    ("last_message", "options", "param"),
    [
        ({"role": "assistant"}, {}, "messages[1].content"),
        ({"role": "assistant"}, {"voice": InlineVoice("data:,")}, "messages[1].content"),
        ({"role": "tool", "content": "4", "tool_call_id": "unknown"}, {}, "messages[1].tool_call_id"),
        ({"role": "user", "content": "a" * 2**24}, {}, "messages"),
        ({"role": "user", "content": "Hi"}, {"sampling": {"temperature": 101}}, "temperature"),
        ({"role": "user", "content": "Hi"}, {"voice": "nobody", "voice_param": "speaker"}, "speaker"),
    ],
)
async def test_bad_chat_is_rejected_before_any_media_is_fetched(runtime, monkeypatch, last_message, options, param):
    monkeypatch.setattr("omnirt.engine.requests.chat_utils.fetch", fetch := AsyncMock())
    with pytest.raises(InvalidRequestError) as raised:
        await process(runtime, [IMAGE_MESSAGE, last_message], ChatOptions(**options))
    assert raised.value.param == param
    fetch.assert_not_called()


async def test_chat_resolves_its_voice_and_its_sampling_once(runtime):
    inputs = runtime.engine._inputs
    runtime.voices.find = AsyncMock(wraps=runtime.voices.find)
    inputs._resolve_sampling = Mock(wraps=inputs._resolve_sampling)
    plan = await process(runtime, [{"role": "user", "content": "Hi"}], ChatOptions({"seed": 7}, voice="default"))
    assert [request.sampling.seed for request in plan.stage_requests] == [7, 7, 7]
    assert runtime.voices.find.await_count == inputs._resolve_sampling.call_count == 1
