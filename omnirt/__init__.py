"""omnirt serves omni-modal models: text, audio, images and video, in and out.

The names in `__all__` are the public Python API. Submodules are private, except for the two things that a platform's
author needs: `omnirt.backend` and `omnirt.testing.contract.Contract`.
"""

import os
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING

from omnirt.errors import ConfigError, EngineError, InvalidRequestError, OmnirtError, OverloadedError

if TYPE_CHECKING:
    from omnirt.api.async_omni import AsyncOmni
    from omnirt.api.omni import Omni
    from omnirt.engine.outputs import Picture, Reply, Speech, Transcript, Video
    from omnirt.engine.requests.sampling import Sampling

__version__ = "0.1.0"
__all__ = [
    "AsyncOmni",
    "ConfigError",
    "EngineError",
    "InvalidRequestError",
    "Omni",
    "OmnirtError",
    "OverloadedError",
    "Picture",
    "Reply",
    "Sampling",
    "Speech",
    "Transcript",
    "Video",
]

# Imported on first use, so that `--help` and the media decoders do not wait for torch.
_LAZY_EXPORTS = {
    "AsyncOmni": "api.async_omni",
    "Omni": "api.omni",
    "Picture": "engine.outputs",
    "Reply": "engine.outputs",
    "Sampling": "engine.requests.sampling",
    "Speech": "engine.outputs",
    "Transcript": "engine.outputs",
    "Video": "engine.outputs",
}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name not in _LAZY_EXPORTS:
            raise AttributeError(f"module 'omnirt' has no attribute {name!r}")
        if find_spec("torch_npu"):  # A broken one would fail `import torch`, so leave loading it to its platform.
            os.environ.setdefault("TORCH_DEVICE_BACKEND_AUTOLOAD", "0")
        return getattr(import_module(f"omnirt.{_LAZY_EXPORTS[name]}"), name)
