"""The errors that omnirt raises on purpose. Each message names the cause and, where there is one, the way out."""


class OmnirtError(Exception):
    """Base of every error below."""


class ConfigError(OmnirtError):
    """A model, flag or deploy file that cannot be served."""


class InvalidRequestError(OmnirtError):
    """A request that is wrong as it stands; `param` names the field."""

    def __init__(self, message: str, param: str | None = None, code: str = "invalid_value") -> None:
        super().__init__(f"{param}: {message}" if param else message)
        self.cause = message
        self.param = param
        self.code = code


class OverloadedError(OmnirtError):
    """The queue is full, or live speech could not be played in time. The same request may succeed later."""


class EngineError(OmnirtError):
    """A stage or its worker failed; the request was not at fault."""


class UnavailableError(EngineError):
    """A worker is down or restarting. The same request may succeed later."""


class StorageError(EngineError):
    """The data folder cannot be read or written."""


def first_line(error: object) -> str:
    """Another library's message, cut to fit in one of ours."""
    return str(error).strip().partition("\n")[0] or type(error).__name__
