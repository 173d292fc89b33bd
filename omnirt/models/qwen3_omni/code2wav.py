"""Qwen3-Omni's last stage. Its chunks join to exactly what one pass over all the codes gives."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.errors import InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.loader.weights import Weights
from omnirt.models.qwen3_omni.code2wav_edge import CHUNK_FRAMES, Chunk, ChunkEdge
from omnirt.models.qwen3_omni.code2wav_network import Network, Sizes
from omnirt.pipelines.base import StageSetup, StageSpec
from omnirt.protocol.stage import AudioChunk, Payload, SamplingParams, Snapshot, Update
from omnirt.runner.input_processor import StageInputProcessor
from omnirt.runner.interfaces import StageInput, StepOutput, StepwiseModel
from omnirt.runner.stage import Stage

SAMPLE_RATE = 24000

_BATCH = 8
# The frames of one pass. A device gains from few launches; the host, from signals that stay in its cache.
_DEVICE_FRAMES, _HOST_FRAMES = 128, 32
_LIVE_SIGNALS = 7  # of the largest size, at a pass's peak


@dataclass(slots=True)
class _Stream:
    frames: int = 0
    tails: Tensor | None = None


@dataclass(frozen=True, slots=True)
class _Row:
    job: int
    codes: Tensor  # [frames, codebooks], on the host
    past: _Stream


class Code2Wav(StepwiseModel[Chunk, _Stream]):
    payload_type = Chunk
    takes_snapshots = True
    batch_size = _BATCH

    def __init__(self, weights: Weights, sizes: Sizes, graphs: bool) -> None:
        self._platform, self._sizes, self._output = weights.platform, sizes, sizes.signals()[-1]
        network = Network(weights, sizes)
        self._network = self._platform.graphed(network) if graphs else network
        self._silence = torch.zeros(sizes.tails(), dtype=weights.dtype, device=self._platform.device)
        self._pass_frames = _DEVICE_FRAMES if self._platform.asynchronous else _HOST_FRAMES

    def open(self, sampling: SamplingParams) -> _Stream:
        return _Stream()

    @torch.inference_mode()
    def run_every_shape(self) -> None:
        """So that no stream waits while a convolution is planned or a graph captured."""
        for width in reversed(CHUNK_FRAMES):
            row = _Row(0, torch.zeros(width, self._sizes.codebooks, dtype=torch.int64), _Stream())
            for power in reversed(range(self._most_rows(width).bit_length())):
                self._start([row] * 2**power, width)()

    def step(self, jobs: Sequence[tuple[_Stream, StageInput[Chunk] | None]]) -> list[StepOutput]:
        by_width: dict[int, list[_Row]] = {}
        for job, (stream, update) in enumerate(jobs):
            if update is not None and update.payload.codes:
                row = _Row(job, self._checked(update.payload.codes), _Stream() if update.payload.first else stream)
                by_width.setdefault(min(size for size in CHUNK_FRAMES if size >= len(row.codes)), []).append(row)
        started = [
            self._start(rows[first : first + self._most_rows(width)], width)
            for width, rows in by_width.items()
            for first in range(0, len(rows), self._most_rows(width))
        ]
        decisions = [StepOutput(end="stop") for _ in jobs]
        for row, samples, tails in [result for wait in started for result in wait()]:
            stream = jobs[row.job][0]
            stream.frames, stream.tails = row.past.frames + len(row.codes), tails
            decisions[row.job] = StepOutput([AudioChunk(samples, SAMPLE_RATE)], taken=len(row.codes), end="stop")
        return decisions

    def _checked(self, frames: list[list[int]]) -> Tensor:
        """On a device, a code outside the table would end the process."""
        count, size, most = self._sizes.codebooks, self._sizes.codebook_size, CHUNK_FRAMES[-1]
        if len(frames) > most or any(len(frame) != count or min(frame) < 0 or max(frame) >= size for frame in frames):
            raise InvalidRequestError(f"a chunk holds up to {most} frames, each of {count} codes below {size}")
        return torch.tensor(frames)

    def _most_rows(self, width: int) -> int:
        """A power of two, so that a graph's bucket adds none."""
        return min(_BATCH, 1 << (self._pass_frames // width).bit_length() - 1)

    def _start(self, rows: Sequence[_Row], width: int) -> Callable[[], list[tuple[_Row, Tensor, Tensor]]]:
        """One pass. Calling the result waits for each row's samples and new tails."""
        codes = torch.zeros(len(rows), width, self._sizes.codebooks, dtype=torch.int64)
        for padded, row in zip(codes, rows, strict=True):
            padded[: len(row.codes)] = row.codes
        spans = torch.tensor([[row.past.frames, len(row.codes)] for row in rows])
        tails = torch.stack([self._silence if row.past.tails is None else row.past.tails for row in rows])
        output = self._network(self._platform.upload(codes), self._platform.upload(spans), tails)
        # Copies, or one slow stream would keep its whole batch alive.
        kept = [each.clone() for each in output[:, : len(self._silence)]]
        arrived = self._platform.download(output[:, len(self._silence) :].float())

        def wait() -> list[tuple[_Row, Tensor, Tensor]]:
            rate, lead = self._output.rate, self._output.lead
            return [
                (row, samples[0 if row.past.frames else lead : len(row.codes) * rate].clone(), tails)
                for row, samples, tails in zip(rows, arrived()[0], kept, strict=True)
            ]

        return wait


class Code2WavSpec(StageSpec):
    name = "code2wav"

    def __init__(self, checkpoint: Checkpoint) -> None:
        super().__init__(checkpoint)
        self._sizes = Sizes.of(checkpoint.config.code2wav_config)

    def weight_bytes(self, dtype: torch.dtype) -> int:
        return self._sizes.parameters() * dtype.itemsize

    def working_bytes(self, dtype: torch.dtype, requests: int, rows: int) -> int:
        sizes = self._sizes
        largest = max(signal.rate * signal.channels for signal in sizes.signals())
        # Each graph has its rows' tails twice, as input and as output; a step has them three times more.
        graph_rows = len(CHUNK_FRAMES) * (2 * _BATCH - 1)
        tails = (requests + 2 * graph_rows + 3 * _BATCH) * sizes.tails()
        return (tails + _LIVE_SIGNALS * _DEVICE_FRAMES * largest) * dtype.itemsize

    def build(self, setup: StageSetup) -> Stage:
        model = self.load(setup.platform, setup.dtype, setup.scheduler_config.graphs)
        if setup.platform.asynchronous:
            model.run_every_shape()
        return setup.runner(model)

    def load(self, platform: Platform, dtype: torch.dtype, graphs: bool = True) -> Code2Wav:
        return Code2Wav(Weights(self.checkpoint, platform, dtype), self._sizes, graphs)

    def warm_up_input(self) -> Update:
        return Snapshot({"codes": [[0] * self._sizes.codebooks] * CHUNK_FRAMES[0]})

    def input_processor(self, options: Payload) -> StageInputProcessor:
        return ChunkEdge()
