"""Sets up text or JSON logging, in the same way for the server and its workers."""

import io
import json
import logging
import os
import sys
import threading
from contextvars import ContextVar
from datetime import UTC, datetime
from typing import Literal, TextIO

Format = Literal["text", "json"]
FORMAT_VARIABLE = "OMNIRT_LOG_FORMAT"  # Workers inherit it.

request_id: ContextVar[str | None] = ContextVar("request_id", default=None)

logger = logging.getLogger(__name__)


def configure(source: str) -> None:
    """Set up this process's logging. `source` names the process in each line, and is empty for the server.

    A record's `extra` may hold `fields`, which become keys in JSON. A `request_id` there wins over the context's.
    """
    as_json = os.environ.get(FORMAT_VARIABLE) == "json"
    handler = logging.StreamHandler()
    handler.setFormatter(_JsonFormatter(source) if as_json else _TextFormatter(source))
    logging.basicConfig(handlers=[handler])
    logging.getLogger("omnirt").setLevel(logging.INFO)
    logging.getLogger("python_multipart").setLevel(logging.CRITICAL)  # Its errors go to the client instead.
    if as_json and handler in logging.root.handlers:
        _capture_output(handler)


def _request_id(record: logging.LogRecord) -> str | None:
    return getattr(record, "fields", {}).get("request_id") or request_id.get()


class _TextFormatter(logging.Formatter):
    def __init__(self, source: str) -> None:
        super().__init__()
        self._prefix = f"{source}: " if source else ""

    def format(self, record: logging.LogRecord) -> str:
        request = _request_id(record)
        time = datetime.fromtimestamp(record.created).isoformat(" ", "milliseconds")
        return f"{time} {self._prefix}" + (f"[{request}] " if request else "") + super().format(record)


class _JsonFormatter(logging.Formatter):
    def __init__(self, source: str) -> None:
        super().__init__()
        self._source = source or "server"

    def format(self, record: logging.LogRecord) -> str:
        line = {
            "time": datetime.fromtimestamp(record.created, UTC).isoformat(timespec="milliseconds"),
            "level": record.levelname.lower(),
            "source": self._source,
            "logger": record.name,
            "message": record.getMessage().strip(),
            "request_id": _request_id(record),
            **getattr(record, "fields", {}),
            "traceback": self.formatException(record.exc_info) if record.exc_info else None,
        }
        return json.dumps({key: value for key, value in line.items() if value is not None}, default=str)


class _LoggingStream(io.TextIOBase):
    """Turns what libraries print, or log through handlers of their own, into records."""

    encoding = "utf-8"

    def __init__(self, name: str, stream: TextIO, handler: logging.Handler) -> None:
        self._logger, self._stream = logging.getLogger(name), stream
        self._logger.addHandler(handler)
        self._logger.propagate = False  # Another handler of the root may write to this very stream.
        self._pending = ""

    def write(self, text: str) -> int:
        lines, _, self._pending = (self._pending + text).rpartition("\n")
        if lines.strip():
            self._logger.warning(lines)
        return len(text)

    def fileno(self) -> int:
        return self._stream.fileno()


def _capture_output(handler: logging.Handler) -> None:
    """Send prints, warnings and uncaught exceptions through the log, so that every line of output is JSON."""
    os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    logging.captureWarnings(True)
    logging.raiseExceptions = False  # A failed write would be reported to the stream that just failed.
    sys.stdout = _LoggingStream("stdout", sys.stdout, handler)
    sys.stderr = _LoggingStream("stderr", sys.stderr, handler)
    sys.excepthook = lambda _, error, __: logger.critical("the process failed", exc_info=error)
    threading.excepthook = lambda args: logger.error("a thread failed", exc_info=args.exc_value)


def format_bytes(count: float) -> str:
    """Format a number of bytes in MiB or GiB."""
    return f"{count / 2**30:.1f} GiB" if count >= 2**30 else f"{count / 2**20:.0f} MiB"
