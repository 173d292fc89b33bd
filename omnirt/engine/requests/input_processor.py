"""Validates requests and turns them into stage requests."""

import asyncio
from collections.abc import Awaitable, Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, Protocol, TypeVarTuple

import numpy as np

from omnirt.config.schema import Deployment
from omnirt.engine.model_info import ModelInfo
from omnirt.engine.requests.admission import SHORT_AUDIO_S, AdmissionController, ProcessedInputs
from omnirt.engine.requests.chat_utils import MediaLoader, MessageParam, count_samples, file_size
from omnirt.engine.requests.sampling import resolve_sampling
from omnirt.engine.requests.validation import check_length, context_length_error, error_param
from omnirt.errors import InvalidRequestError
from omnirt.pipelines.base import Pipeline
from omnirt.protocol.inputs import (
    AudioInput,
    ChatInput,
    ChatOptions,
    DuplexConfig,
    DuplexProcessor,
    InlineVoice,
    ReferenceAudio,
    SpeechInput,
    SpeechOptions,
    Task,
    TranscriptionParams,
)
from omnirt.protocol.payload import Payload
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import Append, EndInput, RequestClass, StageRequest, Update
from omnirt.text.speech_cleanup import refuse_ssml, without_emoji

Ts = TypeVarTuple("Ts")

_BATCH_THREADS = 2
_MAX_TOKEN_CHARACTERS = 128  # This bounds the length of a text that is worth tokenizing.
_TASK_FLAGS: dict[Task, str] = {"chat": "--llm", "speech": "--tts", "transcription": "--asr"}


class VoiceResolver(Protocol):
    """What the engine needs to know about voices. `services.voices` implements it."""

    default: str

    async def find(self, name: str) -> str:
        """Return the canonical name of a voice."""

    async def resolve(
        self, voice: str | InlineVoice | ReferenceAudio, transcribed: bool = True
    ) -> str | ReferenceAudio:
        """Return the name of one of the model's own voices, or a decoded recording to clone."""


class InputProcessor:
    """Each `process_` method checks a request, then loads its media, then has the pipeline make its stage requests.

    With its other arguments bound, such a method is the `ProcessFn` that `AdmissionController.admit` calls.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        info: ModelInfo,
        deployment: Deployment,
        duplex_context: int | None,
        media: MediaLoader,
        voices: VoiceResolver,
        admission: AdmissionController,
    ) -> None:
        self._pipeline, self._info, self._deployment = pipeline, info, deployment
        self._duplex_context = duplex_context
        self._media, self._voices, self._admission = media, voices, admission
        self._stage_settings = [deployment.stage(stage) for stage in range(len(pipeline.stages))]
        self._resolve_sampling = partial(resolve_sampling, pipeline.stages, self._stage_settings)
        self._batch_threads = ThreadPoolExecutor(_BATCH_THREADS, "batch")

    def close(self) -> None:
        self._batch_threads.shutdown(wait=False)

    # Chat

    async def process_chat(
        self, messages: Sequence[MessageParam], options: ChatOptions, request_class: RequestClass
    ) -> ProcessedInputs:
        # These checks come first because they fetch nothing.
        sampling = self._chat_sampling(options)
        chat_settings = self._stage_settings[self._info.tasks["chat"]]
        item_limits = self._stage_settings[0].limit_mm_per_prompt | chat_settings.limit_mm_per_prompt
        self._media.check_messages(messages, item_limits, options.use_audio_in_video)
        self._check_text_size(sum(message.count_characters() for message in messages), len(messages))

        chat = await self._make_chat_input(options, sampling)
        chat = replace(chat, messages=await self._media.load_messages(messages, options.use_audio_in_video))
        stage_requests = await self._run_in_thread(request_class, self._pipeline.chat, chat, sampling)
        prompt_tokens = max(request.min_prompt_tokens for request in stage_requests)
        if prompt_tokens > self._chat_context:
            raise context_length_error(f"{prompt_tokens} tokens do not fit in the context of {self._chat_context}")
        return ProcessedInputs(stage_requests, count_samples(chat.messages) / self._info.input_sample_rate)

    async def validate_chat(self, options: ChatOptions) -> ChatInput:
        return await self._make_chat_input(options, self._chat_sampling(options))

    async def render_session_chat(self, chat: ChatInput) -> list[StageRequest]:
        characters = sum(len(part) for message in chat.messages for part in message.parts if isinstance(part, str))
        self._check_text_size(characters, len(chat.messages))
        return await self._run_in_thread(RequestClass.LIVE, self._pipeline.chat, chat, chat.sampling)

    async def open_duplex(self, instructions: str, options: ChatOptions, listen_units: int) -> DuplexProcessor:
        context, settings = self._duplex_context, self._deployment.duplex_session
        assert context is not None
        sampling = self._chat_sampling(options, self._pipeline.duplex_sampling)
        check_length(instructions, _MAX_TOKEN_CHARACTERS * context, "instructions")
        voice = await self._resolve_chat_voice(options)
        config = DuplexConfig(
            instructions, voice, context, listen_units, settings.thinker_window_tokens, bool(settings.talker_rollover)
        )
        return await asyncio.to_thread(self._pipeline.duplex, config, sampling)

    @property
    def _chat_context(self) -> int:
        return self._info.stages[self._info.tasks["chat"]].max_model_len

    def _chat_sampling(
        self, options: ChatOptions, model_defaults: Sequence[Mapping[str, Any]] = ()
    ) -> list[SamplingParams]:
        stage = self._require_task("chat")
        if options.voice is not None:
            self._require_task("speech", "modalities")
        return self._resolve_sampling(stage, options.sampling, options.stage_sampling, model_defaults)

    def _check_text_size(self, characters: int, messages: int) -> None:
        """Reject a conversation that cannot fit, before any time goes into tokenizing it."""
        limit = self._chat_context
        if characters > _MAX_TOKEN_CHARACTERS * limit or messages > limit:
            raise context_length_error(f"{characters} characters in {messages} messages do not fit in {limit} tokens")

    async def _make_chat_input(self, options: ChatOptions, sampling: list[SamplingParams]) -> ChatInput:
        return ChatInput(
            [],
            await self._resolve_chat_voice(options),
            options.language,
            options.template_arguments,
            options.tools,
            options.json_schema,
            options.reasoning_effort,
            options.normalize,
            sampling,
        )

    async def _resolve_chat_voice(self, options: ChatOptions) -> str | ReferenceAudio | None:
        if options.voice is None:
            return None
        if isinstance(options.voice, InlineVoice):  # Its errors name its own fields.
            return await self._voices.resolve(options.voice)
        with error_param(options.voice_param):
            return await self._voices.resolve(options.voice)

    # Speech

    async def process_speech(self, text: str, options: SpeechOptions, request_class: RequestClass) -> ProcessedInputs:
        stage = self._require_task("speech")
        check_length(text, self._deployment.limits.max_speech_characters, "input")
        refuse_ssml(text, "input")
        if not self._info.normalizes_text:
            text = without_emoji(text)
        if not text.strip():
            raise InvalidRequestError("there is no text to speak", "input")
        params = {
            "seed": options.seed,
            "max_tokens": options.max_tokens if self._info.speech_is_autoregressive else None,
        }
        sampling = self._resolve_sampling(stage, {name: value for name, value in params.items() if value is not None})
        speech = await self._make_speech_input(text, options)
        return ProcessedInputs(await self._run_in_thread(request_class, self._pipeline.speak, speech, sampling))

    async def validate_speech(self, options: SpeechOptions) -> SpeechOptions:
        self._require_task("speech")
        speech = await self._make_speech_input("", options)
        return options if isinstance(options.voice, str) else replace(options, voice=speech.voice)

    async def _make_speech_input(self, text: str, options: SpeechOptions) -> SpeechInput:
        instructions = (options.instructions or "").strip() if self._info.takes_instructions else ""
        check_length(instructions, self._deployment.limits.max_instruction_characters, "instructions")
        voice = await self._voices.resolve(options.voice, transcribed=not (instructions or options.timbre_only))
        return SpeechInput(text, voice, instructions or None, options.normalize)

    # Transcription

    async def process_transcription(
        self,
        audio: bytes | Path | AudioInput,
        params: TranscriptionParams,
        request_sampling: Mapping[str, Any],
        request_class: RequestClass,
    ) -> ProcessedInputs:
        sampling = self._resolve_sampling(self._require_task("transcription"), request_sampling)
        if not isinstance(audio, AudioInput):
            with error_param("file"):
                audio = await self._load_recording(audio)
        seconds = len(audio.samples) / self._info.input_sample_rate
        if seconds > SHORT_AUDIO_S and request_class is not RequestClass.LIVE:
            request_class = RequestClass.BATCH  # A small file can hold long audio.
        stage_requests = await self._run_in_thread(request_class, self._pipeline.transcribe, audio, params, sampling)
        return ProcessedInputs(stage_requests, seconds)

    def validate_transcription(self, params: TranscriptionParams) -> None:
        sampling = self._resolve_sampling(self._require_task("transcription"), {})
        self._pipeline.transcribe(AudioInput(np.zeros(1, np.float32)), params, sampling)

    async def _load_recording(self, file: bytes | Path) -> AudioInput:
        size, limit = file_size(file), self._deployment.limits.max_recording_bytes
        if size > limit:
            cause = f"the file has {size} bytes, and the limit is {limit} (limits.max_recording_bytes)"
            raise InvalidRequestError(cause, code="too_large")
        check_duration = self._admission.check_audio_capacity if self._admission.holds_audio else None
        return await self._media.load_audio(file, check_duration=check_duration)

    # Diffusion

    async def process_diffusion(
        self, task: Task, prepare_inputs: Callable[[], Awaitable[Payload]], seed: int, request_class: RequestClass
    ) -> ProcessedInputs:
        """The diffusion service has validated the request already."""
        updates: list[Update] = [Append(payload=await prepare_inputs()), EndInput()]
        sampling = SamplingParams(seed=seed % 2**64)
        return ProcessedInputs([StageRequest(self._info.tasks[task], sampling, updates, emits=True)])

    async def _run_in_thread(
        self, request_class: RequestClass, make_requests: Callable[[*Ts], list[StageRequest]], *arguments: *Ts
    ) -> list[StageRequest]:
        """Bulk requests have their own threads, so that no other request queues behind their prompts."""
        threads = self._batch_threads if request_class > RequestClass.INTERACTIVE else None
        return await asyncio.get_running_loop().run_in_executor(threads, make_requests, *arguments)

    def _require_task(self, task: Task, param: str = "model") -> int:
        """Return the main stage of `task`, or reject the request with a hint on how to serve it."""
        info = self._info
        if task in info.tasks:
            return info.tasks[task]
        if not info.end_to_end:
            cause = f"{info.name} is served without a {task} model; add one with {_TASK_FLAGS[task]}"
        else:  # Only --asr can add a stage to such a model.
            cause = f"{info.name} does {' and '.join(info.tasks)}, but no {task}; "
            if task == "transcription" and "chat" in info.tasks and "audio" in info.inputs:
                cause += "send the audio to /v1/chat/completions and ask for its words, or add a model with --asr"
            else:
                cause += f"start another server with a {task} model"
        raise InvalidRequestError(cause, param, "unsupported")
