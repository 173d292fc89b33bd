"""The worker that `omnirt serve` starts before it has imported or planned anything."""

import signal
import subprocess
from pathlib import Path

import psutil
import pytest

from omnirt.config.loader import load_deployment
from omnirt.engine.planning.placement import make_placement
from omnirt.engine.workers.executor import Executor
from omnirt.engine.workers.process import SpawnOptions, prespawn_worker, reconcile_prespawned
from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.platforms.discovery import load_platform
from omnirt.testing.reference import ReferencePlatform
from tests.support.server import OMNIRT, Server, gone, wait_until, worker_below


@pytest.fixture
def started():
    others = set(psutil.Process().children())
    return lambda: set(psutil.Process().children()) - others


def test_guess_is_kept_for_one_cpu_device_and_killed_for_two(started):
    cpu = load_platform("cpu")
    with prespawn_worker() as prespawned:
        guessed = started()
        reconcile_prespawned(prespawned, load_deployment(), cpu)
        assert len(guessed) == 1 and started() == guessed
        reconcile_prespawned(prespawned, load_deployment(every_stage={"tensor_parallel_size": 2}), cpu)
        assert not started()


def test_process_that_lacks_a_variable_or_has_died_is_replaced(started):
    options = [SpawnOptions(0, {"STAGE_SETTING": "1"}, None, Path.cwd())]
    with prespawn_worker() as prespawned:
        (guessed,) = started()
        prespawned.start(options)
        (second,) = started()
        assert gone(guessed) and wait_until(second.environ, "its variables")["STAGE_SETTING"] == "1"
        second.kill()
        wait_until(lambda: gone(second), "its end")
        prespawned.start(options)
        (third,) = started()
        assert not gone(third)
    assert not started()


@pytest.mark.parametrize("accelerator", [False, True])
def test_prespawned_memory_is_not_counted_twice_in_the_host_plan(tiny_model, accelerator):
    platform, free = ReferencePlatform(), 2**32
    platform.dedicated_memory, platform.memory = accelerator, lambda: (free, 2**36)
    placement = make_placement(build_pipeline(ModelSources(str(tiny_model))).stages, load_deployment())
    with prespawn_worker() as prespawned:
        wait_until(lambda: prespawned.private_bytes() > 2**20, "its first megabyte")
        credited = Executor(platform, prespawned).place(placement)[0].free_bytes - free
    assert credited == 0 if accelerator else 2**20 < credited < 2**30


@pytest.mark.parametrize("signum", [signal.SIGINT, signal.SIGTERM, signal.SIGKILL], ids=lambda signum: signum.name)
def test_server_that_is_signalled_while_it_imports_leaves_no_worker_and_no_folder(tiny_model, signum):
    # A shell's background job, as these tests may be, ignores SIGINT and passes that on.
    with subprocess.Popen(["env", "--default-signal", *OMNIRT, "serve", "--port", "0", str(tiny_model)]) as server:
        worker = wait_until(lambda: worker_below(server.pid, 0), "the worker")
        folder = Path(worker.cmdline()[-1])
        server.send_signal(signum)
    wait_until(lambda: gone(worker) and not folder.exists(), "the worker and its folder to go", 30)


@pytest.mark.extended
def test_worker_that_serves_is_the_one_that_was_started_first(tiny_model):
    with Server(tiny_model) as server:
        first, *later = sorted(psutil.Process(server.process.pid).children(), key=psutil.Process.create_time)
        # The others are started with the launch, within a few ticks of the clock.
        assert first == server.worker() and later[0].create_time() - first.create_time() > 0.5
