"""What a deployment holds. Every default and every limit of omnirt is written here and nowhere else."""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationInfo, field_validator, model_validator

from omnirt.config.ignored_keys import Finder, IgnoredKey
from omnirt.config.values import (
    Count,
    Devices,
    DType,
    Integer,
    Name,
    OneOrMore,
    Positive,
    PositiveReal,
    Real,
    Share,
    Table,
    Text,
)
from omnirt.errors import ConfigError

MIB = 2**20
INIT_TIMEOUT_S = 600.0
STALL_TIMEOUT_S = 120.0
# A diffusion stage gains nothing from more requests at once, and one of its steps can take minutes.
DIFFUSION_DEFAULTS = {"max_num_seqs": 1, "stall_timeout_s": 1800.0}
DIFFUSION_ONLY = (
    *("ulysses_degree", "ring_degree", "vae_patch_parallel_size", "text_encoder_tp_size", "vae_use_tiling"),
    *("enable_layerwise_offload", "adaln_precompute", "cache_backend", "task_type"),
)
_ENGINES_OWN = ("quantization", "tensor_parallel_size")
_MOST_RANKS = 256
_Degree = Annotated[Positive, Field(le=_MOST_RANKS)]


class _Section(BaseModel):
    """A mapping in a deploy file. Unknown keys are kept to be named or refused, and null restores a default."""

    model_config = ConfigDict(frozen=True, extra="allow")
    null_is_a_value: ClassVar[tuple[str, ...]] = ()

    @model_validator(mode="before")
    @classmethod
    def _clear_nulls(cls, given: object) -> object:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None or key in cls.null_is_a_value}


class Cascade(_Section):
    """The models of a speech-to-text, language, text-to-speech pipeline; any may be left out."""

    asr: Name | None = None
    llm: Name | None = None
    tts: Name | None = None
    voice: Name | None = None


class Limits(_Section):
    """What one request may ask for, and how many may be in the server at once."""

    max_request_bytes: Positive = 64 * MIB
    max_media_bytes: Positive = 32 * MIB
    max_recording_bytes: Positive = 2048 * MIB  # An hour of 48 kHz stereo WAV in floats has 1,318 MiB.
    max_queued_recording_bytes: Positive = 4096 * MIB
    max_media_items: Positive = 16
    max_audio_seconds: PositiveReal = 3600.0
    max_image_pixels: Positive = 110_000_000
    max_request_pixels: Positive = 250_000_000
    max_video_seconds: PositiveReal = 600.0
    max_video_frames: Positive = 8
    video_fps: PositiveReal = 1.0
    max_speech_characters: Positive = 4096
    max_instruction_characters: Positive = 500
    max_voice_bytes: Positive = 10 * MIB
    max_voices: Positive = 1000
    max_queued_requests: Positive = 1024  # running or waiting, sessions' aside
    max_queued_audio_seconds: PositiveReal = 14400.0
    max_speech_wait_s: PositiveReal = 30.0  # of a live stream, for room to be played in time
    max_prompt_characters: Positive = 32_000  # of a picture or a video
    max_reference_bytes: Positive = 64 * MIB
    max_video_request_bytes: Positive = 512 * MIB  # MiniMax-H3's twelve references may come to 420 MiB
    max_queued_videos: Positive = 32
    max_queued_reference_bytes: Positive = 4096 * MIB
    max_stored_videos: Positive = 4096
    max_stored_video_bytes: Positive = 16384 * MIB
    stored_video_ttl_s: PositiveReal = 86400.0
    media_timeout_s: PositiveReal = 60.0
    reference_timeout_s: PositiveReal = 120.0
    fetch_timeout_s: PositiveReal = 20.0
    client_timeout_s: PositiveReal = 60.0
    min_upload_bytes_per_s: Positive = 4096
    max_upload_bytes: Positive = 1024 * MIB  # of all bodies together
    max_connections: Positive = 4096


class SessionSettings(_Section):
    null_is_a_value = ("idle_ttl_s", "thinker_window_tokens")

    max_sessions: Positive | None = None  # None: from the plan
    idle_ttl_s: PositiveReal | None = 300.0  # None: never expires
    disconnect_grace_s: PositiveReal = 30.0
    reaper_interval_s: PositiveReal = 5.0
    resume_replay_ttl_s: PositiveReal = 60.0
    resume_replay_max_bytes_per_session: Positive = 8 * MIB
    max_pending_input_bytes_per_session: Positive = 16 * MIB
    max_pending_turns_per_session: Positive = 4
    completed_append_cache_size: Positive = 256
    warmup_frames: Count = 0
    server_vad_model_path: Name | None = None
    # A natively duplex model's policies for long calls. Without them, a full context ends its session.
    thinker_window_tokens: Annotated[Integer, Field(ge=256)] | Literal["auto"] | None = "auto"
    talker_rollover: bool | Literal["auto"] = "auto"  # on, where the model has a talker


class CodecWindow(_Section):
    codec_chunk_frames: Positive = 25
    codec_left_context_frames: Count = 25
    initial_codec_chunk_frames: Count | None = None


class Connector(_Section):
    name: Name = "SharedMemoryConnector"
    extra: CodecWindow = CodecWindow()


class SamplingDefaults(_Section):
    """Used where a request gives no value. None leaves the choice to the model."""

    temperature: Annotated[Real, Field(ge=0)] | None = None
    top_k: Annotated[Integer, Field(ge=-1)] | None = None  # -1 and 0: every token
    top_p: Share | None = None
    min_p: Annotated[Real, Field(ge=0, le=1)] | None = None
    max_tokens: Positive | None = None
    seed: Integer | None = None
    repetition_penalty: PositiveReal | None = None
    presence_penalty: Annotated[Real, Field(ge=-2, le=2)] | None = None
    frequency_penalty: Annotated[Real, Field(ge=-2, le=2)] | None = None
    stop: OneOrMore[Annotated[str, Field(min_length=1)]] | None = None
    stop_token_ids: OneOrMore[Count] | None = None
    ignore_eos: bool | None = None
    min_tokens: Count | None = None

    def given(self) -> dict[str, Any]:
        """The sampling parameters that have a value, without unknown keys."""
        return self.model_dump(include=set(type(self).model_fields), exclude_none=True)


class PipelineWide(_Section):
    """Settings that may stand at the top of the file, for each stage that has none of its own."""

    async_chunk: bool = True
    dtype: DType = "auto"
    enable_prefix_caching: bool = True
    trust_remote_code: bool = False
    quantization: Name | None = None
    distributed_executor_backend: Name | None = None


class StageSettings(PipelineWide):
    stage_id: Count
    engine: Literal["omnirt", "vllm"] = "omnirt"
    devices: Devices = "0"  # left out: as many as the stage needs, from 0
    num_replicas: _Degree = 1
    tensor_parallel_size: _Degree = 1
    ulysses_degree: _Degree = 1
    ring_degree: _Degree = 1
    cfg_parallel_size: Positive = 1
    vae_patch_parallel_size: _Degree = 1
    text_encoder_tp_size: _Degree = 1
    vae_use_tiling: bool = False
    enable_layerwise_offload: bool | None = None  # None: if the stage does not fit without
    adaln_precompute: bool | None = None  # likewise
    cache_backend: Literal["none", "first_block", "cache_dit", "tea_cache"] = "none"  # the last three are one
    task_type: Name | None = None
    max_num_seqs: Positive = 32
    max_num_batched_tokens: Positive = 512
    max_model_len: Positive | None = None
    kv_cache_memory_bytes: Positive | None = None
    gpu_memory_utilization: Share | None = None
    enforce_eager: bool = False
    stall_timeout_s: PositiveReal = STALL_TIMEOUT_S
    limit_mm_per_prompt: Table[Count] = {}
    env: Table[Text] = {}
    input_connectors: Table[Name] = {}
    output_connectors: Table[Name] = {}
    default_sampling_params: SamplingDefaults = SamplingDefaults()

    @model_validator(mode="after")
    def _replicas_divide_devices(self) -> Self:
        if (ranks := self.tensor_parallel_size * self.ulysses_degree * self.ring_degree) > _MOST_RANKS:
            raise ValueError(f"tensor_parallel_size x ulysses_degree x ring_degree is {ranks}, above {_MOST_RANKS}")
        if "devices" not in self.model_fields_set:
            vars(self)["devices"] = ",".join(map(str, range(self.num_replicas * ranks)))
        if len(self.devices.split(",")) % self.num_replicas:
            raise ValueError(
                f'num_replicas {self.num_replicas} does not divide devices "{self.devices}"; '
                "give each replica the same number of devices"
            )
        return self

    @property
    def device_groups(self) -> list[list[int]]:
        """One for each replica."""
        devices = [int(device) for device in self.devices.split(",")]
        each = len(devices) // self.num_replicas
        return [sorted(devices[first : first + each]) for first in range(0, len(devices), each)]

    @property
    def handed_on(self) -> dict[str, Any]:
        """The settings that omnirt leaves to the stage's engine, as they were given."""
        if self.engine == "omnirt":
            return {}
        known = {key: value for key in _ENGINES_OWN if (value := getattr(self, key)) not in (None, 1)}
        return known | (self.model_extra or {})

    @property
    def engine_arguments(self) -> dict[str, Any]:
        arguments = self.handed_on
        if isinstance(arguments.get("engine_extras"), dict):
            arguments |= arguments.pop("engine_extras")
        return arguments


class Deployment(PipelineWide):
    """A whole deployment. Each entry of `stages` already holds what it inherits."""

    pipeline: Name | None = None
    executor: Literal["local", "ray"] = "local"
    edge_timeout_s: PositiveReal = 120.0
    restart_wait_s: Annotated[Real, Field(ge=0)] = 60.0
    cascade: Cascade = Cascade()
    pronunciations: Table[Name] = {}  # from a word or phrase to how it is said
    limits: Limits = Limits()
    session_mode: Literal["turn", "duplex"] = "turn"
    duplex_session: SessionSettings = SessionSettings()
    active_stream_window: Count = 0
    connectors: Table[Connector] = {}
    platforms: Table[Table[Any]] = {}  # only what the loader could not apply from this device's section
    stage_defaults: Table[Any] = {}  # carries the flags for every stage to the stages that no file lists
    stages: list[StageSettings] = []  # last, because its validator reads the fields above

    @field_validator("stage_defaults")
    @classmethod
    def _are_stage_settings(cls, given: dict[str, Any]) -> dict[str, Any]:
        stage = StageSettings.model_validate({**given, "stage_id": 0})
        return stage.model_dump(mode="json", exclude_unset=True, exclude={"stage_id"})

    @field_validator("stages", mode="before")
    @classmethod
    def _fill_stages(cls, stages: object, info: ValidationInfo) -> object:
        if not isinstance(stages, list):
            return stages
        given = [each.model_dump(exclude_unset=True) if isinstance(each, StageSettings) else each for each in stages]
        return [_inherit(info.data, stage) if isinstance(stage, dict) else stage for stage in given]

    @model_validator(mode="after")
    def _edges_are_sound(self) -> Self:
        for stage in self.stages:
            for side, prefix in (("input_connectors", "from_stage_"), ("output_connectors", "to_stage_")):
                for end, name in getattr(stage, side).items():
                    key = f"stages[{stage.stage_id}].{side}.{end}"
                    if name not in self.connectors:
                        raise ValueError(f"{key}: {name!r} is not defined under connectors")
                    other = re.fullmatch(f"{prefix}([0-9]+)", end)
                    if other and self.stage(int(other[1])).async_chunk != stage.async_chunk:
                        raise ValueError(f"{key}: both ends of an edge must agree on async_chunk")
        return self

    @property
    def max_sessions(self) -> int | None:
        """The limit that was asked for. vLLM-Omni's duplex files mean 1 where they name none."""
        return self.duplex_session.max_sessions or (1 if self.session_mode == "duplex" else None)

    def stage(self, stage_id: int) -> StageSettings:
        """The settings of a stage, whether or not the file lists it."""
        return next((stage for stage in self.stages if stage.stage_id == stage_id), None) or self._unlisted(stage_id)

    def _unlisted(self, stage_id: int) -> StageSettings:
        return StageSettings.model_validate(_inherit(vars(self), {"stage_id": stage_id}))

    def check_stages(self, count: int) -> None:
        """Refuse settings for a stage that a pipeline of `count` stages lacks."""
        for stage in self.stages:
            if stage.stage_id >= count:
                present = "only stage 0" if count == 1 else f"stages 0 to {count - 1}"
                raise ConfigError(
                    f"stage_id {stage.stage_id} is set in the deploy file or --stage-overrides, "
                    f"but this pipeline has {present}"
                )

    @property
    def ignored_keys(self) -> list[str]:
        """A line for each key that has no effect and does no harm."""
        return [str(found) for found in self.without_effect() if found.kind == "harmless"]

    def without_effect(self) -> list[IgnoredKey]:
        """A value that stages inherit is named once, where it is set."""
        unlisted, finder = self._unlisted(0), Finder(_HOMES, dict(self.limits))
        # What one stage's engine takes is named at each of the other stages instead.
        taken = {key for stage in (unlisted, *self.stages) for key in stage.handed_on}
        shared = {key: value for key, value in unlisted if key not in taken}
        left = {key: value for key, value in unlisted if key in taken}
        wide = {key: vars(self)[key] for key in PIPELINE_WIDE}
        found = [*finder.find(self, (), {key: wide[key] for key in taken & {*wide}})]
        found += finder.find(unlisted, ("stage_defaults",), wide | left)
        for stage in self.stages:
            for each in finder.find(stage, ("stages", stage.stage_id), shared | stage.handed_on):
                if (key := str(each.path[2])) in left and self.inherits(stage.stage_id, key):
                    each = replace(each, reason="only a stage with engine: vllm takes it", kind="harmless")
                found.append(each)
        return found

    def check_ignored(self, ignored: Mapping[tuple[int, str], str], stage_count: int) -> list[str]:
        """`ignored` says, by stage and key, why a model cannot use a setting. Gives a line for each.

        A setting for every stage need reach only one. One that a stage has of its own, or that none uses, is refused.
        """
        lines, refused = [], []
        for (stage_id, key), reason in ignored.items():
            lines.append(f"stages[{stage_id}].{key}: {reason}")
            if not self.inherits(stage_id, key) or all((each, key) in ignored for each in range(stage_count)):
                refused.append(f"{lines[-1]}; leave it out")
        if refused:
            raise ConfigError("\n".join(refused))
        return lines

    def inherits(self, stage_id: int, key: str) -> bool:
        """Whether the stage has the value that was given for every stage."""
        return bool(dict(self.stage(stage_id)).get(key) == dict(self._unlisted(stage_id)).get(key))

    def resolved(self, stage_count: int | None = None) -> dict[str, Any]:
        """This deployment as a deploy file that needs no base, platform section or flag."""
        empty = {key for key in ("platforms", "stage_defaults") if not getattr(self, key)}
        whole = self.model_dump(mode="json", exclude={"stages", *empty})
        whole["stages"] = []
        for stage_id in sorted({*range(stage_count or 0), *(stage.stage_id for stage in self.stages)}):
            stage = self.stage(stage_id)
            sampling = stage.default_sampling_params.model_dump(mode="json", exclude_none=True)
            whole["stages"].append(
                {"stage_id": stage_id, **stage.model_dump(mode="json"), "default_sampling_params": sampling}
            )
        return whole


PIPELINE_WIDE = tuple(PipelineWide.model_fields)
_SECTIONS: dict[str, type[_Section]] = {
    "at the top of the file": Deployment,
    "under stages or stage_defaults": StageSettings,
    "under a stage's default_sampling_params": SamplingDefaults,
    "under cascade": Cascade,
    "under limits": Limits,
    "under duplex_session": SessionSettings,
}
_HOMES = {key: home for home, section in _SECTIONS.items() for key in section.model_fields}


def _inherit(top: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """A stage's own settings, over `stage_defaults`, over the pipeline-wide ones."""
    shared: dict[str, Any] = {key: top[key] for key in PIPELINE_WIDE if key in top} | top.get("stage_defaults", {})
    stage = shared | {key: value for key, value in own.items() if value is not None}
    if isinstance(sampling := own.get("default_sampling_params"), dict):
        given = {key: value for key, value in sampling.items() if value is not None}
        stage["default_sampling_params"] = shared.get("default_sampling_params", {}) | given
    return stage
