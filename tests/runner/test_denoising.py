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
from omnirt.protocol.outputs import Frames, Progress
from omnirt.protocol.sampling import SamplingParams
from omnirt.protocol.stage import Append, EndInput, StageRequest
from omnirt.protocol.worker import AddRequest
from omnirt.runner.denoising import DenoisingDriver, DiffusionModel, DiffusionWorker
from omnirt.testing.driver import StageDriver
from omnirt.testing.ranks import thread_ranks
from omnirt.worker.router import Router


class DoublerInputs(Struct):
    steps: int
    start: torch.Tensor
    raising: list[int] = []  # the ranks that raise in the second step
    where: str = "after"  # relative to that step's collective


class Doubler(DiffusionModel):
    """Each step sums its tensor over the ranks."""

    inputs_type = DoublerInputs

    def __init__(self, group):
        self.group, self.steps, self.open, self.during = group, defaultdict(int), set(), lambda: None

    def generate(self, inputs, seed):
        self.open.add(seed)
        try:
            x = inputs.start + seed
            for step in range(inputs.steps):
                raises = step == 1 and self.group.rank in inputs.raising
                self.steps[seed] += 1
                self.during()
                if raises and inputs.where == "before":
                    raise InvalidRequestError("too long", "prompt")
                if raises and inputs.where == "in a shift":
                    with self.group.ring_shift(x, torch.empty_like(x)):
                        raise torch.OutOfMemoryError("out of memory")
                x = self.group.all_reduce(x)
                if raises:
                    raise torch.OutOfMemoryError("out of memory")
                yield [Progress(step + 1, inputs.steps)]
            if not self.group.rank:
                yield [Frames(x)]
        finally:
            self.open.remove(seed)


@contextlib.contextmanager
def diffusion_stage(size, slots=2):
    platform, pipelines, causes = CpuPlatform(), {}, queue.Queue()

    def make_worker(group):
        pipelines[group.rank] = Doubler(group)
        return DiffusionWorker(pipelines[group.rank], Mesh(group, ring=group), platform, causes.put)

    with thread_ranks(size, lambda group: make_worker(group).serve(contextlib.nullcontext())) as group:
        stage = StageDriver(DenoisingDriver(make_worker(group)), platform, SchedulerConfig(slots, 1), torch.float32)
        stage.pipelines, stage.causes = pipelines, causes
        yield stage


def submit(stage, seed, steps=3, length=2, **more):
    stage.submit(
        str(seed), Append(payload={"steps": steps, "start": torch.ones(length), **more}), EndInput(), seed=seed
    )


@pytest.mark.parametrize("size", [1, 3])
def test_requests_alternate_one_denoising_step_at_a_time(size):
    with diffusion_stage(size) as stage:
        submit(stage, 1)
        submit(stage, 2, length=2**16)  # large enough to travel beside its message
        stage.step(2)
        assert stage.items("1") == stage.items("2") == [Progress(1, 3)]
        stage.drain()
    for seed in (1, 2):
        *progress, frames = stage.items(str(seed))
        assert [item.done for item in progress] == [1, 2, 3] and stage.finish(str(seed)).reason == "stop"
        assert frames.data.unique().tolist() == [(1 + seed) * size**3]
    assert [(dict(p.steps), p.open) for p in stage.pipelines.values()] == [({1: 3, 2: 3}, set())] * size


@pytest.mark.parametrize(("when", "steps"), [("between steps", 1), ("scheduled", 1), ("running", 2)])
def test_abort_ends_the_request_on_every_rank_at_the_next_step(when, steps):
    with diffusion_stage(2) as stage:
        submit(stage, 1, steps=9)
        stage.step()
        step = None if when == "between steps" else stage.runner.start_step()
        if when == "running":

            def abort_from_another_thread():
                (thread := threading.Thread(target=stage.runner.abort, args=["1"])).start()
                thread.join()

            stage.pipelines[0].during = abort_from_another_thread
        else:
            stage.runner.abort("1")
        stage.complete(step)
        assert stage.slots_and_blocks() == (0, 0) and stage.runner.priority() is None
    assert [(p.steps[1], p.open) for p in stage.pipelines.values()] == [(steps, set())] * 2


@pytest.mark.parametrize(
    ("raising", "where", "reason", "message"),
    [
        ([0, 1], "before", "invalid", "too long"),
        ([0], "after", "error", "OutOfMemoryError: out of memory"),
        ([1], "after", "error", "rank 1: OutOfMemoryError: out of memory"),
    ],
)
def test_error_that_leaves_ranks_in_sync_fails_only_its_request(raising, where, reason, message):
    with diffusion_stage(2) as stage:
        submit(stage, 1, raising=raising, where=where)
        submit(stage, 2)
        stage.drain()
    assert (stage.finish("1").reason, stage.finish("1").message) == (reason, message)
    assert stage.items("2")[-1].data.tolist() == [24, 24]
    assert stage.causes.empty() and not any(pipeline.open for pipeline in stage.pipelines.values())


def test_error_during_a_ring_shift_restarts_the_worker():
    with diffusion_stage(2) as stage:
        submit(stage, 1, raising=[0, 1], where="in a shift")
        stage.drain()
    assert sorted(stage.causes.queue) == [f"rank {rank}: OutOfMemoryError: out of memory" for rank in (0, 1)]


def test_other_stages_on_the_device_run_between_denoising_steps():
    with diffusion_stage(1) as long, diffusion_stage(1) as short:
        router, ran = Router({0: short.runner, 1: long.runner}, None, None), []
        for stage, steps in ((1, 50), (0, 3)):
            updates = [Append(payload={"steps": steps, "start": torch.ones(1)}), EndInput()]
            router.add_request(AddRequest(str(stage), [StageRequest(stage, SamplingParams(), updates)]))
            router.start_request(str(stage))
        for _ in range(8):
            ran.append(router.order_stages()[0])
            (short, long)[ran[-1]].step()
    assert ran == [1, 0] * 4 and isinstance(short.items("0")[-1], Frames)
