"""Extracts a voice's features from a recording. Import it late: it loads onnxruntime and transformers."""

import os
from pathlib import Path

import numpy as np
import soxr
import torch
from numpy.typing import NDArray
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from omnirt.errors import ConfigError, InvalidRequestError, first_line
from omnirt.models.common.mel import log_mel, normalize_mel
from omnirt.models.common.token2wav.config import MelConfig
from omnirt.models.common.token2wav.voices import VoiceFeatures

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads this at import.

import onnxruntime

Floats = NDArray[np.float32]

ENCODER_RATE = 16000


def whisper_mel(samples: Floats) -> Floats:
    """The speech tokenizer's input, [128, frames], from samples at `ENCODER_RATE`. It is not padded to 30 s."""
    return normalize_mel(log_mel(torch.tensor(samples), 128, "float64")).numpy()


def kaldi_fbank(samples: Floats) -> Floats:
    """The speaker encoder's input, [frames, 80], from samples at `ENCODER_RATE`."""
    filters = mel_filter_bank(257, 80, 20, ENCODER_RATE / 2, ENCODER_RATE, None, "kaldi", True)
    fbank = spectrogram(
        samples,
        window_function(400, "povey", periodic=False),
        frame_length=400,
        hop_length=160,
        fft_length=512,
        power=2,
        center=False,
        preemphasis=0.97,
        remove_dc_offset=True,
        mel_filters=filters,
        mel_floor=float(np.finfo(np.float32).eps),
        log_mel="log",
    ).T
    return np.ascontiguousarray(fbank - fbank.mean(0), np.float32)


def prompt_mel(samples: Floats, config: MelConfig) -> Floats:
    """The mel prompt that the flow continues, [frames, bins]."""
    size, hop, rate = config.n_fft, config.hop_size, config.sampling_rate
    top = config.fmax or rate / 2
    filters = mel_filter_bank(1 + size // 2, config.num_mels, config.fmin, top, rate, "slaney", "slaney")
    window = window_function(config.win_size, frame_length=size)
    power = spectrogram(np.pad(samples, (size - hop) // 2, "reflect"), window, size, hop, power=2, center=False)
    return np.ascontiguousarray(np.log(np.maximum(np.sqrt(power.T + 1e-9) @ filters, 1e-5)), np.float32)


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
