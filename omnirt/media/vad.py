"""Silero's voice activity detector."""

import os
from importlib.util import find_spec
from pathlib import Path

import numpy as np

from omnirt.errors import ConfigError, first_line
from omnirt.media.encode import Samples

RATE, FRAME = 16000, 512
_CONTEXT = 64  # samples before each frame


class VadModel:
    """Shared by every stream."""

    def __init__(self, path: str | None = None) -> None:
        os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read at import.
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        file = Path(path).expanduser() if path else _packaged()
        try:
            self.session = onnxruntime.InferenceSession(str(file), options, ["CPUExecutionProvider"])
            Vad(self).speech(np.zeros(FRAME, np.float32))
        except Exception as error:
            raise ConfigError(f"{file} is not a Silero VAD model in ONNX form: {first_line(error)}") from error


class Vad:
    def __init__(self, model: VadModel) -> None:
        self._session = model.session
        self._state = np.zeros((2, 1, 128), np.float32)
        self._context = np.zeros(_CONTEXT, np.float32)

    def speech(self, frame: Samples) -> float:
        """How likely it is that the stream's next `FRAME` samples are speech."""
        inputs = {"input": np.concatenate([self._context, frame])[None], "state": self._state, "sr": np.array(RATE)}
        likelihood, self._state = self._session.run(None, inputs)
        self._context = frame[-_CONTEXT:]
        return float(likelihood[0, 0])


def _packaged() -> Path:
    spec = find_spec("silero_vad")  # Importing it would set torch to one thread.
    if spec is None or spec.origin is None:
        raise ConfigError("silero-vad is not installed; install it, or set duplex_session.server_vad_model_path")
    return Path(spec.origin).parent / "data/silero_vad.onnx"
