"""The interface between the worker's step loop and a stage."""

import logging
from collections.abc import Sequence
from typing import Any, Protocol

from omnirt.core.deadline import SchedulingState
from omnirt.core.policy import Priority
from omnirt.errors import EngineError
from omnirt.protocol.outputs import StageLoad, StageOutput, Usage
from omnirt.protocol.payload import Payload
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import EndInput, Update

logger = logging.getLogger(__name__)


class Stage(Protocol):
    """One model of a pipeline. `ModelRunner` is the usual implementation.

    Calls are serialized, except that any call may arrive while `run_step` or `prepare` is running. A stage that
    computes elsewhere, such as in vLLM, has no steps, and calls its `wake` callback whenever `poll` has output.
    """

    def get_prepared(self, payload: Payload) -> object | None: ...

    def prepare(self, payload: Payload) -> object: ...

    def submit(
        self,
        request_id: str,
        sampling: SamplingParams,
        scheduling: SchedulingState | None = None,
        hidden_from: int | None = None,
    ) -> None:
        """Add a request. All its input, including the prompt, comes through `update`."""

    def update(self, request_id: str, update: Update) -> None: ...

    def abort(self, request_id: str) -> Usage | None:
        """Remove a request and return its usage so far, or None if it has already finished."""

    def backlog(self, request_id: str) -> int:
        """Return how many of a request's updates are still queued."""

    def priority(self) -> Priority | None:
        """Return the priority of the most urgent request, or None if there is no work."""

    def start_step(self) -> Any | None:
        """Schedule the next step, or return None if nothing can run."""

    def run_step(self, step: Any) -> None:
        """Execute the model. It touches only `step`, so requests may be added, updated and aborted meanwhile."""

    def finish_step(self, step: Any) -> None:
        """Apply the step's results to its requests."""

    def poll(self) -> list[StageOutput]:
        """Return the new outputs. Raise `EngineError` if the stage is broken; its worker is then restarted."""

    def stats(self) -> StageLoad: ...


def dummy_run(stage: Stage, inputs: Sequence[Update], sampling: SamplingParams, steps: int) -> None:
    """Run a few steps of an idle stage, with one request per input, and leave it idle again."""
    request_ids = [f"dummy {index}" for index in range(len(inputs))]
    for request_id, update in zip(request_ids, inputs, strict=True):
        stage.submit(request_id, sampling)
        stage.update(request_id, update)
        stage.update(request_id, EndInput())
    for _ in range(steps):
        if (step := stage.start_step()) is not None:
            stage.run_step(step)
            stage.finish_step(step)
    for output in stage.poll():
        if output.finish and output.finish.failed:
            if output.finish.traceback:
                logger.error(output.finish.traceback)
            raise EngineError(f"the stage's dummy run failed: {output.finish.message}")
    for request_id in request_ids:
        stage.abort(request_id)
