"""Any order of operations, with several steps in flight, against a model that reads its whole cache back."""

from collections import Counter
from dataclasses import dataclass, field
from functools import partial

import torch
from hypothesis import HealthCheck, settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule
from msgspec import Struct

from omnirt.core.request import StepOutput
from omnirt.core.scheduler import SchedulerConfig
from omnirt.device.platform import KvShape
from omnirt.protocol.outputs import TextDelta
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import Append, EndInput, MultiModalItem, ReplacePrompt, Snapshot, TokenInputs
from omnirt.runner.interfaces import AsyncStepOutput, AutoregressiveModel
from omnirt.runner.model_runner import ModelRunner
from omnirt.runner.sampler import SamplerOutput
from omnirt.testing.reference import ReferencePlatform

CONTEXT, ANSWER = 16, 3


class SmallBlocks(ReferencePlatform):
    block_size = 2


class Asynchronous(SmallBlocks):
    asynchronous = True


class Labels(Struct):
    a: int = 0
    b: int = 0


def next_token(cells):
    return hash(tuple(cells)) % 2


class CacheEchoModel(AutoregressiveModel):
    """Stores each token in the cache. A generated token's text lists what the cache held, and the payload."""

    payload_type, takes_snapshots, kv_shape = Labels, True, KvShape(1, 1, 1)

    def open(self, sampling):
        return {}

    def add_input(self, state, update):
        if update:
            state.update(labels=update.payload, left=ANSWER)
        return StepOutput(feed=update and update.inputs)

    def encode(self, media):
        return [item.data for item in media]

    def forward(self, batch):
        cells, cache = batch.token_ids.float(), batch.cache[0].keys
        for index, values in batch.embeddings:
            cells[index : index + len(values)] = values
        cache.view(-1)[batch.attention.slots] = cells
        hidden = torch.full((len(cells), CONTEXT), -1.0)
        for request, table, length in zip(
            batch.slices, batch.attention.block_tables, batch.attention.context_lengths, strict=True
        ):
            hidden[request.tokens, :length] = cache[table].flatten()[:length]
        return hidden

    def sample(self, hidden, states):
        read = [index[index >= 0].int().tolist() for index in hidden]
        sampled = SamplerOutput(torch.tensor([*map(next_token, read)]), torch.zeros(1), ReferencePlatform())
        return AsyncStepOutput(sampled, partial(self.resolve, states, read))

    def resolve(self, states, read, tokens):
        outputs = []
        for state, cells, token in zip(states, read, tokens, strict=True):
            state["left"] -= 1
            text = TextDelta(f"{cells} {state['labels']}", token)
            outcome = {"token": token} if state["left"] else {"end": "stop"}
            outputs.append(StepOutput([text], generated=1, **outcome))
        return outputs


@dataclass
class Expected:
    """The output that a request must give in its current epoch, computed with no cache and no scheduler."""

    epoch: int = 0
    cells: list = field(default_factory=list)
    payload: dict = field(default_factory=dict)
    texts: list = field(default_factory=list)
    closed: bool = False

    def add(self, inputs, payload):
        self.payload = payload
        cells = list(inputs.token_ids)
        for media in inputs.media:
            cells[media.offset : media.offset + media.length] = media.data.int().tolist()
        for _ in range(ANSWER if cells else 0):
            self.cells += cells
            if len(self.cells) > CONTEXT:
                return
            self.texts.append(f"{self.cells} {Labels(**payload)}")
            cells = [next_token(self.cells)]


@st.composite
def inputs(draw):
    token_ids = draw(st.lists(st.integers(0, 1), min_size=1, max_size=7))
    if draw(st.booleans()):
        return TokenInputs(token_ids)
    offset, content = draw(st.integers(0, len(token_ids) - 1)), draw(st.integers(5, 6))
    length = draw(st.integers(1, len(token_ids) - offset))
    key = bytes([content]) if draw(st.booleans()) else None
    return TokenInputs(token_ids, [MultiModalItem(torch.full([length], float(content)), key, offset, length)])


payloads = st.dictionaries(st.sampled_from("ab"), st.integers(1, 9))
picks = st.integers(0, 99)


class Machine(RuleBasedStateMachine):
    def __init__(self):
        super().__init__()
        self.live, self.in_flight, self.count = {}, [], 0
        self.choose(SmallBlocks)

    @initialize(platform=st.sampled_from([SmallBlocks, Asynchronous]))
    def choose(self, platform):
        self.runner = ModelRunner(CacheEchoModel(), platform(), SchedulerConfig(3, 5, CONTEXT, 10), torch.float32)

    def pick(self, number, only_open=False):
        names = [name for name, expected in self.live.items() if not (only_open and expected.closed)]
        return (name := names[number % len(names)], self.live[name]) if names else (None, None)

    @rule(inputs=inputs(), payload=payloads)
    def add(self, inputs, payload):
        self.count += 1
        self.live[name := str(self.count)] = Expected()
        self.runner.submit(name, SamplingParams())
        self.runner.update(name, Append(inputs, payload))
        self.live[name].add(inputs, payload)

    @rule(number=picks, inputs=inputs(), payload=payloads)
    def append(self, number, inputs, payload):
        name, expected = self.pick(number, only_open=True)
        if name:
            self.runner.update(name, Append(inputs, payload))
            expected.add(inputs, expected.payload | payload)

    @rule(number=picks, payload=payloads)
    def snapshot(self, number, payload):
        name, expected = self.pick(number, only_open=True)
        if name:
            self.runner.update(name, Snapshot(payload))
            expected.add(TokenInputs(), payload)

    @precondition(lambda self: self.live)
    @rule(number=picks, inputs=inputs(), payload=payloads)
    def replace(self, number, inputs, payload):
        name, old = self.pick(number)
        self.runner.update(name, ReplacePrompt(inputs, payload))
        self.live[name] = Expected(old.epoch + 1)
        self.live[name].add(inputs, payload)

    @rule(number=picks)
    def end_input(self, number):
        name, expected = self.pick(number, only_open=True)
        if name:
            self.runner.update(name, EndInput())
            expected.closed = True

    @precondition(lambda self: self.live)
    @rule(number=picks)
    def abort(self, number):
        name, _ = self.pick(number)
        self.runner.abort(name)
        del self.live[name]

    @rule(number=picks)
    def preempt(self, number):
        if holders := [r for r in self.runner._requests.values() if r.allocation and not r.allocation.in_flight]:
            self.runner._scheduler.admission._preempt(holders[number % len(holders)])

    @rule()
    def start_step(self):
        if step := self.runner.start_step():
            self.in_flight.append(step)

    @precondition(lambda self: self.in_flight)
    @rule(number=picks)
    def finish_step(self, number):
        step = self.in_flight.pop(number % len(self.in_flight))
        self.runner.run_step(step)
        self.runner.finish_step(step)

    @rule(count=st.integers(1, 6))
    def run(self, count):
        for _ in range(count):
            self.start_step()
            if self.in_flight:
                self.finish_step(-1)

    @invariant()
    def output_is_current_and_right(self):
        for output in self.runner.poll():
            expected = self.live[output.request_id]
            assert output.epoch == expected.epoch
            for item in output.items:
                assert item.text == expected.texts.pop(0)
            if output.finish:
                assert not expected.texts
                assert output.finish.reason == ("context_full" if len(expected.cells) > CONTEXT else "stop")
                assert 0 <= output.finish.usage.cached_tokens <= output.finish.usage.prompt_tokens
                del self.live[output.request_id]

    @invariant()
    def every_block_is_in_exactly_one_place(self):
        manager, pool = self.runner._kv_cache_manager, self.runner._kv_cache_manager.pool
        allocations = {r.allocation for r in self.runner._requests.values() if r.allocation}
        allocations |= {scheduled.allocation for step in self.in_flight for scheduled in step}
        references = Counter(block for allocation in allocations for block in allocation.blocks)
        assert pool._ref_counts == [references[block] for block in range(pool.num_blocks)]
        assert sorted([*references, *pool._free, *pool._cached]) == list(range(pool.num_blocks))
        assert manager.slots_used == len(allocations) <= 3

    @invariant()
    def pending_tokens_are_those_not_computed(self):
        assert all(r.num_pending == len(r.history) - r.num_computed for r in self.runner._requests.values())

    def teardown(self):
        self.output_is_current_and_right()
        for _ in self.live:
            self.end_input(0)
        for _ in range(2000):
            if not (self.live or self.in_flight):
                break
            self.run(1)
            self.output_is_current_and_right()
        assert not self.live, "a request never finished"
        assert self.runner.stats().running == self.runner.stats().blocks_used == 0


TestMachine = Machine.TestCase
TestMachine.settings = settings(
    max_examples=300, stateful_step_count=50, deadline=None, suppress_health_check=list(HealthCheck), derandomize=True
)
