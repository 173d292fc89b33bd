"""The three spectrograms of a reference recording."""

import numpy as np
import torch
from numpy.typing import NDArray
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from omnirt.models.common.mel import log_mel, normalize_mel
from omnirt.models.common.token2wav.config import MelConfig

Floats = NDArray[np.float32]

HEARING_RATE = 16000


def whisper_mel(samples: Floats) -> Floats:
    """What the speech tokenizer takes, [128, frames], from `HEARING_RATE`. It is not padded to 30 s."""
    return normalize_mel(log_mel(torch.tensor(samples), 128, "float64")).numpy()


def kaldi_fbank(samples: Floats) -> Floats:
    """What the speaker encoder takes, [frames, 80], from `HEARING_RATE`."""
    filters = mel_filter_bank(257, 80, 20, HEARING_RATE / 2, HEARING_RATE, None, "kaldi", True)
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
    """What the flow continues, [frames, bins]."""
    size, hop, rate = config.n_fft, config.hop_size, config.sampling_rate
    top = config.fmax or rate / 2
    filters = mel_filter_bank(1 + size // 2, config.num_mels, config.fmin, top, rate, "slaney", "slaney")
    window = window_function(config.win_size, frame_length=size)
    power = spectrogram(np.pad(samples, (size - hop) // 2, "reflect"), window, size, hop, power=2, center=False)
    return np.ascontiguousarray(np.log(np.maximum(np.sqrt(power.T + 1e-9) @ filters, 1e-5)), np.float32)
