"""The model's calls within one step. They touch only the step's `ScheduledRequest`, and a failure stays with its request."""

import time
import traceback
from collections.abc import Callable, Sequence
from itertools import chain
from typing import Any

import torch
from msgspec import Struct
from torch import Tensor

from omnirt.core.request import ScheduledRequest
from omnirt.device.platform import Platform
from omnirt.errors import InvalidRequestError, OmnirtError
from omnirt.kernels.operands import BatchLayout, KvLayer, PagedBatch, packed
from omnirt.protocol.stage import Finish
from omnirt.runner.interfaces import AsyncStepOutput, AutoregressiveModel, ForwardBatch, StepOutput, StepwiseModel


def run_stepwise(model: StepwiseModel[Any, Any], step: Sequence[ScheduledRequest]) -> None:
    def run(step: Sequence[ScheduledRequest]) -> None:
        for work, decision in zip(step, model.step([(work.state, work.input) for work in step]), strict=True):
            work.output = decision

    run_isolated(run, step, step)


class StepExecutor(Struct, frozen=True):
    """An autoregressive step: encode, compute, decide."""

    model: AutoregressiveModel[Any, Any]
    platform: Platform
    cache: Sequence[KvLayer]
    attention_metadata: Callable[[BatchLayout], PagedBatch]
    forward: Callable[[ForwardBatch], Tensor]

    def run(self, step: Sequence[ScheduledRequest]) -> None:
        if step[0].encodes_for_s:
            run_isolated(self._encode_part, step, step)
            return
        step = run_isolated(
            self._encode, step, [work for work in step if work.media and work.allocation.unencoded(work.media)]
        )
        step = run_isolated(self._compute, step, [work for work in step if work.hidden is None])
        run_isolated(self._decide, step, [work for work in step if work.samples])

    def _encode(self, step: Sequence[ScheduledRequest]) -> None:
        owners = [(work, media) for work in step for media in work.allocation.unencoded(work.media)]
        for (work, media), output in zip(owners, self.model.encode([media for _, media in owners]), strict=True):
            work.allocation.encoded[media] = output

    def _encode_part(self, step: Sequence[ScheduledRequest]) -> None:
        (work,) = step
        allocation, (media,), until = work.allocation, work.media, time.monotonic() + work.encodes_for_s
        allocation.encoding = allocation.encoding or self.model.encode_stepwise(media)
        try:
            next(allocation.encoding)
            while time.monotonic() < until:
                next(allocation.encoding)
        except StopIteration as end:
            allocation.encoded[media], allocation.encoding = end.value, None

    def _compute(self, step: Sequence[ScheduledRequest]) -> None:
        token_ids: list[int] = []
        embeddings, contexts = [], {}
        for work in step:
            if work.media:
                row, start = len(token_ids), work.start
                for media in work.media:
                    data = self.platform.upload(media.data) if media.encoded else work.allocation.encoded[media]
                    if media.length:
                        first = max(media.offset, start)
                        embeddings.append((row + first - start, data[first - media.offset : work.end - media.offset]))
                    else:
                        contexts[row] = data
            token_ids += work.token_ids
            work.last = len(token_ids) - 1
        starts, ends, rows = [work.start for work in step], [work.end for work in step], len(token_ids)
        positions = starts if rows == len(step) else chain(*map(range, starts, ends))
        ids, places = self._upload([*token_ids, *positions]).split_with_sizes((rows, rows))
        states, attention = [work.state for work in step], self._attention(step, starts, ends)
        hidden = self.forward(ForwardBatch(ids, places, embeddings, states, contexts, attention, self.cache))
        for work in step:
            work.hidden = hidden

    def _decide(self, step: Sequence[ScheduledRequest]) -> None:
        states = [work.state for work in step]
        decided = self.model.sample(_last_rows(step), states)
        if isinstance(decided, AsyncStepOutput):
            decided = self._conclude(step, states, decided)
        for work, decision in zip(step, decided, strict=True):
            work.output = decision

    def _conclude(
        self, step: Sequence[ScheduledRequest], states: list[Any], proposal: AsyncStepOutput
    ) -> list[StepOutput]:
        """Queue the next rows behind the draw, so that the device works while the host decides and schedules.

        A wrong guess costs nothing else: its KV lies past the computed rows, where the true row overwrites it, and a
        block's next holder queues behind it.
        """
        ahead = None
        if step[0].overlap and not [work for work in step if work.media and not work.media[0].length]:  # No context.
            starts = [work.end for work in step]
            places, attention = self._upload(starts), self._attention(step, starts, [start + 1 for start in starts])
            ahead = self.forward(ForwardBatch(proposal.sampled.tokens, places, [], states, {}, attention, self.cache))
        tokens = proposal.sampled.wait()
        decisions = proposal.resolve(tokens)
        if ahead is not None:
            for row, (work, decision) in enumerate(zip(step, decisions, strict=True)):
                if decision.token == tokens[row]:
                    work.allocation.ahead = ahead, row
        return decisions

    def _upload(self, numbers: list[int]) -> Tensor:
        return self.platform.upload(torch.frombuffer(packed("q", numbers), dtype=torch.int64))

    def _attention(self, step: Sequence[ScheduledRequest], starts: list[int], ends: list[int]) -> PagedBatch:
        tables: list[Sequence[int]] = [work.allocation.blocks for work in step]
        return self.attention_metadata(BatchLayout.of_columns(tables, starts, ends, self.platform.block_size))


def _last_rows(step: Sequence[ScheduledRequest]) -> Tensor:
    """Rows that lie side by side are taken together; in a step of decodes, that is all of them."""
    runs: list[tuple[Tensor, int, int]] = []
    hidden, first, end = step[0].hidden, 0, 0
    for work in step:
        if work.last != end or work.hidden is not hidden:
            if hidden is not None and end > first:
                runs.append((hidden, first, end))
            hidden, first, end = work.hidden, work.last, work.last
        end += 1
    assert hidden is not None
    if runs:
        return torch.cat([*(earlier[start:stop] for earlier, start, stop in runs), hidden[first:end]])
    return hidden if end - first == hidden.shape[0] else hidden[first:end].clone()


def run_isolated(
    phase: Callable[[Sequence[ScheduledRequest]], None],
    step: Sequence[ScheduledRequest],
    chosen: Sequence[ScheduledRequest],
) -> Sequence[ScheduledRequest]:
    """Run a phase for some of a step. If it raises, find out for whom, and give the step without them."""
    try:
        if chosen:
            phase(chosen)
        return step
    except Exception as error:
        if len(chosen) == 1:
            chosen[0].output = StepOutput(failure=failure_of(error))
    # Outside the handler, so that the failed attempt's tensors are free again.
    if len(chosen) > 1:
        for work in chosen:
            run_isolated(phase, (), [work])
    return [work for work in step if not work.output.failure]


def failure_of(error: Exception) -> Finish:
    """Only text is kept: a traceback would hold on to the step's tensors."""
    if isinstance(error, InvalidRequestError):
        return Finish("invalid", error.cause, error.param)
    if isinstance(error, OmnirtError):
        return Finish("error", str(error))
    return Finish("error", f"{type(error).__name__}: {error}", traceback="".join(traceback.format_exception(error)))
