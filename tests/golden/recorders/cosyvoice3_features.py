"""The three spectrograms of a reference voice, computed by librosa and kaldi-native-fbank."""

import kaldi_native_fbank as kaldi
import librosa
import numpy as np
import torch


def record(samples):
    power = librosa.feature.melspectrogram(
        y=samples, sr=16000, n_fft=400, hop_length=160, n_mels=128, pad_mode="reflect"
    )
    whisper = librosa.power_to_db(power[:, :-1], amin=1e-10, top_db=80) / 40 + 1

    spectrum = librosa.stft(np.pad(samples, 720, "reflect"), n_fft=1920, hop_length=480, center=False)
    mel = librosa.filters.mel(sr=24000, n_fft=1920, n_mels=80) @ np.sqrt(np.abs(spectrum) ** 2 + 1e-9)

    options = kaldi.FbankOptions()
    options.frame_opts.dither, options.mel_opts.num_bins = 0, 80
    bank = kaldi.OnlineFbank(options)
    bank.accept_waveform(16000, samples.tolist())
    bank.input_finished()
    fbank = np.stack([bank.get_frame(frame) for frame in range(bank.num_frames_ready)])

    results = {"samples": samples, "whisper": whisper, "mel": np.log(mel.clip(1e-5)).T, "fbank": fbank - fbank.mean(0)}
    return {name: torch.from_numpy(values).float() for name, values in results.items()}
