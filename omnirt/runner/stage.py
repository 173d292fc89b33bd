"""All that the step loop knows of a stage."""

import logging
from collections.abc import Sequence
from typing import Any, Protocol

from omnirt.core.deadline import SchedulingState
from omnirt.core.policy import Priority
from omnirt.errors import EngineError
from omnirt.protocol.stage import EndInput, Payload, SamplingParams, StageLoad, StageOutput, Update, Usage

logger = logging.getLogger(__name__)


class Stage(Protocol):
    """Calls come one at a time, except that any other may come while `run_step` or `prepare` is running.

    A stage that works elsewhere has no steps. It calls the `wake` that it was built with whenever `poll` has news.
    """

    def prepared(self, payload: Payload) -> object | None: ...

    def prepare(self, payload: Payload) -> object: ...

    def submit(
        self,
        request_id: str,
        sampling: SamplingParams,
        scheduling: SchedulingState | None = None,
        hidden_from: int | None = None,
    ) -> None: ...

    def update(self, request_id: str, update: Update) -> None: ...

    def abort(self, request_id: str) -> Usage | None: ...

    def backlog(self, request_id: str) -> int:
        """How many of a request's updates it has yet to take."""

    def priority(self) -> Priority | None:
        """That of the most urgent request, or None with nothing to do."""

    def start_step(self) -> Any | None: ...

    def run_step(self, step: Any) -> None: ...

    def finish_step(self, step: Any) -> None: ...

    def poll(self) -> list[StageOutput]:
        """Raises `EngineError` once the stage can serve nobody; its worker is then replaced."""

    def load(self) -> StageLoad: ...


def dummy_run(stage: Stage, inputs: Sequence[Update], sampling: SamplingParams, steps: int) -> None:
    """Run a few steps of an idle stage, with a request for each input, and leave it idle again."""
    names = [f"rehearsal {index}" for index in range(len(inputs))]
    for name, update in zip(names, inputs, strict=True):
        stage.submit(name, sampling)
        stage.update(name, update)
        stage.update(name, EndInput())
    for _ in range(steps):
        if (step := stage.start_step()) is not None:
            stage.run_step(step)
            stage.finish_step(step)
    for output in stage.poll():
        if output.finish and output.finish.failed:
            if output.finish.traceback:
                logger.error(output.finish.traceback)
            raise EngineError(f"its first step failed: {output.finish.message}")
    for name in names:
        stage.abort(name)
