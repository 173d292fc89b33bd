"""The model's calls within one step. They touch only the step's `Work`, and a failure stays with its request."""

from array import array
from collections.abc import Callable, Sequence
from typing import Any

import torch
from msgspec import Struct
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


class Passes(Struct, frozen=True):
    """An autoregressive step: encode, compute, decide."""

    model: Autoregressive[Any, Any]
    platform: Platform
    cache: Sequence[KvLayer]
    attention_metadata: Callable[[BatchLayout], PagedBatch]
    forward: Callable[[RowBatch], Tensor]

    def run(self, step: Sequence[Work]) -> None:
        for work in step:
            if ahead := work.lease.ahead:
                (work.hidden, work.row), work.lease.ahead = ahead, None
        _apart(self._encode, [work for work in step if work.media and work.unencoded])
        _apart(self._compute, [work for work in step if work.hidden is None and not work.decision.failure])
        _apart(self._decide, [work for work in step if work.decides and not work.decision.failure])

    def _encode(self, step: Sequence[Work]) -> None:
        owners = [(work, media) for work in step for media in work.unencoded]
        for (work, media), output in zip(owners, self.model.encode([media for _, media in owners]), strict=True):
            work.lease.encoded[media] = output

    def _compute(self, step: Sequence[Work]) -> None:
        token_ids: list[int] = []
        positions: list[int] = []
        embeddings, spans, sequences = [], [], []
        for work in step:
            work.row = row = len(token_ids)
            start, end, context = work.start, work.end, None
            for media in work.media:
                data = self.platform.upload(media.data) if media.encoded else work.lease.encoded[media]
                if not media.length:
                    context = data
                    continue
                first = max(media.offset, start)
                embeddings.append((row + first - start, data[first - media.offset : end - media.offset]))
            token_ids += work.token_ids
            positions += range(start, end)
            spans.append(Span(work.state, slice(row, row + end - start), start, context))
            sequences.append((work.lease.blocks, start, end))
        sent, rows = self._upload(token_ids + positions), len(token_ids)
        batch = RowBatch(sent[:rows], sent[rows:], embeddings, spans, self._attention(sequences), self.cache)
        hidden = self.forward(batch)
        for work in step:
            work.hidden = hidden

    def _decide(self, step: Sequence[Work]) -> None:
        decided = self.model.decide(_last_rows(step), [work.state for work in step])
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
        if all(work.runs_ahead and (not work.media or work.media[0].length) for work in step):  # No context.
            spans = [Span(work.state, slice(row, row + 1), work.end, None) for row, work in enumerate(step)]
            places = self._upload([work.end for work in step])
            attention = self._attention([(work.lease.blocks, work.end, work.end + 1) for work in step])
            ahead = self.forward(RowBatch(proposal.draw.tokens, places, [], spans, attention, self.cache))
        tokens = proposal.draw.wait()
        decisions = proposal.conclude(tokens)
        if ahead is not None:
            for row, (work, decision) in enumerate(zip(step, decisions, strict=True)):
                if decision.feed == Rows([tokens[row]]):
                    work.lease.ahead = ahead, row
        return decisions

    def _upload(self, numbers: list[int]) -> Tensor:
        # `torch.tensor` reads a list several times slower.
        return self.platform.upload(torch.frombuffer(array("q", numbers), dtype=torch.int64))

    def _attention(self, sequences: Sequence[tuple[list[int], int, int]]) -> PagedBatch:
        return self.attention_metadata(BatchLayout.of(sequences, self.platform.block_size))


def _last_rows(step: Sequence[Work]) -> Tensor:
    """Rows that lie side by side are taken together; in a step of decodes, that is all of them."""
    runs: list[tuple[Tensor, int, int]] = []
    hidden, first, end = step[0].hidden, 0, 0
    for work in step:
        last = work.row + work.end - work.start - 1
        if last != end or work.hidden is not hidden:
            if hidden is not None and end > first:
                runs.append((hidden, first, end))
            hidden, first = work.hidden, last
        end = last + 1
    assert hidden is not None
    if runs:
        return torch.cat([*(earlier[start:stop] for earlier, start, stop in runs), hidden[first:end]])
    return hidden if end - first == hidden.shape[0] else hidden[first:end].clone()


def _apart(phase: Callable[[Sequence[Work]], None], step: Sequence[Work]) -> None:
    """Run a phase. If it raises, find out for whom."""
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
