"""The three spectrograms of a reference recording."""

import numpy as np
from numpy.typing import NDArray
from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

from omnirt.models.common.token2wav.config import MelConfig

Floats = NDArray[np.float32]

ENCODER_RATE = 16000


def whisper_mel(samples: Floats) -> Floats:
    """The speech tokenizer's input, [128, frames], from samples at `ENCODER_RATE`. It is not padded to 30 s."""
    filters = mel_filter_bank(201, 128, 0, ENCODER_RATE / 2, ENCODER_RATE, "slaney", "slaney")
    mel = spectrogram(samples, window_function(400), 400, 160, power=2, mel_filters=filters, log_mel="log10")[:, :-1]
    return np.ascontiguousarray((np.maximum(mel, mel.max() - 8) + 4) / 4, np.float32)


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
