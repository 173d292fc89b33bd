"""An exception as the end of one request."""

import traceback

from omnirt.errors import InvalidRequestError, OmnirtError
from omnirt.runtime.messages import Finish


def failure_of(error: Exception) -> Finish:
    """Only text is kept: a traceback would hold on to the step's tensors."""
    if isinstance(error, InvalidRequestError):
        return Finish("invalid", error.cause, error.param)
    if isinstance(error, OmnirtError):
        return Finish("error", str(error))
    return Finish("error", f"{type(error).__name__}: {error}", traceback="".join(traceback.format_exception(error)))
