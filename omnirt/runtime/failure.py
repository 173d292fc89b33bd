"""An exception as the end of one request."""

import logging
import traceback

from omnirt.errors import InvalidRequestError, OmnirtError
from omnirt.runtime.messages import Finish

logger = logging.getLogger(__name__)


def failure_of(error: Exception) -> Finish:
    """Only text is kept or logged: a traceback would hold on to the step's tensors."""
    if isinstance(error, InvalidRequestError):
        return Finish("invalid", error.cause, error.param)
    expected = isinstance(error, OmnirtError)
    logger.error("a request failed: %s", str(error) if expected else "".join(traceback.format_exception(error)))
    return Finish("error", str(error) if expected else f"{type(error).__name__}: {error}")
