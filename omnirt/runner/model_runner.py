"""The platform-neutral model runner. It owns all per-request state and every rule about it."""

import time
from copy import copy
from typing import Any, cast, final

import msgspec
import torch
from msgspec.structs import replace
from torch import Tensor

from omnirt.core.deadline import SchedulingState
from omnirt.core.policy import Priority
from omnirt.core.request import Request, ScheduledRequest
from omnirt.core.scheduler import Scheduler, SchedulerConfig
from omnirt.core.token_history import TokenHistory
from omnirt.device.platform import Platform
from omnirt.errors import EngineError, InvalidRequestError
from omnirt.kernels.operands import BatchLayout, KvLayer, PagedBatch
from omnirt.protocol.stage import (
    Append,
    EndInput,
    EndTurn,
    Finish,
    HiddenStates,
    Payload,
    ReplacePrompt,
    SamplingParams,
    StageLoad,
    StageOutput,
    TokenInputs,
    Update,
    Usage,
)
from omnirt.runner.execute import StepExecutor, failure_of, run_stepwise
from omnirt.runner.interfaces import (
    AutoregressiveModel,
    ForwardBatch,
    StageInput,
    StageModel,
    StepOutput,
    StepwiseModel,
)


class ModelRunner:
    """A `Stage` around a model. A device's runner may override the methods that are not final."""

    def __init_subclass__(cls) -> None:
        for name, rule in rules().items():
            if getattr(cls, name) is not rule:
                raise TypeError(f"{cls.__name__} overrides ModelRunner.{name}, which is the same on every platform")

    def __init__(
        self, model: StageModel, platform: Platform, scheduler_config: SchedulerConfig, dtype: torch.dtype
    ) -> None:
        self.model = model
        self.platform = platform
        self.scheduler_config = scheduler_config
        self.dtype = dtype
        self.cache: list[KvLayer] = []
        if isinstance(model, AutoregressiveModel):
            self.cache = platform.allocate_kv(model.kv_shape, scheduler_config.kv_blocks + self.spare_blocks(), dtype)
        self._scheduler = Scheduler(scheduler_config, platform, model)
        self._kv_cache_manager = self._scheduler.kv_cache_manager
        self._requests: dict[str, Request] = {}
        self._outbox: list[StageOutput] = []
        self._updated = False  # since the last step began
        self._fault: str | None = None

    def spare_blocks(self) -> int:
        """How many blocks to allocate after those that requests get, for padding rows to write to."""
        return 0

    def warm_up(self) -> None:
        """Do now what would otherwise delay the first steps, such as capturing graphs."""

    def attention_metadata(self, layout: BatchLayout) -> PagedBatch:
        return layout.to_device(self.platform.upload)

    def forward(self, batch: ForwardBatch) -> Tensor:
        """Run the model. This is where a device captures and replays graphs."""
        return cast("AutoregressiveModel[Any, Any]", self.model).forward(batch)

    @final
    def prepared(self, payload: Payload) -> object | None:
        return self.model.prepared(payload)

    @final
    def prepare(self, payload: Payload) -> object:
        return self.model.prepare(payload)

    @final
    def submit(
        self,
        request_id: str,
        sampling: SamplingParams,
        scheduling: SchedulingState | None = None,
        hidden_from: int | None = None,
    ) -> None:
        """Open a request. Its input, the first included, comes through `update`."""
        if request_id in self._requests:
            raise ValueError(f"request {request_id} is already open")
        self._requests[request_id] = Request(request_id, sampling, scheduling or SchedulingState(), hidden_from)

    @final
    def update(self, request_id: str, update: Update) -> None:
        request = self._requests.get(request_id)
        if request is None:  # Its finish and this update crossed.
            return
        if isinstance(update, ReplacePrompt):
            history, request.stepping = request.history, False
            self._forget(request)
            if update.inputs.token_ids:
                self._kv_cache_manager.supersede(history, update.inputs.token_ids)
            turns = [each for each in request.inbox if isinstance(each, EndTurn)]
            turns += [EndTurn() for output in self._outbox if output.request_id == request.id and output.turn]
            self._drop_unsent(request)
            request.epoch += 1
            request.usage_before_turn = copy(request.usage)
            request.inbox.clear()
            request.inbox.extend(turns if update.keeps_turns else ())
            self._close(request)
            request.input, request.ended = None, "stop"
            # An empty output tells the next edge of the new epoch now, not at its first token.
            self._outbox.append(StageOutput(request.id, request.epoch))
        elif request.closed:
            self._finish(request, Finish("error", "input arrived after the end of input"))
            return
        elif isinstance(update, Append) and update.interrupts:
            request.epoch += 1
            self._outbox.append(StageOutput(request.id, request.epoch))
        request.closed = isinstance(update, EndInput)
        request.inbox.append(update)
        self._updated = True

    @final
    def abort(self, request_id: str) -> Usage | None:
        """The request's counts so far, if it was still open."""
        if (request := self._requests.pop(request_id, None)) is None:
            return None
        self._kv_cache_manager.release(request)
        self._close(request)
        self._drop_unsent(request)
        return request.final_usage()

    @final
    def backlog(self, request_id: str) -> int:
        return len(request.inbox) if (request := self._requests.get(request_id)) else 0

    @final
    def priority(self) -> Priority | None:
        due = [
            r
            for r in self._requests.values()
            if not (r.scheduling.paused or (r.allocation and r.allocation.in_flight)) and (r.pending or r.inbox)
        ]
        # A request that no step can serve only gets later, and would win this stage every turn.
        if blocked := self._kv_cache_manager.blocked:
            due = [r for r in due if r.id not in blocked] or due
        now = time.monotonic()
        return min([r.scheduling.priority(now) for r in due], default=None)

    @final
    def start_step(self) -> list[ScheduledRequest] | None:
        if self._updated:  # A request that was busy takes its updates when its step is finished.
            self._updated = False
            for request in [request for request in self._requests.values() if request.inbox and not request.pending]:
                self._consume(request)
        return self._scheduler.schedule(self._requests.values()) or None

    @final
    def run_step(self, step: list[ScheduledRequest]) -> None:
        """The costly part. It reads and writes only `step`, so requests may come, change and go meanwhile."""
        with torch.inference_mode():
            if isinstance(self.model, StepwiseModel):
                run_stepwise(self.model, step)
            else:
                StepExecutor(self.model, self.platform, self.cache, self.attention_metadata, self.forward).run(step)
        if [work for work in step if work.output.failure]:
            self._fault = self._fault or self.platform.fault()

    @final
    def finish_step(self, step: list[ScheduledRequest]) -> None:
        for work in self._scheduler.complete(step):
            request = work.request
            if work.media or request.hidden_from is not None:
                self._send_hidden(work)
            if request.stepping:
                assert isinstance(self.model, StepwiseModel)
                request.stepping = not work.output.end
                request.count_pending()
                if not self.model.keeps_slot:
                    self._kv_cache_manager.release(request)
            if not self._apply(request, work.output):
                self._consume(request)

    @final
    def poll(self) -> list[StageOutput]:
        if self._fault:
            raise EngineError(f"the {self.platform.name} device failed: {self._fault}")
        outputs, self._outbox = self._outbox, []
        return outputs

    @final
    def load(self) -> StageLoad:
        waiting = len([r for r in self._requests.values() if not r.allocation and (r.pending or r.inbox)])
        kv_cache_manager = self._kv_cache_manager
        return StageLoad(kv_cache_manager.slots_used, waiting, kv_cache_manager.pool.used, kv_cache_manager.preemptions)

    @final
    def _send_hidden(self, work: ScheduledRequest) -> None:
        if work.hidden is not None and (owed := work.request.hidden_owed(work.start, work.end)):
            assert isinstance(self.model, AutoregressiveModel)
            shift = work.last + 1 - work.end
            sent = [HiddenStates(first, work.hidden[first + shift : end + shift].clone()) for first, end in owed]
            for hidden in sent:
                self.model.note_hidden(work.state, hidden)
            work.output = replace(work.output, items=[*sent, *work.output.items])
            work.request.hidden_sent = work.end

    @final
    def _consume(self, request: Request) -> None:
        """Take updates in order, each only once the one before it has been run."""
        while self._requests.get(request.id) is request and not request.pending:
            if not request.inbox:
                if request.closed:
                    self._finish(request, Finish(request.ended or "stop"))
                return
            try:
                self._take(request, request.inbox.popleft())
            except Exception as error:
                self._finish(request, failure_of(error))

    @final
    def _take(self, request: Request, update: Update) -> None:
        if isinstance(update, EndTurn):
            turn = Finish(request.ended or "stop", usage=request.usage - request.usage_before_turn)
            self._outbox.append(StageOutput(request.id, request.epoch, turn=turn))
            request.usage_before_turn = copy(request.usage)
            return
        model, given = self.model, None
        if request.state is None:
            request.state = model.open(request.sampling)
        if not isinstance(update, EndInput):
            replaces = model.takes_snapshots and not isinstance(update, Append)
            request.payload = dict(update.payload) if replaces else request.payload | update.payload
            try:
                payload = msgspec.convert(request.payload, model.payload_type)
            except msgspec.ValidationError as error:
                raise InvalidRequestError(f"the stage's input is incomplete or wrong: {error}") from error
            given = StageInput(update.inputs if isinstance(update, Append | ReplacePrompt) else TokenInputs(), payload)
        if isinstance(model, StepwiseModel):
            request.input, request.stepping = given, True
            request.count_pending()
            return
        decision = model.add_input(request.state, given)
        if not decision.resumes:
            request.usage.prompt_tokens += sum(len(r.token_ids) for r in (decision.restart, decision.feed) if r)
        self._apply(request, decision)

    @final
    def _apply(self, request: Request, decision: StepOutput) -> bool:
        """True if the request goes straight on, and so takes no update yet."""
        if decision.failure is not None:
            self._finish(request, decision.failure)
            return False
        if decision.items or decision.end:
            self._outbox.append(StageOutput(request.id, request.epoch, decision.items, decision.end))
        try:
            if decision.restart is not None:
                self._restart(request, decision.restart)
            if decision.token is not None:
                request.history.token_ids.append(decision.token)
                request.pending += 1
            elif decision.feed is not None:
                request.history.extend(decision.feed)
                request.count_pending()
            # The flush at the end of input must not hide that the answer before it was cut short.
            if decision.end and not (request.ended == "length" and request.closed and not request.inbox):
                request.ended = decision.end
            elif request.ended and request.pending and not request.stepping:
                request.ended = None
            if len(request.history.token_ids) <= self.scheduler_config.max_model_len:
                return request.pending > 0
            self._overflow(request)
        except Exception as error:
            self._finish(request, failure_of(error))
        return False

    @final
    def _overflow(self, request: Request) -> None:
        assert isinstance(self.model, AutoregressiveModel)
        limit, length = self.scheduler_config.max_model_len, len(request.history)
        kept = self.model.slide(request.state, request.history.rows())
        if kept is not None and len(kept.token_ids) <= limit:
            unsent = request.pending
            self._restart(request, kept)
            request.hidden_sent = max(0, len(kept.token_ids) - unsent)
        else:
            if items := self.model.flush(request.state):
                self._outbox.append(StageOutput(request.id, request.epoch, items))
            self._finish(request, Finish("context_full", f"{length} tokens do not fit in the context of {limit}"))

    @final
    def _restart(self, request: Request, rows: TokenInputs) -> None:
        self._forget(request)
        request.replayed = True  # The model chose these rows, so a hit on them is no part of a prompt.
        request.history.extend(rows)
        request.count_pending()

    @final
    def _forget(self, request: Request) -> None:
        self._kv_cache_manager.release(request)
        request.history = TokenHistory()
        request.computed = request.hidden_sent = 0
        request.count_pending()
        request.replayed = False

    @final
    def _close(self, request: Request) -> None:
        state, request.state = request.state, None
        if state is not None:
            self.model.close(state)

    @final
    def _drop_unsent(self, request: Request) -> None:
        self._outbox = [output for output in self._outbox if output.request_id != request.id]

    @final
    def _finish(self, request: Request, finish: Finish) -> None:
        del self._requests[request.id]
        self._kv_cache_manager.release(request)
        self._close(request)
        now = time.monotonic()
        began = request.admitted_at or now
        finish = replace(finish, usage=request.final_usage(), queue_s=began - request.arrived_at, busy_s=now - began)
        self._outbox.append(StageOutput(request.id, request.epoch, finish=finish))


def rules() -> dict[str, object]:
    """The methods that no platform may replace."""
    return {name: member for name, member in vars(ModelRunner).items() if getattr(member, "__final__", False)}
