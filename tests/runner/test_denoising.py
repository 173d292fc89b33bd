import contextlib
import queue
import threading
from collections import defaultdict

import pytest
import torch
from msgspec import Struct

from omnirt.core.scheduler import SchedulerConfig
from omnirt.errors import InvalidRequestError
from omnirt.parallel.mesh import Mesh
from omnirt.platforms.cpu.platform import CpuPlatform
from omnirt.protocol.stage import Append, EndInput, Frames, Progress, SamplingParams, StageRequest
from omnirt.protocol.worker import AddRequest
from omnirt.runner.denoising import DenoisingModel, DiffusionPipeline, DiffusionWorker
from omnirt.testing.driver import Driver
from omnirt.testing.ranks import ranks
from omnirt.worker.router import Router


class Order(Struct):
    steps: int
    start: torch.Tensor
    raising: list[int] = []  # ranks, in the second step
    where: str = "after"  # its collective


class Doubler(DiffusionPipeline):
    """Each step sums its tensor over the ranks."""

    inputs_type = Order

    def __init__(self, group):
        self.group, self.steps, self.open, self.during = group, defaultdict(int), set(), lambda: None

    def generate(self, order, seed):
        self.open.add(seed)
        try:
            x = order.start + seed
            for step in range(order.steps):
                raises = step == 1 and self.group.rank in order.raising
                self.steps[seed] += 1
                self.during()
                if raises and order.where == "before":
                    raise InvalidRequestError("too long", "prompt")
                if raises and order.where == "in a shift":
                    with self.group.shifting(x, torch.empty_like(x)):
                        raise torch.OutOfMemoryError("no room")
                x = self.group.all_reduce(x)
                if raises:
                    raise torch.OutOfMemoryError("no room")
                yield [Progress(step + 1, order.steps)]
            if not self.group.rank:
                yield [Frames(x)]
        finally:
            self.open.remove(seed)


@contextlib.contextmanager
def staged(size, slots=2):
    platform, painters, causes = CpuPlatform(), {}, queue.Queue()

    def rank_of(group):
        painters[group.rank] = Doubler(group)
        return DiffusionWorker(painters[group.rank], Mesh(group, ring=group), platform, causes.put)

    with ranks(size, lambda group: rank_of(group).serve(contextlib.nullcontext())) as group:
        stage = Driver(DenoisingModel(rank_of(group)), platform, SchedulerConfig(slots, 1), torch.float32)
        stage.painters, stage.causes = painters, causes
        yield stage


def order(stage, seed, steps=3, length=2, **more):
    stage.submit(
        str(seed), Append(payload={"steps": steps, "start": torch.ones(length), **more}), EndInput(), seed=seed
    )


@pytest.mark.parametrize("size", [1, 3])
def test_requests_take_turns_a_noise_level_at_a_time(size):
    with staged(size) as stage:
        order(stage, 1)
        order(stage, 2, length=2**16)  # large enough to travel beside its message
        stage.step(2)
        assert stage.items("1") == stage.items("2") == [Progress(1, 3)]
        stage.drain()
    for seed in (1, 2):
        *progress, frames = stage.items(str(seed))
        assert [item.done for item in progress] == [1, 2, 3] and stage.finish(str(seed)).reason == "stop"
        assert frames.data.unique().tolist() == [(1 + seed) * size**3]
    assert [(dict(p.steps), p.open) for p in stage.painters.values()] == [({1: 3, 2: 3}, set())] * size


@pytest.mark.parametrize(("when", "steps"), [("between steps", 1), ("scheduled", 1), ("running", 2)])
def test_cancel_ends_the_request_on_every_rank_at_the_next_step(when, steps):
    with staged(2) as stage:
        order(stage, 1, steps=9)
        stage.step()
        step = None if when == "between steps" else stage.runner.start_step()
        if when == "running":

            def abort_from_another_thread():
                (thread := threading.Thread(target=stage.runner.abort, args=["1"])).start()
                thread.join()

            stage.painters[0].during = abort_from_another_thread
        else:
            stage.runner.abort("1")
        stage.complete(step)
        assert stage.holds() == (0, 0) and stage.runner.priority() is None
    assert [(p.steps[1], p.open) for p in stage.painters.values()] == [(steps, set())] * 2


@pytest.mark.parametrize(
    ("raising", "where", "reason", "message"),
    [
        ([0, 1], "before", "invalid", "too long"),
        ([0], "after", "error", "OutOfMemoryError: no room"),
        ([1], "after", "error", "rank 1: OutOfMemoryError: no room"),
    ],
)
def test_raise_that_leaves_the_ranks_in_step_fails_only_its_request(raising, where, reason, message):
    with staged(2) as stage:
        order(stage, 1, raising=raising, where=where)
        order(stage, 2)
        stage.drain()
    assert (stage.finish("1").reason, stage.finish("1").message) == (reason, message)
    assert stage.items("2")[-1].data.tolist() == [24, 24]
    assert stage.causes.empty() and not any(painter.open for painter in stage.painters.values())


def test_raise_with_a_transfer_under_way_has_the_worker_replaced():
    with staged(2) as stage:
        order(stage, 1, raising=[0, 1], where="in a shift")
        stage.drain()
    assert sorted(stage.causes.queue) == [f"rank {rank}: OutOfMemoryError: no room" for rank in (0, 1)]


def test_other_stages_of_the_device_get_their_turn_between_noise_levels():
    with staged(1) as long, staged(1) as short:
        router, ran = Router({0: short.runner, 1: long.runner}, None, None), []
        for stage, steps in ((1, 50), (0, 3)):
            updates = [Append(payload={"steps": steps, "start": torch.ones(1)}), EndInput()]
            router.expect(AddRequest(str(stage), [StageRequest(stage, SamplingParams(), updates)]))
            router.begin(str(stage))
        for _ in range(8):
            ran.append(router.by_urgency()[0])
            (short, long)[ran[-1]].step()
    assert ran == [1, 0] * 4 and isinstance(short.items("0")[-1], Frames)
