"""The flow and HiFT as a chunked model. Each snapshot is a piece of speech as far as it has come."""

from collections.abc import Sequence
from dataclasses import dataclass

from msgspec import Struct
from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.errors import EngineError
from omnirt.models.cosyvoice3.config import CosyVoiceConfig
from omnirt.models.cosyvoice3.flow import MOST_FRAMES, Conditioning, Flow
from omnirt.models.cosyvoice3.hift import Hift, Tail
from omnirt.protocol.stage import AudioChunk, SamplingParams
from omnirt.runner.interfaces import StageInput, StepOutput, StepwiseModel

BATCH_SIZE = 8


class Chunk(Struct):
    voice: Conditioning | None = None
    tokens: Tensor | None = None  # [tokens] int64, from the start of the piece
    count: int = 0  # how many of them to speak. The rest are to look ahead at; without any, the piece ends here.
    text_end: int | None = None


@dataclass(slots=True)
class _Speech:
    tail: Tail


@dataclass(frozen=True, slots=True)
class _Row:
    job: int
    state: _Speech
    voice: Conditioning
    tokens: Tensor
    count: int
    text_end: int | None

    @property
    def last(self) -> bool:
        return self.count == len(self.tokens)


class Vocoder(StepwiseModel[Chunk, _Speech]):
    payload_type = Chunk
    takes_snapshots = True
    keeps_slot = False
    batch_size = BATCH_SIZE

    def __init__(self, config: CosyVoiceConfig, platform: Platform, flow: Flow, hift: Hift) -> None:
        self._config, self.flow, self.hift = config, flow, hift
        # Where ops run as they are called, a large batch saves nothing, and keeps its first request waiting.
        self._step_frames = MOST_FRAMES if platform.asynchronous else MOST_FRAMES // 4

    def open(self, sampling: SamplingParams) -> _Speech:
        return _Speech(self.hift.start())

    def step(self, jobs: Sequence[tuple[_Speech, StageInput[Chunk] | None]]) -> list[StepOutput]:
        """The most urgent chunk, and those that fit beside it. The others come again."""
        decisions, longest = [StepOutput() for _ in jobs], 0
        rows: list[_Row] = []
        for job, (state, update) in enumerate(jobs):
            if update is None or (chunk := update.payload).tokens is None:
                decisions[job].end = "stop"
                continue
            if chunk.voice is None:
                raise EngineError("speech tokens came without the voice to say them in")
            frames = max(longest, len(chunk.voice.mel) + chunk.count * self._config.flow.token_mel_ratio)
            if not rows or frames * (len(rows) + 1) <= self._step_frames:
                rows.append(_Row(job, state, chunk.voice, chunk.tokens, chunk.count, chunk.text_end))
                longest = frames
        for row, (samples, tail) in zip(rows, self._speak(rows) if rows else [], strict=True):
            taken = row.count - row.state.tail.frames // self._config.flow.token_mel_ratio
            row.state.tail = self.hift.start() if row.last else tail
            audio = AudioChunk(samples, self._config.sample_rate, row.text_end)
            decisions[row.job] = StepOutput([audio], taken=taken, end="stop")
        return decisions

    def _speak(self, rows: Sequence[_Row]) -> list[tuple[Tensor, Tail]]:
        mels = self.flow([(row.voice, row.tokens, row.count) for row in rows])
        if not all(mel.isfinite().all() for mel in mels):
            raise EngineError("the flow's output is not finite; if it ran in float16, use bfloat16 or float32")
        return self.hift(
            [(row.state.tail, mel[row.state.tail.frames :], row.last) for row, mel in zip(rows, mels, strict=True)]
        )
