"""The asynchronous Python API."""

import asyncio
import logging
import os
from collections.abc import AsyncGenerator, Mapping, Sequence
from contextlib import aclosing
from dataclasses import replace
from pathlib import Path
from typing import Any, Literal, Self, get_args

from omnirt.engine.outputs import (
    Events,
    Picture,
    Reply,
    Speech,
    Transcript,
    Video,
    to_picture,
    to_reply,
    to_speech,
    to_transcript,
)
from omnirt.engine.planning.deployment import require_sources, resolve_deployment
from omnirt.engine.requests.chat_utils import Conversation
from omnirt.engine.requests.sampling import Sampling
from omnirt.engine.requests.validation import validate
from omnirt.errors import EngineError, InvalidRequestError
from omnirt.media.fetch import UrlPolicy
from omnirt.platforms.discovery import load_platform
from omnirt.protocol.diffusion import Attachment
from omnirt.protocol.inputs import ChatOptions, InlineVoice, ReasoningEffort, SpeechOptions, TranscriptionParams
from omnirt.protocol.outputs import AudioChunk, TextDelta
from omnirt.services.diffusion import ImageGenerationRequest, VideoGenerationRequest
from omnirt.services.runtime import Runtime

logger = logging.getLogger(__name__)

Messages = Sequence[Mapping[str, Any]]
PathLike = str | os.PathLike[str]
References = Sequence[bytes | PathLike] | bytes | PathLike
Timestamps = Literal["none", "segment", "word"]


class AsyncOmni:
    """Runs a model in worker processes, without a server. Use it with `async with`, from one event loop."""

    def __init__(
        self,
        model: PathLike | None = None,
        *,
        asr: PathLike | None = None,
        llm: PathLike | None = None,
        tts: PathLike | None = None,
        llm_engine: str | None = None,
        device: str = "auto",
        dtype: str | None = None,
        deploy_config: PathLike | None = None,
        allowed_local_media_path: PathLike | None = None,
        allow_private_media_urls: bool = False,
        data_dir: PathLike | None = None,
    ) -> None:
        name, asr, llm, tts, config, root = (
            None if path is None else os.fspath(path)
            for path in (model, asr, llm, tts, deploy_config, allowed_local_media_path)
        )
        self._platform = load_platform(device)
        overrides = {"dtype": dtype, "cascade": {"asr": asr, "llm": llm, "tts": tts}}
        self._deployment, sources = resolve_deployment(
            name, config, self._platform.name, overrides, llm_engine=llm_engine
        )
        self._sources = require_sources(self._deployment, sources)
        self._policy = UrlPolicy(allow_private_media_urls, Path(root) if root else None)
        self._data_dir = None if data_dir is None else Path(data_dir).absolute()
        self._running: Runtime | None = None
        for line in self._deployment.ignored_keys:
            logger.warning("ignored: %s", line)

    async def __aenter__(self) -> Self:
        if self._running is None:
            runtime = await asyncio.to_thread(
                Runtime, self._sources, self._deployment, self._platform, policy=self._policy, data_dir=self._data_dir
            )
            await asyncio.to_thread(runtime.download)
            await runtime.start()
            self._running = runtime
        return self

    async def __aexit__(self, *exception: object) -> None:
        runtime, self._running = self._running, None
        if runtime is not None:
            await runtime.aclose()

    def voices(self) -> list[str]:
        """The model's own voices and the stored ones, with the default first."""
        library = self._runtime.voices
        return library.names(library.stored())

    async def chat(
        self,
        messages: Messages,
        *,
        voice: str | None = None,
        sampling: Sampling | None = None,
        reasoning_effort: ReasoningEffort | None = None,
        normalize: bool = True,
    ) -> Reply:
        """Answer messages in OpenAI's format. With a `voice`, the reply is also spoken."""
        options = ChatOptions(voice=voice, reasoning_effort=reasoning_effort, normalize=normalize)
        return to_reply([event async for event in self._chat(messages, sampling, options)], voice is not None)

    async def chat_stream(
        self,
        messages: Messages,
        *,
        voice: str | None = None,
        sampling: Sampling | None = None,
        reasoning_effort: ReasoningEffort | None = None,
        normalize: bool = True,
    ) -> AsyncGenerator[str | Speech | Reply, None]:
        """Yield text and speech as they are generated, then the whole reply. Closing the stream aborts the request."""
        received = []
        options = ChatOptions(voice=voice, streamed=True, reasoning_effort=reasoning_effort, normalize=normalize)
        async with aclosing(self._chat(messages, sampling, options)) as events:
            async for event in events:
                received.append(event)
                if isinstance(event, TextDelta) and event.text:
                    yield event.text
                elif isinstance(event, AudioChunk):
                    yield to_speech([event])
        yield to_reply(received, voice is not None)

    async def speak(
        self,
        text: str,
        *,
        voice: str = "default",
        seed: int | None = None,
        ref_audio: bytes | PathLike | None = None,
        ref_text: str | None = None,
        instructions: str | None = None,
        x_vector_only_mode: bool = False,
        normalize: bool = True,
    ) -> Speech:
        """Synthesize speech. `ref_audio`, a media file's content or path, is a voice to clone in place of `voice`."""
        if ref_audio is None and ref_text is not None:
            raise InvalidRequestError("it is the transcript of ref_audio; give that too", "ref_text")
        if instructions and not self._runtime.engine.info.takes_instructions:
            logger.warning("ignored: instructions, which this pipeline does not take")
        speaker = voice if ref_audio is None else InlineVoice(await _read_file(ref_audio), ref_text)
        options = SpeechOptions(speaker, instructions, x_vector_only_mode, seed, normalize=normalize)
        return to_speech([event async for event in self._runtime.engine.speak(text, options)])

    async def transcribe(
        self,
        audio: bytes | PathLike,
        *,
        language: str | None = None,
        prompt: str | None = None,
        translate: bool = False,
        timestamps: Timestamps = "none",
        languages: Sequence[str] = (),
    ) -> Transcript:
        """Transcribe or translate `audio`, which is a media file's content or path."""
        if timestamps not in ("none", "segment", "word"):
            raise InvalidRequestError(f"{timestamps!r} is none of 'none', 'segment' and 'word'", "timestamps")
        options = TranscriptionParams(language, prompt, translate, timestamps, tuple(languages))
        events = self._runtime.engine.transcribe(await asyncio.to_thread(_path_or_content, audio), options, {})
        return to_transcript([event async for event in events])

    async def generate_image(self, prompt: str, **options: Any) -> Picture:
        """Generate an image. `options` are fields of /v1/images/generations, such as `size` and `seed`."""
        request = validate(ImageGenerationRequest, {"prompt": prompt, **options})
        diffusion = self._runtime.diffusion
        validated = await diffusion.validate("image", request.to_params())
        seed = diffusion.seed(request.seed)
        return to_picture([event async for event in diffusion.generate(validated, seed)], seed)

    async def generate_video(self, prompt: str, *, references: References = (), **options: Any) -> Video:
        """Generate a video. `references` are media files' contents or paths; `options` are fields of /v1/videos."""
        request = validate(VideoGenerationRequest, {"prompt": prompt, **options})
        videos = self._runtime.videos
        files = [references] if isinstance(references, bytes | str | os.PathLike) else references
        attachments = []
        async with videos.reserve() as reservation:
            for index, file in enumerate(files):
                param = f"references[{index}]"
                attachments.append(Attachment(await reservation.new_reference(param, await _read_file(file)), param))
            return await videos.generate(reservation, request.to_params(attachments), request.seed)

    @property
    def _runtime(self) -> Runtime:
        if self._running is None:
            raise EngineError("the pipeline is not running; use it inside `with` or `async with`")
        return self._running

    def _chat(self, messages: Messages, sampling: Sampling | None, options: ChatOptions) -> Events:
        efforts = get_args(ReasoningEffort)
        if options.reasoning_effort not in (None, *efforts):
            raise InvalidRequestError(f"it must be one of {', '.join(efforts)}", "reasoning_effort")
        options = replace(options, sampling=validate(Sampling, sampling or {}).explicit_values())
        return self._runtime.engine.chat(validate(Conversation, {"messages": messages}).messages, options)


def _path_or_content(file: bytes | PathLike) -> bytes | Path:
    """Return a regular file's path, so that the decoder can stream it from disk, and the content of anything else."""
    if isinstance(file, bytes):
        return file
    with Path(file).open("rb") as stream:
        path = Path(file).resolve()
        return path if path.is_file() and path.stat().st_size else stream.read()


async def _read_file(file: bytes | PathLike) -> bytes:
    return file if isinstance(file, bytes) else await asyncio.to_thread(Path(file).read_bytes)
