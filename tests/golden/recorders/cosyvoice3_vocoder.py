"""CosyVoice3's flow and HiFT, run by FunAudioLLM/CosyVoice."""

import sys
from types import SimpleNamespace
from unittest import mock

import torch


class _MatchaBase(torch.nn.Module):
    """Replaces the solver's base class from Matcha-TTS. CosyVoice overrides every method that inference calls."""

    def __init__(self, **settings):
        super().__init__()


def record(tensors):
    sys.modules["matcha.models.components.flow_matching"] = SimpleNamespace(BASECFM=_MatchaBase)
    for unused in ("torchaudio", "torchaudio.compliance", "torchaudio.compliance.kaldi"):
        sys.modules[unused] = mock.MagicMock(__spec__=mock.Mock())
    flow, hift = _build_flow(), _build_hift()
    for prefix, module in (("flow.", flow), ("hift.", hift)):
        weights = {name.removeprefix(prefix): tensor for name, tensor in tensors.items() if name.startswith(prefix)}
        module.eval().load_state_dict(weights)

    arguments = {"embedding": tensors["in.embedding"], "finalize": True}
    for name in ("token", "prompt_token", "prompt_feat"):
        arguments[name] = tensors[f"in.{name}"]
        arguments[f"{name}_len"] = torch.tensor([arguments[name].shape[1]])
    outputs = {
        "out.mel_full": flow.inference(**arguments, streaming=False)[0],
        "out.mel_chunked": flow.inference(**arguments, streaming=True)[0],
    }

    # The source's noise is sampled at construction and is not in a checkpoint. omnirt uses this table.
    mel, generator = tensors["in.mel"], torch.Generator().manual_seed(1)
    hift.m_source.l_sin_gen.sine_waves = torch.rand(1, 480 * mel.shape[2], 9, generator=generator)
    outputs["out.f0"] = hift.f0_predictor.double()(mel.double()).float()
    outputs["out.wav"], outputs["out.source"] = hift.inference(mel)
    return tensors | outputs


def _build_flow():
    """As in the published `cosyvoice3.yaml`, but for the widths, the depth and the vocabulary."""
    from cosyvoice.flow.DiT.dit import DiT
    from cosyvoice.flow.flow import CausalMaskedDiffWithDiT
    from cosyvoice.flow.flow_matching import CausalConditionalCFM
    from cosyvoice.transformer.upsample_encoder import PreLookaheadLayer

    mel_sizes = dict.fromkeys(("mel_dim", "mu_dim", "spk_dim", "out_channels"), 80)
    dit = DiT(
        dim=32, depth=2, heads=2, dim_head=16, ff_mult=2, static_chunk_size=50, num_decoding_left_chunks=-1, **mel_sizes
    )
    solver = SimpleNamespace(t_scheduler="cosine", training_cfg_rate=0.2, inference_cfg_rate=0.7)
    return CausalMaskedDiffWithDiT(
        input_size=80,
        vocab_size=64,
        input_frame_rate=25,
        pre_lookahead_layer=PreLookaheadLayer(in_channels=80, channels=16, pre_lookahead_len=3),
        decoder=CausalConditionalCFM(in_channels=240, cfm_params=solver, spk_emb_dim=80, estimator=dit),
    )


def _build_hift():
    from cosyvoice.hifigan.f0_predictor import CausalConvRNNF0Predictor
    from cosyvoice.hifigan.generator import CausalHiFTGenerator

    return CausalHiFTGenerator(
        base_channels=16,
        sampling_rate=24000,
        upsample_rates=[8, 5, 3],
        upsample_kernel_sizes=[16, 11, 7],
        source_resblock_kernel_sizes=[7, 7, 11],
        source_resblock_dilation_sizes=[[1, 3, 5]] * 3,
        conv_pre_look_right=4,
        f0_predictor=CausalConvRNNF0Predictor(cond_channels=16),
    )
