"""The one scheduler: continuous batching, chunked prefill and bounded steps, for every kind of stage."""

import time
from collections.abc import Collection, Sequence
from dataclasses import dataclass

from omnirt.core.block_pool import BlockPool
from omnirt.core.kv_cache_manager import KVCacheManager
from omnirt.core.policy import PriorityLevel, TokenBudget
from omnirt.core.request import Request, ScheduledRequest
from omnirt.device.platform import Platform
from omnirt.protocol.stage import MultiModalItem
from omnirt.runner.interfaces import AutoregressiveModel, StageModel, StepOutput

_LAST_STEPS = 4  # A prompt within so many times `max_num_batched_tokens` is read to its end; longer ones take turns.
# Encoding and prefill may go on this long between two decodes, so that answers begin sooner and more share each decode.
_BETWEEN_DECODES_S = 0.4
_UNDECIDED = StepOutput()


@dataclass(frozen=True, slots=True)
class SchedulerConfig:
    max_num_seqs: int
    max_num_batched_tokens: int
    max_model_len: int = 0
    kv_blocks: int = 0
    prefix_caching: bool = True
    graphs: bool = True
    session_slots: int = 0  # beside `max_num_seqs`, for live requests alone
    step_s: float | None = None  # Prefill and encoders are cut into steps of about this length.

    @property
    def slots(self) -> int:
        return self.max_num_seqs + self.session_slots


class Scheduler:
    def __init__(self, scheduler_config: SchedulerConfig, platform: Platform, model: StageModel) -> None:
        pool = BlockPool(scheduler_config.kv_blocks, platform.block_size, platform.cached_share)
        if pool.blocks_for(scheduler_config.max_model_len) > scheduler_config.kv_blocks:
            raise ValueError(
                f"{scheduler_config.kv_blocks} KV blocks cannot hold one request of {scheduler_config.max_model_len} rows"
            )
        self._scheduler_config, self._pool, self._model = scheduler_config, pool, model
        self._budget: TokenBudget | None = None
        self._encodes_for_s = 0.0
        if isinstance(model, AutoregressiveModel):
            self._replayable = True
            self._step_size, self._encode_batch = scheduler_config.max_num_batched_tokens, model.encode_batch
            if scheduler_config.step_s:
                self._budget = TokenBudget(scheduler_config.step_s)
                if model.has_encode_stepwise:  # The last part may begin just before the time is up.
                    self._encodes_for_s, self._encode_batch = scheduler_config.step_s / 2, 0
        else:
            self._replayable = False
            self._step_size, self._encode_batch = model.batch_size, 0
        self.kv_cache_manager = KVCacheManager(
            pool,
            scheduler_config.max_num_seqs,
            scheduler_config.session_slots,
            scheduler_config.prefix_caching,
            self._replayable,
        )
        self._most_requests = min(self._step_size, scheduler_config.max_num_seqs)
        self._overlap_scheduling = self._replayable and platform.asynchronous
        self._prefill_is_expensive = (
            not platform.asynchronous
        )  # A step with a prompt in it takes as long as many decodes.
        self._nearly_read: str | None = None
        self._began_at = self._decoded_at = 0.0

    def schedule(self, requests: Collection[Request]) -> list[ScheduledRequest]:
        """The next step for `requests`, which come oldest first."""
        self._began_at = now = time.monotonic()
        if isinstance(self._model, AutoregressiveModel) or self._model.keeps_slot:
            stalled = self.kv_cache_manager.assign(requests, now)
            decodes, prompts = self._ready([r for r in requests if r not in stalled] if stalled else requests, now)
        else:
            waiting = [request for request in requests if request.allocation is None]
            decodes, prompts = self._of_one_step(self._by_priority(waiting, now)[: self._most_requests], [], now)
            decodes = [request for request in decodes if self.kv_cache_manager.take(request, now)]
        if self._encodes_for_s and (work := self._encoding(decodes + prompts, now)):
            return [work]
        may_wait = self._budget and prompts and now - self._decoded_at < _BETWEEN_DECODES_S
        if (
            may_wait
            and all(r.scheduling.rank(now) >= PriorityLevel.STANDARD for r in decodes)
            and (step := self._cut([], prompts))
        ):
            return step
        self._decoded_at = now
        step = self._cut(decodes, prompts)
        # With rows left over, the next step is a pass of its own, which the decodes may as well share.
        if (
            self._overlap_scheduling
            and len(step) == len(decodes) + len(prompts)
            and all(work.samples and self._make_room(work) for work in step)
        ):
            for work in step:
                work.overlap = True
        return step

    def complete(self, step: Sequence[ScheduledRequest]) -> list[ScheduledRequest]:
        """Account for a step that has returned, and give the work of requests that have not gone or started again."""
        size, now, current, tokens = self._pool.block_size, time.monotonic(), [], 0
        for work in step:
            request, allocation, decision = work.request, work.allocation, work.output
            allocation.in_flight = False
            if request.allocation is not allocation:
                self.kv_cache_manager.free(allocation)
                continue
            current.append(work)
            rows, usage = work.end - work.start, request.usage
            request.scheduling.served(now, decision.generated, rows, not (rows or decision.items or decision.end))
            if decision.failure:
                continue
            tokens += rows
            request.computed = work.end
            request.pending -= rows
            usage.computed_tokens += rows
            usage.generated_tokens += decision.generated
            if decision.taken:
                usage.prompt_tokens += decision.taken
                usage.computed_tokens += decision.taken
            if allocation.encoded:
                for media in work.media:
                    if media.length and media.offset + media.length <= work.end:
                        allocation.encoded.pop(media, None)
            if work.end % size < rows and self._scheduler_config.prefix_caching:
                keys = request.history.block_keys(work.end, size)
                for index in range(work.start // size, len(keys)):
                    self._pool.publish(allocation.blocks[index], keys[index])
        if self._budget and tokens:
            self._budget.record(tokens, now - self._began_at)
        return current

    def _make_room(self, work: ScheduledRequest) -> bool:
        """Whether there is a place for the row after `work`. A decode takes its next block a step early."""
        if work.end >= self._scheduler_config.max_model_len:
            return False
        if work.end < len(work.allocation.blocks) * self._pool.block_size:
            return True
        if len(work.token_ids) == 1 and (blocks := self._pool.take(1)):
            work.allocation.blocks.extend(blocks)
            return True
        return False

    def _by_priority(self, requests: list[Request], now: float) -> list[Request]:
        """Those with work. Speech that is far ahead of playback gets a step only if nothing else wants one."""
        ready = [request for request in requests if request.pending and not request.scheduling.paused]
        near = [request for request in ready if not request.scheduling.far_ahead(now, False)]
        return sorted(near or ready, key=lambda request: request.scheduling.priority(now))

    def _ready(self, requests: Collection[Request], now: float) -> tuple[list[Request], list[Request]]:
        """Those that have one row to run and those that have more, each in the order of service."""
        decodes: list[Request] = []
        prompts: list[Request] = []
        ahead: list[Request] = []
        alike, rank = True, next((request.scheduling.own_rank for request in requests), None)
        for request in requests:
            allocation, scheduling = request.allocation, request.scheduling
            if allocation is None or allocation.in_flight or scheduling.paused:
                continue
            if scheduling.own_rank is not rank or scheduling.underrun_at:
                alike = False
            if request.pending == 1:
                (ahead if scheduling.underrun_at and scheduling.far_ahead(now, self._replayable) else decodes).append(
                    request
                )
            elif request.pending:
                prompts.append(request)
        if not alike:
            decodes, prompts = self._of_one_step(decodes if decodes or prompts else ahead, prompts, now)
        if len(decodes) + len(prompts) > self._most_requests or not self._replayable:  # Else they all run at once.
            decodes.sort(key=lambda request: request.scheduling.priority(now))
        if prompts:
            prompts.sort(key=lambda r: (r.scheduling.rank(now), r.id != self._nearly_read, r.scheduling.deadline))
            if prompts[0].id == self._nearly_read:
                self._nearly_read = None
        return decodes, prompts

    def _of_one_step(
        self, decodes: list[Request], prompts: list[Request], now: float
    ) -> tuple[list[Request], list[Request]]:
        """Leave out what would slow the step down for somebody who is waiting for it."""
        ranks = [request.scheduling.rank(now) for request in decodes + prompts]
        first = min(ranks, default=PriorityLevel.BATCH)
        if first > (PriorityLevel.INTERACTIVE if self._prefill_is_expensive else PriorityLevel.AUDIO):
            return decodes, prompts
        if self._prefill_is_expensive:
            # Sessions and streams that are about to run dry gain more from sharing their decodes than they lose.
            last = PriorityLevel.AUDIO if PriorityLevel.LIVE_AUDIO <= first <= PriorityLevel.AUDIO else first
            last_prompt = first
        else:
            last, last_prompt = PriorityLevel.BATCH, PriorityLevel.INTERACTIVE
        return (
            [request for request, rank in zip(decodes, ranks, strict=False) if rank <= last],
            [request for request, rank in zip(prompts, ranks[len(decodes) :], strict=True) if rank <= last_prompt],
        )

    def _encoding(self, requests: list[Request], now: float) -> ScheduledRequest | None:
        """A step for the next part of some request's encoder, unless the others should have this one."""
        needs = {}
        for request in requests:
            assert request.allocation is not None
            if media := request.allocation.unencoded(request.history.media_in(request.computed, request.computed + 1)):
                needs[request] = media[:1]
        if not needs:
            return None
        request = min(needs, key=lambda request: request.scheduling.priority(now))
        if len(needs) < len(requests) and (request.scheduling.live or now - self._decoded_at > _BETWEEN_DECODES_S):
            return None
        assert request.allocation is not None
        request.allocation.in_flight, at = True, request.computed
        work = ScheduledRequest(
            request, request.allocation, request.state, None, at, at, [], needs[request], False, _UNDECIDED
        )
        work.encodes_for_s = self._encodes_for_s
        return work

    def _cut(self, decodes: list[Request], prompts: list[Request]) -> list[ScheduledRequest]:
        """As much of each request in turn as fits in a step's rows and runs of the encoder.

        Decodes come first, so that a long prompt never holds up a stream.
        """
        rows, encodes = self._step_size, self._encode_batch
        if (
            prompts and len(decodes) >= self._scheduler_config.max_num_seqs
        ):  # Sessions have slots beyond a step's width.
            decodes = decodes[: max(1, self._scheduler_config.max_num_seqs - 1)]
        if self._budget:
            rows = min(rows, max(self._budget.tokens, len(decodes) + self._budget.tokens // 2))
        step: list[ScheduledRequest] = []
        for request in decodes + prompts:
            allocation, history = request.allocation, request.history
            assert allocation is not None
            start, length = request.computed, len(history.token_ids)
            end = length if request.pending <= rows else start + rows
            media: Sequence[MultiModalItem] = ()
            if history.has_media:
                media = history.media_in(start, end)
                unencoded = allocation.unencoded(media)
                if len(unencoded) > encodes:
                    first_left = unencoded[encodes]
                    end, media = first_left.offset, media[: media.index(first_left)]
                    if end <= start:
                        continue
                encodes = max(0, encodes - len(unencoded))
            if end < length:
                if self._prefill_is_expensive and any(len(other.token_ids) > 1 and other.samples for other in step):
                    break  # Part of a prompt would only delay the first token of a whole one.
                if length - end <= _LAST_STEPS * self._step_size:
                    self._nearly_read = request.id
            allocation.in_flight, tokens = True, history.token_ids[start:end]
            work = ScheduledRequest(
                request, allocation, request.state, request.input, start, end, tokens, media, end == length, _UNDECIDED
            )
            if allocation.ahead:
                (work.hidden, work.last), allocation.ahead = allocation.ahead, None
            step.append(work)
            rows -= end - start or 1
            if not rows or len(step) == self._most_requests:
                break
        return step
