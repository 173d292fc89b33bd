"""The model's calls within one step. They touch only the step's `Work`, and a failure stays with its request."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from omnirt.kernels.operands import BatchLayout, KvLayer, PagedBatch
from omnirt.platforms.base import Platform
from omnirt.runtime.failure import failure_of
from omnirt.runtime.messages import Rows
from omnirt.runtime.model import Autoregressive, Decision, Proposal, RowBatch, Span, Stepwise
from omnirt.runtime.request import Work


def run_stepwise(model: Stepwise[Any, Any], step: Sequence[Work]) -> None:
    def run(step: Sequence[Work]) -> None:
        for work, decision in zip(step, model.step([(work.state, work.input) for work in step]), strict=True):
            work.decision = decision

    _apart(run, step)


@dataclass(frozen=True, slots=True)
class Passes:
    """An autoregressive step: encode, compute, decide."""

    model: Autoregressive[Any, Any]
    platform: Platform
    cache: Sequence[KvLayer]
    attention_metadata: Callable[[BatchLayout], PagedBatch]
    forward: Callable[[RowBatch], Tensor]

    def run(self, step: Sequence[Work]) -> None:
        for work in step:
            work.hidden, work.lease.ahead = work.lease.ahead, None
        _apart(self._encode, [work for work in step if work.media and work.unencoded])
        _apart(self._compute, [work for work in step if work.hidden is None])
        _apart(self._decide, [work for work in step if work.decides])

    def _encode(self, step: Sequence[Work]) -> None:
        owners = [(work, media) for work in step for media in work.unencoded]
        for (work, media), output in zip(owners, self.model.encode([media for _, media in owners]), strict=True):
            work.lease.encoded[media] = output

    def _compute(self, step: Sequence[Work]) -> None:
        token_ids: list[int] = []
        positions: list[int] = []
        embeddings, spans = [], []
        for work in step:
            row, context = len(token_ids), None
            for media in work.media:
                data = self.platform.upload(media.data) if media.encoded else work.lease.encoded[media]
                if not media.length:
                    context = data
                    continue
                first = max(media.offset, work.start)
                embeddings.append((row + first - work.start, data[first - media.offset : work.end - media.offset]))
            token_ids += work.token_ids
            positions += range(work.start, work.end)
            spans.append(Span(work.state, slice(row, len(token_ids)), work.start, context))
        ids, places = self.platform.upload(torch.tensor([token_ids, positions]))
        attention = self._attention([(work.lease.blocks, work.start, work.end) for work in step])
        hidden = self.forward(RowBatch(ids, places, embeddings, spans, attention, self.cache))
        for work, span in zip(step, spans, strict=True):
            work.hidden = hidden[span.rows]

    def _decide(self, step: Sequence[Work]) -> None:
        last_rows = torch.stack([work.hidden[-1] for work in step if work.hidden is not None])
        decided = self.model.decide(last_rows, [work.state for work in step])
        if isinstance(decided, Proposal):
            decided = self._conclude(step, decided)
        for work, decision in zip(step, decided, strict=True):
            work.decision = decision

    def _conclude(self, step: Sequence[Work], proposal: Proposal) -> list[Decision]:
        """Queue the next rows behind the draw, so that the device works while the host decides and schedules.

        A wrong guess costs nothing else: its KV lies past the computed rows, where the true row overwrites it, and a
        block's next holder queues behind it.
        """
        ahead = None
        if all(work.runs_ahead and all(media.length for media in work.media) for work in step):
            spans = [Span(work.state, slice(row, row + 1), work.end, None) for row, work in enumerate(step)]
            places = self.platform.upload(torch.tensor([work.end for work in step]))
            attention = self._attention([(work.lease.blocks, work.end, work.end + 1) for work in step])
            ahead = self.forward(RowBatch(proposal.draw.tokens, places, [], spans, attention, self.cache))
        tokens = proposal.draw.wait()
        decisions = proposal.conclude(tokens)
        for row, (work, decision) in enumerate(zip(step, decisions, strict=True)):
            if ahead is not None and decision.feed == Rows([tokens[row]]):
                work.lease.ahead = ahead[row : row + 1]
        return decisions

    def _attention(self, sequences: Sequence[tuple[list[int], int, int]]) -> PagedBatch:
        return self.attention_metadata(BatchLayout.of(sequences, self.platform.block_size))


def _apart(phase: Callable[[Sequence[Work]], None], step: Sequence[Work]) -> None:
    """Run a phase on the work that has not failed. If it raises, find out for whom."""
    step = [work for work in step if work.decision.failure is None]
    try:
        if step:
            phase(step)
        return
    except Exception as error:
        if len(step) == 1:
            step[0].decision = Decision(failure=failure_of(error))
            return
    # Outside the handler, so that the failed attempt's tensors are free again.
    for work in step:
        _apart(phase, [work])
