"""A `Stage` whose answers come from vLLM. Each answer is one request there, and its prefix cache spares the history."""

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
from omnirt.models.vllm.client import Client, Tokens
from omnirt.models.vllm.sampling import sampling_arguments
from omnirt.protocol.stage import (
    Append,
    EndInput,
    EndReason,
    EndTurn,
    Finish,
    OutputItem,
    Payload,
    ReplacePrompt,
    RequestClass,
    SamplingParams,
    StageLoad,
    StageOutput,
    TokenInputs,
    Update,
    Usage,
)
from omnirt.runner.execute import failure_of
from omnirt.text.output_processor import OutputProcessor


@dataclass(slots=True)
class _History:
    token_ids: list[int] = field(default_factory=list)
    pictures: list[Tensor] = field(default_factory=list)
    counted: int = 0  # rows of it, pictures' included, that are in the request's usage
    drawn: int = 0


@dataclass(eq=False, slots=True)
class _Request:
    id: str
    sampling: SamplingParams
    end_tokens: frozenset[int]
    scheduling: SchedulingState
    arrived_at: float = field(default_factory=time.monotonic)
    answered_at: float | None = None
    usage: Usage = field(default_factory=Usage)
    usage_before_turn: Usage = field(default_factory=Usage)
    epoch: int = 0
    inbox: deque[TokenInputs | EndTurn] = field(default_factory=deque)
    closed: bool = False
    ended: EndReason = "stop"
    history: _History = field(default_factory=_History)
    answer: "_Answer | None" = None

    @property
    def request_class(self) -> RequestClass:
        return self.scheduling.request_class

    def final_usage(self) -> Usage:
        """A session has been told the counts of its earlier turns."""
        return self.usage - self.usage_before_turn if self.request_class is RequestClass.LIVE else self.usage


@dataclass(eq=False, slots=True)
class _Answer:
    request: _Request
    writer: OutputProcessor
    task: Future[None] = field(init=False)


class VllmStage:
    def __init__(
        self,
        client: Client,
        scheduler_config: SchedulerConfig,
        decode: Callable[[list[int]], str],
        end_tokens: Collection[int],
        stall_timeout_s: float,
    ) -> None:
        self._stall_timeout_s = stall_timeout_s
        self._silent_since: float | None = None  # while it owes an answer
        self._client = client
        self._scheduler_config = scheduler_config
        self._decode = decode
        self._end_tokens = end_tokens
        self._requests: dict[str, _Request] = {}
        self._outbox: list[StageOutput] = []
        self._batch_went_last = False

    def prepared(self, payload: Payload) -> object:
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
        end_tokens = frozenset([*sampling.stop_token_ids, *(() if sampling.ignore_eos else self._end_tokens)])
        self._requests[request_id] = _Request(request_id, sampling, end_tokens, scheduling or SchedulingState())

    def update(self, request_id: str, update: Update) -> None:
        if (request := self._requests.get(request_id)) is None:  # Its finish and this update crossed.
            return
        if isinstance(update, ReplacePrompt):
            self._interrupt(request)
            request.epoch += 1
            request.usage_before_turn = copy(request.usage)
            request.inbox.clear()
            request.history, request.ended = _History(), "stop"
            self._outbox.append(StageOutput(request.id, request.epoch))
        elif request.closed:
            self._finish(request, Finish("error", "input arrived after the end of input"))
            return
        request.closed = isinstance(update, EndInput)
        if isinstance(update, Append | ReplacePrompt) and update.inputs.token_ids:
            request.inbox.append(update.inputs)
        elif isinstance(update, EndTurn):
            request.inbox.append(update)
        self._proceed(request)
        self._admit()

    def abort(self, request_id: str) -> Usage | None:
        if (request := self._requests.pop(request_id, None)) is None:
            return None
        self._interrupt(request)
        return request.final_usage()

    def backlog(self, request_id: str) -> int:
        return len(request.inbox) if (request := self._requests.get(request_id)) else 0

    def priority(self) -> None:
        """vLLM takes its own steps."""

    def start_step(self) -> None:
        pass

    def run_step(self, step: object) -> None:
        pass

    def finish_step(self, step: object) -> None:
        pass

    def poll(self) -> list[StageOutput]:
        events, now = self._client.events(), time.monotonic()
        if events or not any(request.answer for request in self._requests.values()):
            self._silent_since = None
        elif self._silent_since is None:
            self._silent_since = now
        elif now - self._silent_since > self._stall_timeout_s:
            raise EngineError(f"vLLM made no progress for {self._stall_timeout_s:g} s")
        for answer, event in events:
            assert isinstance(answer, _Answer)
            if answer.request.answer is not answer:  # It was stopped, replaced or aborted meanwhile.
                continue
            if isinstance(event, Tokens):
                self._receive(answer, event)
            else:
                self._cut_short(answer, event)
        self._admit()
        outputs, self._outbox = self._outbox, []
        return outputs

    def load(self) -> StageLoad:
        waiting = sum(request.answer is None and bool(request.inbox) for request in self._requests.values())
        return StageLoad(sum(request.answer is not None for request in self._requests.values()), waiting)

    def _admit(self) -> None:
        """vLLM takes no slot back from a request, so it is never sent more than it can run beside the sessions."""
        waiting = [request for request in self._requests.values() if request.answer is None and request.inbox]
        if not waiting:
            return
        running = [request.request_class for request in self._requests.values() if request.answer is not None]
        # The oldest batch request has every other turn while none runs, so that batch work ends.
        first = (
            None
            if RequestClass.BATCH in running or self._batch_went_last
            else next((r for r in waiting if r.request_class is RequestClass.BATCH), None)
        )
        waiting.sort(key=lambda request: (request is not first, request.request_class))
        for request in waiting[
            : max(0, self._scheduler_config.max_num_seqs - len(running) + running.count(RequestClass.LIVE))
        ]:
            self._batch_went_last = request.request_class is RequestClass.BATCH
            self._proceed(request, admitted=True)

    def _proceed(self, request: _Request, admitted: bool = False) -> None:
        """Take the next input, once the one before it has been answered."""
        if request.answer is not None:
            return
        if not request.inbox:
            if request.closed:
                self._finish(request, Finish(request.ended))
            return
        if isinstance(request.inbox[0], TokenInputs) and not (admitted or request.request_class is RequestClass.LIVE):
            return
        rows, history, limit = request.inbox.popleft(), request.history, self._scheduler_config.max_model_len
        if isinstance(rows, EndTurn):
            turn = Finish(request.ended, usage=request.usage - request.usage_before_turn)
            self._outbox.append(StageOutput(request.id, request.epoch, turn=turn))
            request.usage_before_turn = copy(request.usage)
            self._proceed(request)
            return
        history.token_ids += rows.token_ids
        history.pictures += [media.data for media in rows.media]
        try:
            if rows.context is not None or any(media.encoded for media in rows.media):
                raise EngineError("a vllm stage takes only tokens and pictures")
            sampling = sampling_arguments(request.sampling, request.end_tokens, limit, history.drawn)
        except Exception as error:
            self._finish(request, failure_of(error))
            return
        answer = request.answer = _Answer(request, OutputProcessor(self._decode, request.sampling, request.end_tokens))
        answer.task = self._client.generate(
            answer, list(history.token_ids), list(history.pictures), sampling, request.request_class
        )

    def _receive(self, answer: _Answer, tokens: Tokens) -> None:
        request, writer, history = answer.request, answer.writer, answer.request.history
        items: list[OutputItem] = []
        end: EndReason | None = None
        for index, token in enumerate(tokens.token_ids):
            _count(answer, tokens)
            written, end = writer.push(token, tokens.logprobs[index] if tokens.logprobs else None)
            items += written
            if not writer.stopped:
                history.token_ids.append(token)
            if end:
                break
            history.counted += 1
        if items:
            self._send(request, items, end)

    def _cut_short(self, answer: _Answer, finish: Finish) -> None:
        """vLLM ended an answer that no end token, stop string or limit of the request had ended."""
        request = answer.request
        held = answer.writer.flush()
        if finish.reason == "stop":
            self._send(request, held, "stop")
            return
        if held and not finish.failed:
            self._send(request, held, None)
        if not finish.failed:
            limit = self._scheduler_config.max_model_len
            finish = Finish("context_full", f"the prompt and a reply do not fit in the context of {limit}")
        self._finish(request, finish)

    def _send(self, request: _Request, items: list[OutputItem], end: EndReason | None) -> None:
        self._outbox.append(StageOutput(request.id, request.epoch, items, end))
        if end:
            request.ended = end
            _release(request)
            self._proceed(request)

    def _interrupt(self, request: _Request) -> None:
        _release(request)
        self._outbox = [output for output in self._outbox if output.request_id != request.id]

    def _finish(self, request: _Request, finish: Finish) -> None:
        del self._requests[request.id]
        _release(request)
        now = time.monotonic()
        began = request.answered_at or now
        finish = replace(finish, usage=request.final_usage(), queue_s=began - request.arrived_at, busy_s=now - began)
        self._outbox.append(StageOutput(request.id, request.epoch, finish=finish))


def _count(answer: _Answer, tokens: Tokens) -> None:
    """One more token, and with an answer's first, the rows that are new in its prompt."""
    request, usage, history = answer.request, answer.request.usage, answer.request.history
    if answer.writer.length:
        usage.computed_tokens += 1
    else:
        request.answered_at = request.answered_at or time.monotonic()
        usage.prompt_tokens += tokens.prompt_rows - history.counted
        usage.cached_tokens += max(0, tokens.cached_rows - history.counted)
        usage.computed_tokens += tokens.prompt_rows - tokens.cached_rows
        history.counted = tokens.prompt_rows
    usage.generated_tokens += 1
    history.drawn += 1


def _release(request: _Request) -> None:
    if request.answer is not None:
        request.answer.task.cancel()
        request.answer = None
