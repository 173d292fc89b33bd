"""MiniCPM-o's code2wav: `Token2wav` from minicpmo-utils, fed window by window by the demo's duplex loop."""

import sys
from types import SimpleNamespace
from unittest import mock

import numpy as np
import torch
from MiniCPMO45.modeling_minicpmo import MiniCPMODuplex
from torch.overrides import TorchFunctionMode

from tests.golden.recorders.minicpm_o_model import capture_calls


class _CpuForCuda(TorchFunctionMode):
    """Keeps on the CPU the tensors that `Token2wav` puts on a GPU."""

    def __torch_function__(self, function, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if function is torch.Tensor.cuda:
            return args[0]
        return function(*args, **(kwargs | {"device": "cpu"} if kwargs.get("device") == "cuda" else kwargs))


def record(checkpoint, turns, mel_stride, audio_stride):
    results = {}
    with _CpuForCuda():
        token2wav = _load_token2wav(checkpoint / "assets/token2wav")
        for name, turn in turns.items():
            with capture_calls(token2wav.flow, "inference_chunk") as calls:
                chunks = _run_turn(token2wav, **turn)
            results[f"{name}.lengths"] = torch.tensor([len(chunk) for chunk in chunks])
            results[f"{name}.mel"] = torch.cat([call.result[0][0].T for call in calls])[::mel_stride]
            results[f"{name}.sound"] = torch.from_numpy(np.concatenate(chunks))[::audio_stride]
    return results


def _load_token2wav(folder):
    # These only turn a recording into a voice's features, which the tests make up.
    for unused in ("s3tokenizer", "torchaudio", "torchaudio.compliance", "torchaudio.compliance.kaldi"):
        sys.modules[unused] = mock.MagicMock()
    from stepaudio2 import token2wav
    from stepaudio2.flashcosyvoice.modules.hifigan import ConvRNNF0Predictor, HiFTGenerator

    hift = HiFTGenerator(base_channels=16, f0_predictor=ConvRNNF0Predictor(cond_channels=16))
    with mock.patch.object(token2wav, "HiFTGenerator", return_value=hift):
        model = token2wav.Token2wav(folder)

    # The caches are allocated in the sizes of the published model.
    solver = model.flow.decoder
    dit, attention = solver.estimator, solver.estimator.blocks[0].attn
    depth, frames = len(dit.blocks), dit.att_cache_buffer.shape[3]
    dit.cnn_cache_buffer = torch.zeros(depth, 2, 2 * dit.in_proj.out_features, 2)
    dit.att_cache_buffer = torch.zeros(depth, 2, attention.num_heads, frames, 2 * attention.head_dim)
    solver.cnn_cache_buffer = torch.zeros(model.n_timesteps, *dit.cnn_cache_buffer.shape)
    solver.att_cache_buffer = torch.zeros(model.n_timesteps, *dit.att_cache_buffer.shape)
    # The flow's noise is sampled at construction and is not in a checkpoint. omnirt uses this table.
    solver.rand_noise = torch.from_numpy(np.random.default_rng(0).standard_normal((frames, 80), np.float32)).T[None]
    return model


def _run_turn(token2wav, seed, voice, units):
    """Return the audio of each unit."""
    duplex = MiniCPMODuplex.__new__(MiniCPMODuplex)  # Cutting codes into windows needs no thinker or talker.
    duplex.model = SimpleNamespace(tts=SimpleNamespace(audio_tokenizer=token2wav))
    duplex.chunk_terminator_token_ids = []
    tokens, mel, speaker = voice
    prompt = tokens[None], len(tokens), speaker[None], mel[None], len(mel)
    with mock.patch.object(token2wav, "_prepare_prompt", return_value=prompt):
        duplex._init_token2wav_cache(None)
    duplex._reset_token2wav_for_new_turn()
    windows, stream = [], token2wav.stream
    mix = token2wav.hift.m_source.l_linear.weight[0]

    def source_noise(like):
        """omnirt samples one noise for the mix of the harmonics. Give each harmonic its share of that."""
        noise = np.random.default_rng([seed, len(windows)]).standard_normal(like.shape[1], np.float32)
        return torch.from_numpy(noise)[None, :, None] * mix / mix.norm()

    def stream_floats(codes, **options):
        """Keep the samples before they are rounded to 16 bits, and give the loop as many zeros."""
        windows.append(stream(codes, return_waveform=True, **options)[0].clip(-1, 1))
        return bytes(2 * len(windows[-1]))

    with mock.patch.object(token2wav, "stream", stream_floats), mock.patch.object(torch, "randn_like", source_noise):
        chunks = [
            duplex._generate_waveform_from_tokens(codes, None, codes is units[-1], force_flush=codes is units[0])
            for codes in units
        ]
    # Each unit gives one window, which the loop may pad on the left.
    return [np.pad(window, (len(chunk) - len(window), 0)) for window, chunk in zip(windows, chunks, strict=True)]
