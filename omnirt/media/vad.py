"""Silero's voice activity detector."""

import os
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

from omnirt.errors import ConfigError, first_line
from omnirt.media.protocol import Samples

VAD_SAMPLE_RATE, VAD_FRAME_SAMPLES = 16000, 512
_CONTEXT = 64  # samples before each frame


class VadModel:
    """The loaded ONNX model, which all streams share."""

    def __init__(self, path: str | None = None) -> None:
        file = Path(path).expanduser() if path else _packaged_model("silero_vad.onnx")
        try:
            self.session = _load_session(file)
            Vad(self).speech(np.zeros(VAD_FRAME_SAMPLES, np.float32))
        except Exception as error:
            raise ConfigError(f"{file} is not a Silero VAD model in ONNX form: {first_line(error)}") from error


class Vad:
    """One stream's detector state."""

    def __init__(self, model: VadModel) -> None:
        self._session = model.session
        self._state = np.zeros((2, 1, 128), np.float32)
        self._context = np.zeros(_CONTEXT, np.float32)

    def speech(self, frame: Samples) -> float:
        """Return the probability that the stream's next `VAD_FRAME_SAMPLES` samples are speech."""
        inputs = {
            "input": np.concatenate([self._context, frame])[None],
            "state": self._state,
            "sr": np.array(VAD_SAMPLE_RATE),
        }
        probability, self._state = self._session.run(None, inputs)
        self._context = frame[-_CONTEXT:]
        return float(probability[0, 0])


class SequenceVad:
    """The same detector for a whole recording, many frames a call. It is thread-safe."""

    def __init__(self) -> None:
        self._session = _load_session(_packaged_model("silero_vad_16k_sequence.onnx"))

    def speech(self, frames: Samples) -> Samples:
        """Return the probability of speech for each row of [frames, FRAME]."""
        contexts = np.pad(frames[:-1, -_CONTEXT:], ((1, 0), (0, 0)))
        state = np.zeros((1, 1, 128), np.float32)
        inputs = {"input": np.concatenate([contexts, frames], 1), "h": state, "c": state}
        probabilities: Samples = self._session.run(["speech_probs"], inputs)[0]
        return probabilities.reshape(-1)


def _load_session(file: Path) -> Any:
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read at import.
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = options.inter_op_num_threads = 1
    return onnxruntime.InferenceSession(str(file), options, ["CPUExecutionProvider"])


def _packaged_model(name: str) -> Path:
    spec = find_spec("silero_vad")  # Importing it would set torch to one thread.
    if spec is None or spec.origin is None:
        raise ConfigError("silero-vad is not installed; run pip install silero-vad")
    return Path(spec.origin).parent / "data" / name
