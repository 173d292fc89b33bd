"""The errors that omnirt raises on purpose. Each message names the cause and, where possible, a fix."""


class OmnirtError(Exception):
    """The base class of omnirt's errors."""


class ConfigError(OmnirtError):
    """A model, flag or deploy file that cannot be served."""


class InvalidRequestError(OmnirtError):
    """An invalid request. `param` names the field at fault."""

    def __init__(self, message: str, param: str | None = None, code: str = "invalid_value") -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.cause = message
        self.param = param
        self.code = code


class OverloadedError(OmnirtError):
    """The queue is full, or a live audio stream could not keep up. The same request may succeed later."""


class EngineError(OmnirtError):
    """A stage or its worker failed; the request was not at fault."""


class UnavailableError(EngineError):
    """A worker is down or restarting. The same request may succeed later."""


class StorageError(EngineError):
    """The data folder cannot be read or written."""


def first_line(error: object) -> str:
    """Return the first line of another library's error, to quote in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
