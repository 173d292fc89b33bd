"""`python -m omnirt.worker FOLDER`: the engine's sockets are in FOLDER, and the end of stdin ends the worker."""

import logging
import os
import shutil
import sys
import threading
from collections.abc import Callable
from typing import NoReturn

from omnirt import logs

logger = logging.getLogger("omnirt.worker")


def _or_exit(task: Callable[[], None]) -> NoReturn:
    """A worker with one of its threads gone would hang its callers; a dead one is noticed and replaced."""
    try:
        task()
    except BaseException:
        logger.exception("the worker stopped")
        os._exit(1)
    os._exit(0)


def _outlive_nobody(folder: str) -> None:
    while os.read(sys.stdin.fileno(), 1):
        pass
    shutil.rmtree(folder, ignore_errors=True)


def _serve(folder: str) -> None:
    # Imported late: the thread that watches the engine must already run during these seconds.
    import zmq

    from omnirt.errors import OmnirtError
    from omnirt.runtime import wire
    from omnirt.worker.loading import load_stages
    from omnirt.worker.loop import StepLoop
    from omnirt.worker.protocol import Command, Launch, LoadFailed, Notice, Ready

    context = zmq.Context()
    context.sndhwm = context.rcvhwm = 0  # Admission bounds what is in flight, and a step must never wait to send.
    commands, notices = context.socket(zmq.PULL), context.socket(zmq.PUSH)
    commands.connect(f"ipc://{folder}/commands")
    notices.connect(f"ipc://{folder}/notices")
    decoder = wire.Decoder[Command](Command)

    def send(notice: Notice) -> None:
        notices.send(wire.encode(notice))

    def listen() -> None:
        while not isinstance(command := decoder.decode(commands.recv()), Launch):
            loop.handle(command)

    launch = decoder.decode(commands.recv())
    assert isinstance(launch, Launch)
    woken = threading.Event()
    try:
        loop = StepLoop(load_stages(launch, send, woken.set), send)
    except Exception as error:
        if not isinstance(error, OmnirtError):
            logger.exception("loading failed")
        send(LoadFailed(str(error)))
        threading.Event().wait()  # The engine reads the cause, and then ends this process.
    send(Ready())
    for task in (listen, lambda: loop.relay(woken)):
        threading.Thread(target=_or_exit, args=[task], daemon=True).start()
    loop.run()


def main(folder: str) -> None:
    logs.configure("worker")
    threading.Thread(target=_or_exit, args=[lambda: _outlive_nobody(folder)], daemon=True).start()
    _or_exit(lambda: _serve(folder))


if __name__ == "__main__":
    main(sys.argv[1])
