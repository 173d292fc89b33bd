"""The log, which the server and its workers share."""

import logging
from contextvars import ContextVar

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)


def configure(source: str) -> None:
    logging.basicConfig(format=f"{source}: %(message)s" if source else "%(message)s")
    logging.getLogger("omnirt").setLevel(logging.INFO)
