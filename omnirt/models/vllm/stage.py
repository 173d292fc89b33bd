"""A `Stage` backed by vLLM.

A stage request may get several inputs. Each starts a generation, which is one vLLM request with the whole history as
its prompt; vLLM's prefix cache avoids computing the history again.
"""

import time
from collections import deque
from collections.abc import Callable, Collection
from concurrent.futures import Future
from copy import copy
from dataclasses import dataclass, field

from msgspec.structs import replace
from torch import Tensor

from omnirt.core.deadline import SchedulingState
from omnirt.core.scheduler import SchedulerConfig
from omnirt.errors import EngineError
from omnirt.models.vllm.client import GeneratedTokens, VllmClient, sampling_arguments
from omnirt.protocol.outputs import EndReason, Finish, OutputItem, StageLoad, StageOutput, Usage
from omnirt.protocol.payload import Payload
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import Append, EndInput, EndTurn, ReplacePrompt, RequestClass, TokenInputs, Update
from omnirt.runner.execute import error_to_finish
from omnirt.text.output_processor import OutputProcessor, resolve_end_tokens


@dataclass(slots=True)
class _PromptHistory:
    """Everything that the next generation's prompt starts with."""

    token_ids: list[int] = field(default_factory=list)
    images: list[Tensor] = field(default_factory=list)
    num_counted: int = 0  # tokens, including images', that the request's usage already covers
    num_sampled: int = 0


@dataclass(eq=False, slots=True)
class _VllmRequest:
    id: str
    sampling: SamplingParams
    end_tokens: frozenset[int]
    scheduling: SchedulingState
    arrived_at: float = field(default_factory=time.monotonic)
    first_token_at: float | None = None
    usage: Usage = field(default_factory=Usage)
    usage_before_turn: Usage = field(default_factory=Usage)
    epoch: int = 0
    inbox: deque[TokenInputs | EndTurn] = field(default_factory=deque)
    closed: bool = False
    end_reason: EndReason = "stop"
    history: _PromptHistory = field(default_factory=_PromptHistory)
    generation: "_Generation | None" = None

    @property
    def request_class(self) -> RequestClass:
        return self.scheduling.request_class

    def final_usage(self) -> Usage:
        """Return the usage to report at the end. A session's earlier turns have been reported already."""
        return self.usage - self.usage_before_turn if self.request_class is RequestClass.LIVE else self.usage


@dataclass(eq=False, slots=True)
class _Generation:
    """One vLLM request in flight."""

    request: _VllmRequest
    output_processor: OutputProcessor
    task: Future[None] = field(init=False)


class VllmStage:
    """Admits requests to vLLM and turns its tokens into stage outputs. vLLM does the scheduling and the steps."""

    def __init__(
        self,
        client: VllmClient,
        scheduler_config: SchedulerConfig,
        decode: Callable[[list[int]], str],
        end_tokens: Collection[int],
        stall_timeout_s: float,
    ) -> None:
        self._stall_timeout_s = stall_timeout_s
        self._stalled_since: float | None = None  # set only while a generation is in flight
        self._client = client
        self._scheduler_config = scheduler_config
        self._decode = decode
        self._end_tokens = end_tokens
        self._requests: dict[str, _VllmRequest] = {}
        self._outbox: list[StageOutput] = []
        self._admitted_batch_last = False

    def get_prepared(self, payload: Payload) -> object:
        return payload

    def prepare(self, payload: Payload) -> object:
        return payload

    def submit(
        self,
        request_id: str,
        sampling: SamplingParams,
        scheduling: SchedulingState | None = None,
        hidden_from: int | None = None,
    ) -> None:
        if request_id in self._requests:
            raise ValueError(f"request {request_id} is already open")
        if hidden_from is not None:
            raise EngineError("vLLM gives no hidden states; run this stage on omnirt's engine")
        end_tokens = resolve_end_tokens(sampling, self._end_tokens)
        self._requests[request_id] = _VllmRequest(
            request_id, sampling, end_tokens, scheduling or SchedulingState(time.monotonic())
        )

    def update(self, request_id: str, update: Update) -> None:
        if (request := self._requests.get(request_id)) is None:  # It finished while this update was on its way.
            return
        if isinstance(update, ReplacePrompt):
            self._interrupt(request)
            request.epoch += 1
            request.usage_before_turn = copy(request.usage)
            request.inbox.clear()
            request.history, request.end_reason = _PromptHistory(), "stop"
            self._outbox.append(StageOutput(request.id, request.epoch))
        elif request.closed:
            self._finish(request, Finish("error", "input arrived after the end of input"))
            return
        request.closed = isinstance(update, EndInput)
        if isinstance(update, Append | ReplacePrompt) and update.inputs.token_ids:
            request.inbox.append(update.inputs)
        elif isinstance(update, EndTurn):
            request.inbox.append(update)
        self._start_next_input(request)
        self._admit()

    def abort(self, request_id: str) -> Usage | None:
        if (request := self._requests.pop(request_id, None)) is None:
            return None
        self._interrupt(request)
        return request.final_usage()

    def backlog(self, request_id: str) -> int:
        return len(request.inbox) if (request := self._requests.get(request_id)) else 0

    def priority(self) -> None:
        """Never ask the worker's loop for a step."""

    def start_step(self) -> None:
        pass

    def run_step(self, step: object) -> None:
        pass

    def finish_step(self, step: object) -> None:
        pass

    def poll(self) -> list[StageOutput]:
        events, now = self._client.events(), time.monotonic()
        if events or not any(request.generation for request in self._requests.values()):
            self._stalled_since = None
        elif self._stalled_since is None:
            self._stalled_since = now
        elif now - self._stalled_since > self._stall_timeout_s:
            raise EngineError(f"vLLM made no progress for {self._stall_timeout_s:g} s")
        for generation, event in events:
            assert isinstance(generation, _Generation)
            if generation.request.generation is not generation:  # It was stopped, replaced or aborted meanwhile.
                continue
            if isinstance(event, GeneratedTokens):
                self._receive(generation, event)
            else:
                self._handle_early_finish(generation, event)
        self._admit()
        outputs, self._outbox = self._outbox, []
        return outputs

    def stats(self) -> StageLoad:
        waiting = sum(request.generation is None and bool(request.inbox) for request in self._requests.values())
        return StageLoad(sum(request.generation is not None for request in self._requests.values()), waiting)

    def _admit(self) -> None:
        """Start waiting requests, but keep the sessions' slots free: vLLM never preempts a request to free one."""
        waiting = [request for request in self._requests.values() if request.generation is None and request.inbox]
        if not waiting:
            return
        running = [request.request_class for request in self._requests.values() if request.generation is not None]
        first = None
        # While no batch request runs, every other slot goes to the oldest one, so that batch work cannot starve.
        if RequestClass.BATCH not in running and not self._admitted_batch_last:
            first = next((request for request in waiting if request.request_class is RequestClass.BATCH), None)
        waiting.sort(key=lambda request: (request is not first, request.request_class))
        free_slots = self._scheduler_config.max_num_seqs - len(running) + running.count(RequestClass.LIVE)
        for request in waiting[: max(0, free_slots)]:
            self._admitted_batch_last = request.request_class is RequestClass.BATCH
            self._start_next_input(request, admitted=True)

    def _start_next_input(self, request: _VllmRequest, admitted: bool = False) -> None:
        """Start on the next input, if the last one has been answered. Only a live request needs no admission."""
        if request.generation is not None:
            return
        if not request.inbox:
            if request.closed:
                self._finish(request, Finish(request.end_reason))
            return
        if isinstance(request.inbox[0], TokenInputs) and not (admitted or request.request_class is RequestClass.LIVE):
            return
        inputs, history, limit = request.inbox.popleft(), request.history, self._scheduler_config.max_model_len
        if isinstance(inputs, EndTurn):
            turn = Finish(request.end_reason, usage=request.usage - request.usage_before_turn)
            self._outbox.append(StageOutput(request.id, request.epoch, turn=turn))
            request.usage_before_turn = copy(request.usage)
            self._start_next_input(request)
            return
        history.token_ids += inputs.token_ids
        history.images += [media.data for media in inputs.media]
        try:
            if inputs.context is not None or any(media.encoded for media in inputs.media):
                raise EngineError("a vllm stage takes only tokens and images")
            sampling = sampling_arguments(request.sampling, request.end_tokens, limit, history.num_sampled)
        except Exception as error:
            self._finish(request, error_to_finish(error))
            return
        output_processor = OutputProcessor(self._decode, request.sampling, request.end_tokens)
        generation = request.generation = _Generation(request, output_processor)
        generation.task = self._client.generate(
            generation, list(history.token_ids), list(history.images), sampling, request.request_class
        )

    def _receive(self, generation: _Generation, tokens: GeneratedTokens) -> None:
        request, output_processor, history = generation.request, generation.output_processor, generation.request.history
        items: list[OutputItem] = []
        end: EndReason | None = None
        for index, token in enumerate(tokens.token_ids):
            _count_token(generation, tokens)
            new_items, end = output_processor.push(token, tokens.logprobs[index] if tokens.logprobs else None)
            items += new_items
            if not output_processor.stopped:
                history.token_ids.append(token)
            if end:
                break
            history.num_counted += 1
        if items:
            self._send(request, items, end)

    def _handle_early_finish(self, generation: _Generation, finish: Finish) -> None:
        """Handle a generation that vLLM ended before any end token, stop string or token limit did."""
        request = generation.request
        held_items = generation.output_processor.flush()
        if finish.reason == "stop":
            self._send(request, held_items, "stop")
            return
        if held_items and not finish.failed:
            self._send(request, held_items, None)
        if not finish.failed:
            limit = self._scheduler_config.max_model_len
            finish = Finish("context_full", f"the prompt and a reply do not fit in the context of {limit}")
        self._finish(request, finish)

    def _send(self, request: _VllmRequest, items: list[OutputItem], end: EndReason | None) -> None:
        self._outbox.append(StageOutput(request.id, request.epoch, items, end))
        if end:
            request.end_reason = end
            _cancel_generation(request)
            self._start_next_input(request)

    def _interrupt(self, request: _VllmRequest) -> None:
        _cancel_generation(request)
        self._outbox = [output for output in self._outbox if output.request_id != request.id]

    def _finish(self, request: _VllmRequest, finish: Finish) -> None:
        del self._requests[request.id]
        _cancel_generation(request)
        now = time.monotonic()
        start = request.first_token_at or now
        finish = replace(finish, usage=request.final_usage(), queue_s=start - request.arrived_at, busy_s=now - start)
        self._outbox.append(StageOutput(request.id, request.epoch, finish=finish))


def _count_token(generation: _Generation, tokens: GeneratedTokens) -> None:
    """Count one generated token and, with a generation's first, the new tokens of its prompt."""
    request, usage, history = generation.request, generation.request.usage, generation.request.history
    if generation.output_processor.length:
        usage.computed_tokens += 1
    else:
        request.first_token_at = request.first_token_at or time.monotonic()
        usage.prompt_tokens += tokens.prompt_tokens - history.num_counted
        usage.cached_tokens += max(0, tokens.cached_tokens - history.num_counted)
        usage.computed_tokens += tokens.prompt_tokens - tokens.cached_tokens
        history.num_counted = tokens.prompt_tokens
    usage.generated_tokens += 1
    history.num_sampled += 1


def _cancel_generation(request: _VllmRequest) -> None:
    if request.generation is not None:
        request.generation.task.cancel()
        request.generation = None
