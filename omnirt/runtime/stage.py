"""All that the step loop knows of a stage."""

from typing import Any, Protocol

from omnirt.runtime.messages import Payload, SamplingParams, StageLoad, StageOutput, Update, Usage
from omnirt.runtime.pace import Pace


class Stage(Protocol):
    """Calls come one at a time, except that any other may come while `run_step` or `prepare` is running.

    A stage that works elsewhere has no steps. It calls the `wake` that it was built with whenever `poll` has news.
    """

    def prepared(self, payload: Payload) -> object | None: ...

    def prepare(self, payload: Payload) -> object: ...

    def submit(
        self, request_id: str, sampling: SamplingParams, pace: Pace | None = None, hidden_from: int | None = None
    ) -> None: ...

    def update(self, request_id: str, update: Update) -> None: ...

    def abort(self, request_id: str) -> Usage | None: ...

    def deadline(self) -> float | None:
        """When the most urgent request is due, or None with nothing to do."""

    def start_step(self) -> Any | None: ...

    def run_step(self, step: Any) -> None: ...

    def finish_step(self, step: Any) -> None: ...

    def poll(self) -> list[StageOutput]:
        """Raises `EngineError` once the stage can serve nobody; its worker is then replaced."""

    def load(self) -> StageLoad: ...
