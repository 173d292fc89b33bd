"""What a model family provides: weightless descriptions of its stages, and requests' routes through them."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch

from omnirt.config.schema import STALL_TIMEOUT_S
from omnirt.core.scheduler import SchedulerConfig
from omnirt.device.platform import KvShape, Platform
from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.parallel.group import Group
from omnirt.protocol.inputs import (
    AudioInput,
    ChatInput,
    DuplexConfig,
    ImageInput,
    Modality,
    SpeechInput,
    Task,
    TranscriptionParams,
)
from omnirt.protocol.stage import Payload, SamplingParams, StageRequest, Update
from omnirt.runner.input_processor import StageInputProcessor
from omnirt.runner.interfaces import StageModel
from omnirt.runner.stage import Stage
from omnirt.runner.tensor_parallel import Shard

# OpenAI's own voices, which stock clients ask for.
STOCK_VOICES = "default alloy ash ballad cedar coral echo fable marin nova onyx sage shimmer verse".split()  # noqa: SIM905


@dataclass(frozen=True, slots=True)
class StageSetup:
    """What a worker gives a spec to build its stage with."""

    platform: Platform
    dtype: torch.dtype
    scheduler_config: SchedulerConfig
    wake: Callable[[], None]  # has the stage polled soon; it never waits, and any thread may call it
    stall_timeout_s: float = STALL_TIMEOUT_S  # for a stage that works elsewhere; the worker times the others' steps

    def runner(self, model: StageModel) -> Stage:
        runner = self.platform.runner_class()(model, self.platform, self.scheduler_config, self.dtype)
        runner.warm_up()
        return runner


class StageSpec(ABC):
    """A stage without its weights: enough to plan it in the front end, and to load it in a worker."""

    name: str
    kv_shape: KvShape | None = None
    max_context = 0
    needs_whole_context = False  # `max_model_len` cannot be lowered
    vocab_size = 0
    fixed_dtype: torch.dtype | None = None
    on_host = False  # It has a runtime of its own, which uses no device.
    engine = "omnirt"
    ranks = 1  # the devices that it is split over; its sizes are those of one
    int8 = False  # its weights are quantized as they are loaded
    spare_kv_tokens = 0  # room in the cache that no request can count on

    def __init__(self, checkpoint: Checkpoint) -> None:
        self.checkpoint = checkpoint

    def split(self, group: Group) -> Self:
        """This stage as one rank of `group` holds it. One that omnirt cannot split returns itself."""
        return self

    def quantized(self) -> Self:
        """This stage with `int8` weights. One that omnirt cannot quantize returns itself."""
        return self

    def default_sampling(self) -> dict[str, Any]:
        return {}

    def can_reason(self) -> bool:
        """Whether it is known to write reasoning before an answer."""
        return False

    def weight_bytes(self, dtype: torch.dtype) -> int:
        return self.checkpoint.parameter_counts().total() * dtype.itemsize

    @abstractmethod
    def working_bytes(self, dtype: torch.dtype, requests: int, rows: int) -> int:
        """An estimate of what activations and per-request state need, for that many requests and rows a step."""

    def check_installed(self, platform: Platform) -> None:  # noqa: B027
        """Refuse, before anything is downloaded, if the worker would lack a package."""

    def environment(self) -> dict[str, str]:
        """Variables that its worker needs from the start."""
        return {}

    def download(self) -> None:
        self.checkpoint.weight_files()

    def build(self, setup: StageSetup) -> Stage:
        """The platform's runner around what `load` gives. A spec implements that or overrides this."""
        return setup.runner(self.load(setup.platform, setup.dtype))

    def describe(self, setup: StageSetup) -> str:
        """What runs it, for start-up."""
        return "" if self.on_host else setup.platform.describe(setup.dtype)

    def load(self, platform: Platform, dtype: torch.dtype) -> StageModel:
        raise NotImplementedError(f"{type(self).__name__} has no model for omnirt's runner")

    def load_shard(self, platform: Platform, dtype: torch.dtype) -> Shard:
        """What a rank other than the first holds of a stage that was split."""
        raise NotImplementedError(f"{type(self).__name__} cannot be split")

    def warm_up_input(self) -> Update | None:
        """Input for a first run at start-up, if `load` does not leave the model warm."""
        return None

    def profile_inputs(self, scheduler_config: SchedulerConfig) -> list[Update]:
        """The input of as many requests as make a step's memory peak, if `load` gives a model with a KV cache."""
        return []

    def input_processor(self, options: Payload) -> StageInputProcessor:
        raise ConfigError(f"no stage can feed the {self.name} stage")


class DuplexProcessor(ABC):
    """The weightless side of one session with a model that listens while it speaks.

    The first stage ends each unit with "length" while its turn goes on, and else with "stop".
    """

    unit_s: float
    stage_requests: list[StageRequest]  # open for the whole session

    @abstractmethod
    def unit(self, sound: AudioInput, pictures: Sequence[ImageInput]) -> Update:
        """The first stage's input for the next `unit_s` seconds. Units are made in order, one at a time."""

    @abstractmethod
    def interrupt(self) -> Update:
        """What makes the first stage give up its turn and listen to the next unit, and the later ones fall silent."""


class Pipeline(ABC):
    """Stages, and the weightless processing that turns a request into a route through them.

    The engine calls only the methods for `tasks`, off its event loop, with one `SamplingParams` per stage.
    """

    name: str
    stages: Sequence[StageSpec]
    tasks: Mapping[Task, int]  # the stage that a request's sampling parameters are meant for
    inputs: frozenset[Modality]
    input_rate: int
    image_edge: int  # larger pictures are scaled down as they are decoded
    video_edge: int | None = None  # if it is another for a video's frames
    speaker_reads_prompt = False  # so that a conversation must fit in that stage's context too
    end_to_end = False  # Its chat model takes audio itself, where a cascade's reads a transcript.
    natively_duplex = False
    duplex_sampling: Sequence[Mapping[str, Any]] = ()  # by stage, in place of its `default_sampling`
    reference_rate = 0  # of the recordings that it clones voices from; 0 if it clones none
    reference_seconds = (1.0, 30.0)  # the shortest and the longest of them
    needs_transcript = True  # of such a recording
    takes_instructions = False
    normalizes = False  # It rewrites text for its voice; otherwise the model reads what is written.

    @abstractmethod
    def warm_up(self) -> None:
        """Load what the methods below need, so that the first caller does not wait for it."""

    @abstractmethod
    def chat(self, chat: ChatInput, sampling: Sequence[SamplingParams]) -> list[StageRequest]: ...

    @abstractmethod
    def speak(self, utterance: SpeechInput, sampling: Sequence[SamplingParams]) -> list[StageRequest]: ...

    @abstractmethod
    def transcribe(
        self, sound: AudioInput, options: TranscriptionParams, sampling: Sequence[SamplingParams]
    ) -> list[StageRequest]: ...

    def duplex(self, opening: DuplexConfig, sampling: Sequence[SamplingParams]) -> DuplexProcessor:
        raise NotImplementedError(f"{self.name} takes turns")

    @abstractmethod
    def voices(self) -> list[str]:
        """Those of the model itself. The default comes first."""

    @abstractmethod
    def find_voice(self, name: str) -> str:
        """The voice that a caller means by `name`."""

    def voice_language(self, name: str) -> str | None:
        """A code such as `de_DE`, if the voice speaks only one."""
        return None

    @abstractmethod
    def token_bytes(self, token_id: int) -> bytes: ...
