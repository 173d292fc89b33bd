"""From a recording to what a model needs of its voice."""

import os
from pathlib import Path

import numpy as np
import soxr
import torch

from omnirt.errors import ConfigError, InvalidRequestError, first_line
from omnirt.models.common.token2wav.config import MelConfig
from omnirt.models.common.token2wav.features import HEARING_RATE, Floats, kaldi_fbank, prompt_mel, whisper_mel
from omnirt.models.common.token2wav.voices import Voice

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # It is read at import.

import onnxruntime


class _Network:
    def __init__(self, path: Path, threads: int, inputs: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Threads that spin after a call would take the cores from the stages' steps.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = False  # It would keep the memory of the longest recording.
        try:
            self._session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        except Exception as error:
            raise ConfigError(f"{path} is damaged, incomplete or no ONNX model: {first_line(error)}") from error
        self._names = [given.name for given in self._session.get_inputs()]
        if len(self._names) != inputs:
            raise ConfigError(f"{path} takes {len(self._names)} inputs, and the published one takes {inputs}")

    def __call__(self, *inputs: np.ndarray) -> torch.Tensor:
        return torch.tensor(self._session.run(None, dict(zip(self._names, inputs, strict=True)))[0]).flatten()


class FrontEnd:
    """Its mel may be a frame or two longer or shorter than its tokens; each model evens that out in its own way."""

    def __init__(self, mel: MelConfig, tokenizer: Path, encoder: Path, threads: int) -> None:
        self._mel = mel
        self._tokenizer = _Network(tokenizer, threads, inputs=2)
        self._encoder = _Network(encoder, threads, inputs=1)

    def __call__(self, samples: Floats) -> Voice:
        heard = soxr.resample(samples, self._mel.sampling_rate, HEARING_RATE)
        spectrum, mel = whisper_mel(heard), torch.from_numpy(prompt_mel(samples, self._mel))
        tokens = self._tokenizer(spectrum[None], np.array([spectrum.shape[1]], np.int32)).long()
        speaker = self._encoder(kaldi_fbank(heard)[None]).float()
        if not (speaker.isfinite().all() and mel.isfinite().all()):
            raise InvalidRequestError("no voice can be made out in the recording", "ref_audio")
        return Voice(tokens, mel, speaker)
