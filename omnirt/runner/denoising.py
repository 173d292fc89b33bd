"""The denoising kind of stage. Every rank runs the same steps of a painter, and rank 0's runner says when."""

import itertools
import logging
import threading
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Generator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from functools import partial
from typing import Any, Generic, TypeVar

import msgspec
import torch
from msgspec import Struct

from omnirt.device.platform import Platform
from omnirt.errors import EngineError, OmnirtError, first_line
from omnirt.parallel.group import RankLost
from omnirt.parallel.mesh import Mesh
from omnirt.protocol import serialization
from omnirt.protocol.stage import OutputItem, Payload, SamplingParams
from omnirt.runner.interfaces import StageInput, StepOutput, StepwiseModel

logger = logging.getLogger(__name__)

InputsT = TypeVar("InputsT")
StepIterator = Generator[list[OutputItem], None, None]

_GRACE_S = 5.0  # for the other ranks to end a step in which one has raised


class DiffusionPipeline(ABC, Generic[InputsT]):
    """One rank's part of a diffusion pipeline."""

    inputs_type: type[InputsT]

    @abstractmethod
    def generate(self, order: InputsT, seed: int) -> StepIterator:
        """A request, as a generator that yields after each step: an encoder, a noise level, a piece of the result.

        Other requests' steps run between two of its own, and it may be closed at any yield; so all that is the
        request's, its scheduler included, lives in the generator. Ranks yield at the same points, except that one with
        no part in what is left may return. Only rank 0's items are sent: `Progress` after each noise level, then a
        `Soundtrack` if there is one, then `Frames` in order, [frames, height, width, 3] uint8 on the host.
        """


class _Step(Struct, frozen=True, tag=True):
    key: int
    seed: int
    order: Payload | None  # in a request's first step only


class _Drop(Struct, frozen=True, tag=True):
    key: int


class DiffusionWorker:
    """A painter, and the requests that it has under way."""

    def __init__(
        self, painter: DiffusionPipeline[Any], mesh: Mesh, platform: Platform, give_up: Callable[[str], None]
    ) -> None:
        """`give_up` has the worker replaced, from any thread, and need not return."""
        self._painter, self._mesh, self._platform, self._give_up = painter, mesh, platform, give_up
        self._open: dict[int, StepIterator] = {}

    def lead(self, direction: _Step | _Drop) -> list[OutputItem] | None:
        if (group := self._mesh.whole).size > 1:
            large: list[memoryview] = []
            group.announce_buffers([memoryview(serialization.encode(direction, large)), *large])
        return self._step(direction) if isinstance(direction, _Step) else self._drop(direction)

    def serve(self, device: AbstractContextManager[object]) -> None:
        """Follow rank 0, holding `device` for each step."""
        directions = serialization.Decoder[_Step | _Drop](_Step | _Drop)
        while True:
            self._follow(directions, device)

    def _follow(self, directions: serialization.Decoder[_Step | _Drop], device: AbstractContextManager[object]) -> None:
        message, *large = self._mesh.whole.announce_buffers()
        if isinstance(direction := directions.decode(message, large), _Drop):
            self._drop(direction)
            return
        with device, torch.inference_mode():
            try:
                self._step(direction)
            except Exception:  # Rank 0 fails the request, and will have it dropped.
                if fault := self._platform.fault():
                    raise RankLost(f"the {self._platform.name} device failed: {fault}") from None

    def _drop(self, drop: _Drop) -> list[OutputItem]:
        if strokes := self._open.pop(drop.key, None):
            strokes.close()
        return []

    def _step(self, step: _Step) -> list[OutputItem] | None:
        """None once the request is done. If it raises on any rank, it raises on all."""
        try:
            if step.order is not None:
                order = msgspec.convert(step.order, self._painter.inputs_type)
                self._open[step.key] = self._painter.generate(order, step.seed)
            items = next(self._open[step.key], None)
            self._settle()
        except Exception as error:
            if self._mesh.whole.size > 1:
                self._own_up(error)
            raise
        if self._mesh.whole.size > 1:
            for rank, cause in enumerate(self._mesh.whole.gather("")):
                if cause:
                    raise EngineError(f"rank {rank}: {cause}")
        return items

    def _own_up(self, error: Exception) -> None:
        """Tell the other ranks. Those that wait in a collective for this one never hear it, and cannot be freed."""
        group, cause = self._mesh.whole, f"{type(error).__name__}: {first_line(error)}"
        if not isinstance(error, OmnirtError):
            logger.exception("rank %d failed in a step", group.rank)
        give_up = partial(self._give_up, f"rank {group.rank}: {cause}")
        if self._mesh.ring.in_shift:  # A transfer that nobody waits for would be taken for the next.
            give_up()
        alarm = threading.Timer(_GRACE_S, give_up)
        alarm.daemon = True
        alarm.start()
        self._settle()
        group.gather(cause)
        alarm.cancel()

    def _settle(self) -> None:
        """Wait for the device, so that progress is true and no collective is still pending."""
        if self._platform.asynchronous:
            self._platform.download(torch.zeros(1, device=self._platform.device))()


@dataclass(slots=True)
class _Canvas:
    key: int
    seed: int
    begun: bool = False
    closed: bool = False


class DenoisingModel(StepwiseModel[Payload, _Canvas]):
    """All the ranks, as rank 0's runner sees them."""

    payload_type = Payload

    def __init__(self, first: DiffusionWorker) -> None:
        self._first = first
        self._keys = itertools.count()
        self._leading = threading.Lock()
        self._closed = deque[int]()

    def open(self, sampling: SamplingParams) -> _Canvas:
        return _Canvas(next(self._keys), sampling.seed or 0)

    def step(self, jobs: Sequence[tuple[_Canvas, StageInput[Payload] | None]]) -> list[StepOutput]:
        ((canvas, given),) = jobs
        try:
            with self._leading:
                if given is None or canvas.closed:
                    return [StepOutput(end="stop")]
                step = _Step(canvas.key, canvas.seed, None if canvas.begun else given.payload)
                canvas.begun = True
                items = self._first.lead(step)
            return [StepOutput(end="stop") if items is None else StepOutput(items)]
        finally:
            self._drop_closed()

    def close(self, state: _Canvas) -> None:
        state.closed = True
        self._closed.append(state.key)
        self._drop_closed()

    def _drop_closed(self) -> None:
        """An abort never waits for a step; the step under way does this when it ends."""
        while self._closed and self._leading.acquire(blocking=False):
            try:
                if self._closed:
                    self._first.lead(_Drop(self._closed.popleft()))
            finally:
                self._leading.release()
