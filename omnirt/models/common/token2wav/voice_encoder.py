"""Extracts a voice's features with the checkpoint's ONNX models. Import it late: it loads onnxruntime."""

import os
from pathlib import Path

import numpy as np
import soxr
import torch

from omnirt.errors import ConfigError, InvalidRequestError, first_line
from omnirt.models.common.token2wav.config import MelConfig
from omnirt.models.common.token2wav.features import ENCODER_RATE, Floats, kaldi_fbank, prompt_mel, whisper_mel
from omnirt.models.common.token2wav.voices import VoiceFeatures

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads this at import.

import onnxruntime


class _OnnxModel:
    def __init__(self, path: Path, threads: int, inputs: int) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = threads
        # Threads that spin after a call would take the cores from the stages' steps.
        options.add_session_config_entry("session.intra_op.allow_spinning", "0")
        options.enable_cpu_mem_arena = False  # The arena would keep the memory of the longest recording.
        try:
            self._session = onnxruntime.InferenceSession(str(path), options, ["CPUExecutionProvider"])
        except Exception as error:
            raise ConfigError(f"{path} is damaged, incomplete or no ONNX model: {first_line(error)}") from error
        self._names = [each.name for each in self._session.get_inputs()]
        if len(self._names) != inputs:
            raise ConfigError(f"{path} takes {len(self._names)} inputs, and the published one takes {inputs}")

    def __call__(self, *inputs: np.ndarray) -> torch.Tensor:
        return torch.tensor(self._session.run(None, dict(zip(self._names, inputs, strict=True)))[0]).flatten()


class VoiceEncoder:
    """Turns a recording into speech tokens, a mel prompt and a speaker embedding.

    The mel may be a frame or two longer or shorter than the tokens; each family aligns them in its own way.
    """

    def __init__(self, mel: MelConfig, tokenizer: Path, speaker_encoder: Path, threads: int) -> None:
        self._mel = mel
        self._tokenizer = _OnnxModel(tokenizer, threads, inputs=2)
        self._speaker_encoder = _OnnxModel(speaker_encoder, threads, inputs=1)

    def __call__(self, samples: Floats) -> VoiceFeatures:
        resampled = soxr.resample(samples, self._mel.sampling_rate, ENCODER_RATE)
        spectrum, mel = whisper_mel(resampled), torch.from_numpy(prompt_mel(samples, self._mel))
        tokens = self._tokenizer(spectrum[None], np.array([spectrum.shape[1]], np.int32)).long()
        speaker = self._speaker_encoder(kaldi_fbank(resampled)[None]).float()
        if not (speaker.isfinite().all() and mel.isfinite().all()):
            raise InvalidRequestError("no voice can be made out in the recording", "ref_audio")
        return VoiceFeatures(tokens, mel, speaker)
