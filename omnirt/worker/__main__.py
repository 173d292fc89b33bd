"""`python -m omnirt.worker DEVICE FOLDER`: one process of a worker. Its launch comes on stdin, whose end ends it."""

import itertools
import logging
import os
import shutil
import sys
import threading
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from importlib import import_module
from typing import NoReturn

from omnirt import logs
from omnirt.importing import gc_paused

logger = logging.getLogger("omnirt.worker")

# The slowest of what nearly every model needs. A process that was started early imports them while it waits.
_LIKELY = ("transformers", "transformers.models.auto.tokenization_auto", "transformers.activations")


def _or_exit(task: Callable[[], None]) -> NoReturn:
    """A worker with one of its threads gone would hang its callers; a dead one is noticed and replaced."""
    try:
        task()
    except BaseException:
        logger.exception("the worker stopped")
        os._exit(1)
    os._exit(0)


def _in_background(task: Callable[[], None]) -> None:
    threading.Thread(target=_or_exit, args=[task], daemon=True).start()


def _outlive_nobody(folder: str, encoded_launch: Future[bytes]) -> None:
    # Not through `sys.stdin`, whose lock a forked child would inherit.
    line = b""
    while piece := os.read(sys.stdin.fileno(), 2**16):
        if (line := line + piece).endswith(b"\n"):
            encoded_launch.set_result(bytes.fromhex(line.decode()))
    shutil.rmtree(folder, ignore_errors=True)


def _serve(encoded_launch: Future[bytes]) -> None:
    # Imported late: the thread that watches the engine must already run during these seconds.
    with gc_paused():
        import msgspec
        import zmq

        from omnirt.errors import OmnirtError
        from omnirt.platforms.discovery import hide_broken_backends
        from omnirt.protocol.worker import Address, WorkerCommand, WorkerEvent, WorkerFailed, WorkerReady
        from omnirt.worker import sockets
        from omnirt.worker.config import WorkerConfig
        from omnirt.worker.connector import PeerSender
        from omnirt.worker.loading import load_stages
        from omnirt.worker.loop import StepLoop
        from omnirt.worker.router import Router

        for name in itertools.takewhile(lambda _: not encoded_launch.done(), _LIKELY):
            hide_broken_backends()
            import_module(name)

    launch, context = msgspec.msgpack.decode(encoded_launch.result(), type=WorkerConfig), zmq.Context()
    notices = sockets.connect(context, launch.notices, launch.secret)
    inbox, endpoint = sockets.listen(context, launch.host, f"inbox-{launch.process}", launch.secret)
    unpack = sockets.Unpacker[WorkerCommand](WorkerCommand, launch.host.shared_folder)
    numbers = itertools.count()

    def send(notice: WorkerEvent) -> None:
        sockets.send(notices, (next(numbers), notice))

    def listen() -> None:
        while True:
            loop.handle(unpack(sockets.receive(inbox)))

    woken = threading.Event()
    try:
        hosted = load_stages(launch, send, woken.set, lambda cause: loop.give_up(cause))
    except Exception as error:
        if not isinstance(error, OmnirtError):
            logger.exception("loading failed")
        send(WorkerFailed(str(error)))
        threading.Event().wait()  # The engine reads the cause, and then ends this process.
    loop = StepLoop(Router(hosted.stages, hosted.link_to, PeerSender(context, launch.host, launch.secret)), send)
    send(WorkerReady(Address(endpoint, launch.host)))
    timeouts = {stage.stage: stage.stall_timeout_s for stage in launch.stages}
    _in_background(listen)
    _in_background(partial(loop.relay, woken))
    _in_background(partial(loop.watch, timeouts, launch.edge_timeout_s))
    for follower in hosted.followers:
        _in_background(partial(follower.serve, loop.device))
    loop.run()


def main(device: str, folder: str) -> None:
    logs.configure(f"worker {device}")
    encoded_launch: Future[bytes] = Future()
    _in_background(partial(_outlive_nobody, folder, encoded_launch))
    _or_exit(partial(_serve, encoded_launch))


if __name__ == "__main__":
    main(*sys.argv[1:])
