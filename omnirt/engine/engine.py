"""From what callers ask for to routes through the workers. The server and the Python API both stand on this."""

import asyncio
import logging
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import numpy as np

from omnirt import scratch
from omnirt.config.schema import INIT_TIMEOUT_S, Deployment
from omnirt.device.platform import Platform
from omnirt.engine.observability.metrics import Metrics
from omnirt.engine.outputs import Events
from omnirt.engine.planning.memory import make_plan
from omnirt.engine.planning.placement import Replica
from omnirt.engine.planning.sessions import slots
from omnirt.engine.requests.admission import SHORT_AUDIO_S, AdmissionController, AdmissionRequest, RequestPlan, Size
from omnirt.engine.requests.chat_utils import MediaLoader, MessageParam, error_param, file_size
from omnirt.engine.requests.sampling import resolve_sampling
from omnirt.engine.requests.stream import RequestManager
from omnirt.engine.requests.validation import check_length, too_long
from omnirt.engine.workers.executor import Executor
from omnirt.engine.workers.launch import process_specs
from omnirt.engine.workers.pool import WorkerPool
from omnirt.engine.workers.process import Processes
from omnirt.errors import InvalidRequestError
from omnirt.media.fetch import UrlPolicy
from omnirt.pipelines.base import DuplexProcessor
from omnirt.pipelines.cascade import CascadePipeline
from omnirt.pipelines.registry import Sources, open_pipeline
from omnirt.protocol.inputs import (
    AudioInput,
    ChatInput,
    ChatMessage,
    DuplexConfig,
    ReasoningEffort,
    ReferenceAudio,
    SpeechInput,
    Task,
    Tools,
    TranscriptionParams,
)
from omnirt.protocol.stage import RequestClass, SamplingParams, Segment, StageRequest
from omnirt.protocol.worker import StageLoaded
from omnirt.services.diffusion import DiffusionService
from omnirt.services.videos.service import VideoService
from omnirt.services.voices.library import DEFAULT, InlineVoice, VoiceLibrary
from omnirt.services.voices.recordings import Recordings
from omnirt.text.markup import refuse_ssml, without_emoji
from omnirt.worker.sockets import new_secret

logger = logging.getLogger(__name__)

T = TypeVar("T")

# The most that a short request asks for. A chat that is beyond the first two may still turn out short.
_SHORT_PROMPT_CHARACTERS, _SHORT_ANSWER_TOKENS, _LONG_ANSWER_TOKENS = 1000, 32, 256
_SHORT_SPEECH_CHARACTERS, _SHORT_FILE_BYTES = 200, 4 * 2**20
_BATCH_THREADS = 2
_LONGEST_TOKEN = 128  # characters; it bounds the text that is worth tokenising
_FLAGS: dict[Task, str] = {"chat": "--llm", "speech": "--tts", "transcription": "--asr"}


@dataclass(frozen=True, slots=True)
class ChatOptions:
    sampling: Mapping[str, Any] = field(default_factory=dict)
    stage_sampling: Sequence[Mapping[str, Any]] = ()
    voice: str | InlineVoice | ReferenceAudio | None = None  # None asks for text alone
    language: str | None = None
    template_arguments: Mapping[str, Any] = field(default_factory=dict)
    hear_videos: bool = False
    streamed: bool = False
    voice_param: str = "voice"
    tools: Tools | None = None
    json_schema: Mapping[str, Any] | None = None
    reasoning_effort: ReasoningEffort | None = None
    normalize: bool = True


@dataclass(frozen=True, slots=True)
class SpeechOptions:
    voice: str | InlineVoice | ReferenceAudio = DEFAULT
    instructions: str | None = None
    timbre_only: bool = False  # Clone without the recording's words, as for speaking another language.
    seed: int | None = None
    max_tokens: int | None = None
    normalize: bool = True


class Engine:
    def __init__(
        self,
        sources: Sources,
        deployment: Deployment,
        platform: Platform,
        *,
        policy: UrlPolicy,
        name: str | None = None,
        data_dir: Path | None = None,
        init_timeout_s: float = INIT_TIMEOUT_S,
        progress: Callable[[str], None] = logger.info,
        early: Processes | None = None,
    ) -> None:
        """Reads configs and plans memory. Weights are fetched by `download` and loaded by `start`."""
        scratch.sweep()
        self.deployment = deployment
        self.pipeline = open_pipeline(sources)
        self.media = MediaLoader(self.pipeline, deployment.limits, policy)
        recordings = Recordings(self.pipeline, self.media.decoder, self._hear)
        self.library = VoiceLibrary(self.pipeline, recordings, deployment.limits, policy, data_dir, sources.voice)
        self._executor = executor = _open_executor(deployment, platform, init_timeout_s, progress, early)
        try:
            self.plan = plan = make_plan(self.pipeline, deployment, platform, executor.place)
            for spec in self.pipeline.stages:
                spec.check_installed(platform)
        except BaseException:
            executor.close()
            raise
        self.name = name or self.pipeline.name
        self.metrics = Metrics(self.name, plan.placement.workers)
        self._progress = progress
        self._settings = [deployment.stage(stage.stage_id) for stage in plan.stages]
        secret = new_secret() if executor.ip else None
        jobs = [
            process_specs(worker, plan, deployment, sources, platform.name, secret) for worker in plan.placement.workers
        ]
        self.worker_pool = WorkerPool(plan.placement, executor, jobs, init_timeout_s, self.metrics, self._loaded)
        tasks = dict[str, int](self.pipeline.tasks.items())
        widths = {task: slots(deployment, stage) for task, stage in tasks.items()}
        self.admission = AdmissionController(
            deployment.limits, plan.sessions.count, widths, self.worker_pool, self.metrics
        )
        names = [stage.name for stage in plan.stages]
        self.requests = RequestManager(
            self.admission, self.worker_pool, self.metrics, names, tasks, deployment.restart_wait_s
        )
        self._batch_threads = ThreadPoolExecutor(_BATCH_THREADS, "batch")
        self.diffusion = DiffusionService(self.name, plan, deployment, self.requests)
        worker_up = partial(
            self.worker_pool.recovered, [len(plan.stages) - 1], init_timeout_s + deployment.restart_wait_s
        )
        self.videos = VideoService(
            self.diffusion, worker_up, self.name, deployment.limits, policy, data_dir, self.metrics
        )

    @property
    def problem(self) -> str | None:
        """Why some kind of request cannot be served now."""
        return self.worker_pool.problem

    def download(self) -> None:
        try:
            for spec in self.plan.placement.specs:
                spec.download()
        except BaseException:
            self._executor.close()
            raise

    async def start(self) -> None:
        """Returns once every stage is warm. `download` comes first."""
        self._progress("Loading")
        starting = [self.worker_pool.start(), self.media.start(), asyncio.to_thread(self.pipeline.warm_up)]
        tasks = [asyncio.create_task(work) for work in (*starting, asyncio.to_thread(self.library.report))]
        try:
            await asyncio.gather(*tasks)
        except BaseException:
            for task in tasks:
                task.cancel()
            await asyncio.wait(tasks)
            await self.aclose()
            raise

    async def aclose(self) -> None:
        await self.videos.aclose()
        await self.worker_pool.aclose()
        self._executor.close()
        await self.media.aclose()
        self._batch_threads.shutdown(wait=False)

    def voices(self) -> list[str]:
        """The model's own and the stored ones, the default first. It reads the disk."""
        return self.library.names(self.library.stored())

    async def find_voice(self, name: str) -> str:
        """Which of `voices` a caller means by `name`."""
        return await self.library.find(name)

    def chat(self, messages: Sequence[MessageParam], options: ChatOptions) -> Events:
        async def planner(request_class: RequestClass) -> RequestPlan:
            stage = self.check_chat(options)
            if isinstance(options.voice, str):
                with error_param(options.voice_param):
                    await self.find_voice(options.voice)
            caps = self._settings[0].limit_mm_per_prompt | self._settings[stage].limit_mm_per_prompt
            turns = await self.media.turns(messages, caps, options.hear_videos)
            stage_requests = await self.plan_chat(turns, options, request_class)
            limit = self.plan.stages[stage].scheduler_config.max_model_len
            if (length := max(hop.min_prompt_tokens for hop in stage_requests)) > limit:
                raise too_long(f"{length} tokens do not fit in the context of {limit}")
            samples = sum(len(part.samples) for turn in turns for part in turn.parts if isinstance(part, AudioInput))
            return RequestPlan(stage_requests, samples / self.pipeline.input_rate)

        speed, most = (
            1.0 if options.streamed and options.voice is not None else None,
            options.sampling.get("max_tokens"),
        )
        size = _chat_size(messages, most, options.streamed)
        demand = AdmissionRequest("chat", size, streamed=options.streamed, playback_speed=speed, amount=most)
        return self.requests.run(demand, planner)

    def check_chat(self, options: ChatOptions) -> int:
        """Refuse what cannot be answered, before any media or voice is read. It returns the stage that answers."""
        stage = self._stage_for("chat", "model")
        if options.voice is not None:
            self._stage_for("speech", "modalities")
        self._sampling(stage, options.sampling, options.stage_sampling)
        return stage

    async def plan_chat(
        self, turns: list[ChatMessage], options: ChatOptions, request_class: RequestClass = RequestClass.LIVE
    ) -> list[StageRequest]:
        """Its prompt may be longer than the context, though not by much."""
        stage = self.pipeline.tasks["chat"]
        limit = self.plan.stages[stage].scheduler_config.max_model_len
        characters = sum(len(part) for turn in turns for part in turn.parts if isinstance(part, str))
        if characters > _LONGEST_TOKEN * limit or len(turns) > limit:
            raise too_long(f"{characters} characters in {len(turns)} messages do not fit in {limit} tokens")
        voice = await self._voice(options)
        chat = ChatInput(
            turns,
            voice,
            options.language,
            options.template_arguments,
            options.tools,
            options.json_schema,
            options.reasoning_effort,
            options.normalize,
        )
        sampling = self._sampling(stage, options.sampling, options.stage_sampling)
        return await self._off_loop(request_class, partial(self.pipeline.chat, chat, sampling))

    async def duplex(self, instructions: str, options: ChatOptions, listens: int = 0) -> DuplexProcessor:
        stage, policies = self.check_chat(options), self.deployment.duplex_session
        context = self.plan.sessions.context
        assert context is not None
        check_length(instructions, _LONGEST_TOKEN * context, "instructions")
        voice, window = await self._voice(options), policies.thinker_window_tokens
        opening = DuplexConfig(instructions, voice, context, listens, window, bool(policies.talker_rollover))
        sampling = self._sampling(stage, options.sampling, own=self.pipeline.duplex_sampling)
        return await asyncio.to_thread(self.pipeline.duplex, opening, sampling)

    async def _voice(self, options: ChatOptions) -> str | ReferenceAudio | None:
        if isinstance(options.voice, InlineVoice):  # Its errors name its own fields.
            return await self.library.resolve(options.voice)
        with error_param(options.voice_param):
            return None if options.voice is None else await self.library.resolve(options.voice)

    def speak(
        self,
        text: str,
        options: SpeechOptions,
        streamed: bool = False,
        playback_speed: float | None = None,
        continues: bool = False,
        may_queue: bool = False,
    ) -> Events:
        """`AdmissionRequest` explains the last four."""

        async def planner(request_class: RequestClass) -> RequestPlan:
            stage = self._stage_for("speech", "model")
            check_length(text, self.deployment.limits.max_speech_characters, "input")
            refuse_ssml(text, "input")
            if not (words := text if self.pipeline.normalizes else without_emoji(text)).strip():
                raise InvalidRequestError("there is no text to speak", "input")
            given = {"seed": options.seed, "max_tokens": options.max_tokens if self.speaks_in_tokens else None}
            sampling = self._sampling(stage, {name: value for name, value in given.items() if value is not None})
            utterance = await self._utterance(words, options)
            return RequestPlan(await self._off_loop(request_class, partial(self.pipeline.speak, utterance, sampling)))

        size: Size = "short" if len(text) <= _SHORT_SPEECH_CHARACTERS else "long"
        demand = AdmissionRequest(
            "speech", size, False, streamed, playback_speed, continues, may_queue, amount=len(text)
        )
        return self.requests.run(demand, planner)

    async def check_speech(self, options: SpeechOptions) -> SpeechOptions:
        """For many texts. A recording that they bring is read now, and a name is looked up again for each."""
        self._stage_for("speech", "model")
        voice = (await self._utterance("", options)).voice
        return options if isinstance(options.voice, str) else replace(options, voice=voice)

    async def voice_language(self, options: SpeechOptions) -> str | None:
        named = isinstance(voice := options.voice, str) and await self.find_voice(voice)
        return self.pipeline.voice_language(named) if named else None

    @property
    def can_reason(self) -> bool:
        return any(spec.can_reason() for spec in self.pipeline.stages)

    @property
    def speaks_in_tokens(self) -> bool:
        stage = self.pipeline.tasks.get("speech")
        return stage is not None and self.pipeline.stages[stage].kv_shape is not None

    async def _utterance(self, text: str, options: SpeechOptions) -> SpeechInput:
        instructions = (options.instructions or "").strip() if self.pipeline.takes_instructions else ""
        check_length(instructions, self.deployment.limits.max_instruction_characters, "instructions")
        voice = await self.library.resolve(options.voice, transcribed=not (instructions or options.timbre_only))
        return SpeechInput(text, voice, instructions or None, options.normalize)

    def transcribe(
        self,
        data: bytes | Path | AudioInput,
        options: TranscriptionParams,
        sampling: Mapping[str, Any],
        streamed: bool = False,
        live: bool = False,
        accepted: bool = False,
    ) -> Events:
        """`AdmissionRequest` explains the last three."""

        async def planner(request_class: RequestClass) -> RequestPlan:
            resolved = self._sampling(self._stage_for("transcription", "model"), sampling)
            with error_param("file"):
                if amount and amount > (most := self.deployment.limits.max_recording_bytes):
                    cause = f"the file has {amount} bytes, and the limit is {most} (limits.max_recording_bytes)"
                    raise InvalidRequestError(cause, code="too_large")
                check_room = self.admission.check_audio_room if self.admission.holds_audio else None
                sound = data if isinstance(data, AudioInput) else await self.media.sound(data, check_room=check_room)
            seconds = len(sound.samples) / self.pipeline.input_rate
            request_class = RequestClass.BATCH if seconds > SHORT_AUDIO_S and not live else request_class
            stage_requests = await self._off_loop(
                request_class, partial(self.pipeline.transcribe, sound, options, resolved)
            )
            return RequestPlan(stage_requests, seconds)

        # A small file of long audio becomes batch work once it is decoded.
        amount = None if isinstance(data, AudioInput) else file_size(data)
        size: Size = "long" if (amount or 0) > _SHORT_FILE_BYTES else "short"
        demand = AdmissionRequest("transcription", size, live, streamed, accepted=accepted, amount=amount)
        return self.requests.run(demand, planner)

    async def _hear(self, recording: bytes) -> str:
        events = self.transcribe(recording, TranscriptionParams(), {"seed": 0}, accepted=True)
        return "".join([event.text async for event in events if isinstance(event, Segment)]).strip()

    def check_transcription(self, options: TranscriptionParams) -> None:
        sampling = self._sampling(self._stage_for("transcription", "model"), {})
        self.pipeline.transcribe(AudioInput(np.zeros(1, np.float32)), options, sampling)

    async def _off_loop(self, request_class: RequestClass, work: Callable[[], T]) -> T:
        """Batch work has threads of its own, so that nothing else queues behind its prompts."""
        threads = self._batch_threads if request_class > RequestClass.INTERACTIVE else None
        return await asyncio.get_running_loop().run_in_executor(threads, work)

    def _stage_for(self, task: Task, param: str) -> int:
        if task in self.pipeline.tasks:
            return self.pipeline.tasks[task]
        if isinstance(self.pipeline, CascadePipeline):
            cause = f"{self.name} is served without a {task} model; add one with {_FLAGS[task]}"
        else:  # It is whole, and only --asr adds a stage to it.
            cause = f"{self.name} does {' and '.join(self.pipeline.tasks)}, but no {task}; "
            if task == "transcription" and "chat" in self.pipeline.tasks and "audio" in self.pipeline.inputs:
                cause += "send the audio to /v1/chat/completions and ask for its words, or add a model with --asr"
            else:
                cause += f"start another server with a {task} model"
        raise InvalidRequestError(cause, param, "unsupported")

    def _sampling(
        self,
        answering: int,
        given: Mapping[str, Any],
        per_stage: Sequence[Mapping[str, Any]] = (),
        own: Sequence[Mapping[str, Any]] = (),
    ) -> list[SamplingParams]:
        if len(per_stage) > len(self._settings):
            raise InvalidRequestError(f"this pipeline has {len(self._settings)} stages", "sampling_params_list")
        resolved = []
        for stage, (spec, settings) in enumerate(zip(self.pipeline.stages, self._settings, strict=True)):
            asked = {name: value for name, value in given.items() if stage == answering or name == "seed"}
            asked.update(per_stage[stage] if per_stage[stage:] else {})
            resolved.append(resolve_sampling(spec, settings, asked, own[stage] if own[stage:] else None))
        return resolved

    def _loaded(self, replica: Replica, loaded: StageLoaded) -> None:
        stage = self.plan.stages[loaded.stage]
        which = f" (replica {replica.index})" if self._settings[loaded.stage].num_replicas > 1 else ""
        how = f" ({loaded.kernels})" if loaded.kernels else ""
        self._progress(f"Loaded {stage.name} {stage.model}{which} in {loaded.seconds:.1f} s{how}")


def _chat_size(messages: Sequence[MessageParam], max_tokens: int | None, streamed: bool) -> Size:
    if max_tokens and max_tokens > _LONG_ANSWER_TOKENS and not streamed:
        return "long"
    texts = [message.content or "" for message in messages]
    brief = all(isinstance(text, str) for text in texts) and sum(map(len, texts)) <= _SHORT_PROMPT_CHARACTERS
    return "short" if brief and max_tokens and max_tokens <= _SHORT_ANSWER_TOKENS else "unknown"


def _open_executor(
    deployment: Deployment,
    platform: Platform,
    timeout_s: float,
    progress: Callable[[str], None],
    early: Processes | None,
) -> Executor:
    if deployment.executor == "local":
        return Executor(platform, early)
    from omnirt.engine.workers.ray_executor import RayExecutor

    return RayExecutor(platform, timeout_s, progress)
