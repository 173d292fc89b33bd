"""Runs a diffusion pipeline as a stage. The driver (rank 0) broadcasts each step, and every rank executes it."""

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

import torch
from msgspec import Struct

from omnirt.core.request import StepOutput
from omnirt.device.platform import Platform
from omnirt.errors import EngineError, OmnirtError, first_line
from omnirt.parallel.group import RankLost
from omnirt.parallel.mesh import Mesh
from omnirt.protocol import serialization
from omnirt.protocol.outputs import OutputItem
from omnirt.protocol.payload import from_payload
from omnirt.protocol.sampling import SamplingParams
from omnirt.runner.interfaces import StageInput, StepwiseModel

logger = logging.getLogger(__name__)

InputsT = TypeVar("InputsT", bound=Struct)
StepIterator = Generator[list[OutputItem], None, None]
_Fields = dict[str, Any]  # a payload in transit, which each rank converts to its pipeline's `inputs_type`

_GRACE_S = 5.0  # for the other ranks to finish a step in which this one has failed


class DiffusionModel(ABC, Generic[InputsT]):
    """One rank's part of a diffusion pipeline."""

    inputs_type: type[InputsT]

    @abstractmethod
    def generate(self, inputs: InputsT, seed: int) -> StepIterator:
        """Run one request, yielding after each step: an encoder, a denoising step, or a piece of the VAE decode.

        Other requests run between two yields, and the generator may be closed at any yield. So keep all request
        state, including the scheduler, in the generator. Ranks yield at the same points, except that a rank with no
        work left may return early. Only the driver's items are sent: `Progress` after each denoising step, then a
        `Soundtrack` if there is audio, then `Frames` in order, as [frames, height, width, 3] uint8 on the host.
        """


class _Step(Struct, frozen=True, tag=True):
    key: int
    seed: int
    inputs: _Fields | None  # in a request's first step only


class _Close(Struct, frozen=True, tag=True):
    key: int


class DiffusionWorker:
    """One rank's pipeline and its running requests."""

    def __init__(
        self, pipeline: DiffusionModel[Any], mesh: Mesh, platform: Platform, on_fatal: Callable[[str], None]
    ) -> None:
        """`on_fatal` gets the worker restarted. It is called from any thread, and need not return."""
        self._pipeline, self._mesh, self._platform, self._on_fatal = pipeline, mesh, platform, on_fatal
        self._requests: dict[int, StepIterator] = {}
        self._decoder = serialization.MessageDecoder[_Step | _Close](_Step | _Close)

    def execute(self, command: _Step | _Close) -> list[OutputItem] | None:
        """On the driver: broadcast `command` to the other ranks, and run it here."""
        if self._mesh.world.size > 1:
            tensors: list[memoryview] = []
            message = serialization.encode(command, tensors)
            self._mesh.world.broadcast_buffers([memoryview(message), *tensors])
        return self._step(command) if isinstance(command, _Step) else self._close(command)

    def serve(self, device_lock: AbstractContextManager[object]) -> None:
        """On the other ranks: run the driver's commands for ever, holding `device_lock` during each step."""
        while True:
            self._serve_one(device_lock)

    def _serve_one(self, device_lock: AbstractContextManager[object]) -> None:
        message, *tensors = self._mesh.world.broadcast_buffers()
        command = self._decoder.decode(message, tensors)
        if isinstance(command, _Close):
            self._close(command)
            return
        with device_lock, torch.inference_mode():
            try:
                self._step(command)
            except Exception:  # The driver fails the request and then closes it.
                if fault := self._platform.fault():
                    raise RankLost(f"the {self._platform.name} device failed: {fault}") from None

    def _close(self, command: _Close) -> list[OutputItem]:
        if steps := self._requests.pop(command.key, None):
            steps.close()
        return []

    def _step(self, command: _Step) -> list[OutputItem] | None:
        """Run a request's next step; return None if it has finished. An error on any rank is raised on all."""
        try:
            if command.inputs is not None:
                inputs = from_payload(command.inputs, self._pipeline.inputs_type)
                self._requests[command.key] = self._pipeline.generate(inputs, command.seed)
            items = next(self._requests[command.key], None)
            self._synchronize()
        except Exception as error:
            if self._mesh.world.size > 1:
                self._report_error(error)
            raise
        if self._mesh.world.size > 1:
            for rank, cause in enumerate(self._mesh.world.all_gather_text("")):
                if cause:
                    raise EngineError(f"rank {rank}: {cause}")
        return items

    def _report_error(self, error: Exception) -> None:
        """Tell the other ranks. If they are blocked in a collective with this one, only a restart frees them."""
        group, cause = self._mesh.world, f"{type(error).__name__}: {first_line(error)}"
        if not isinstance(error, OmnirtError):
            logger.exception("rank %d failed in a step", group.rank)
        restart = partial(self._on_fatal, f"rank {group.rank}: {cause}")
        if self._mesh.ring.shift_pending:  # The abandoned transfer would be mistaken for the next one.
            restart()
        timer = threading.Timer(_GRACE_S, restart)
        timer.daemon = True
        timer.start()
        self._synchronize()
        group.all_gather_text(cause)
        timer.cancel()

    def _synchronize(self) -> None:
        """Wait for the device, so that reported progress is real and no collective is still pending."""
        if self._platform.asynchronous:
            self._platform.download(torch.zeros(1, device=self._platform.device))()


@dataclass(slots=True)
class _DiffusionState:
    key: int
    seed: int
    started: bool = False
    closed: bool = False


class DenoisingDriver(StepwiseModel[_Fields, _DiffusionState]):
    """Presents all ranks of a diffusion stage to the driver's model runner as one model."""

    payload_type = _Fields

    def __init__(self, driver: DiffusionWorker) -> None:
        self._driver = driver
        self._keys = itertools.count()
        self._lock = threading.Lock()  # held while a command runs
        self._closed_keys = deque[int]()

    def open(self, sampling: SamplingParams) -> _DiffusionState:
        return _DiffusionState(next(self._keys), sampling.seed or 0)

    def step(self, jobs: Sequence[tuple[_DiffusionState, StageInput[_Fields] | None]]) -> list[StepOutput]:
        ((state, stage_input),) = jobs
        try:
            with self._lock:
                if stage_input is None or state.closed:
                    return [StepOutput(end="stop")]
                command = _Step(state.key, state.seed, None if state.started else stage_input.payload)
                state.started = True
                items = self._driver.execute(command)
            return [StepOutput(end="stop") if items is None else StepOutput(items)]
        finally:
            self._flush_closed()

    def close(self, state: _DiffusionState) -> None:
        state.closed = True
        self._closed_keys.append(state.key)
        self._flush_closed()

    def _flush_closed(self) -> None:
        """Close finished requests on every rank. An abort must not block, so a running step does this when it ends."""
        while self._closed_keys and self._lock.acquire(blocking=False):
            try:
                if self._closed_keys:
                    self._driver.execute(_Close(self._closed_keys.popleft()))
            finally:
                self._lock.release()
