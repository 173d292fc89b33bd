"""The names and shapes in `flow.pt` and `hift.pt`."""

from omnirt.models.common.token2wav.config import HiftConfig
from omnirt.models.common.token2wav.layout import TIME_FEATURES, Shapes, generator_shapes, layer
from omnirt.models.minicpm_o.code2wav_config import CODE_FRAMES, LOOK_AHEAD, DitConfig, EncoderConfig, FlowConfig

DIT = "decoder.estimator."
PITCH_KERNELS = (3,) * 5
TAIL = 2  # the earlier steps that a causal convolution reads


def flow_shapes(config: FlowConfig) -> Shapes:
    bins, width = config.output_size, config.encoder.output_size
    return {
        "input_embedding.weight": (config.vocab_size, width),
        **layer("spk_embed_affine_layer", bins, config.spk_embed_dim),
        **_encoder(config.encoder),
        **layer("encoder_proj", bins, width),
        **_dit(config.decoder.estimator, bins),
    }


def hift_shapes(config: HiftConfig) -> Shapes:
    return generator_shapes(config, PITCH_KERNELS, first_kernel=7, transposed=True)


def _encoder(config: EncoderConfig) -> Shapes:
    width, heads = config.output_size, config.attention_heads
    shapes = {
        **layer("encoder.pre_lookahead_layer.conv1", width, width, LOOK_AHEAD + 1),
        **layer("encoder.pre_lookahead_layer.conv2", width, width, TAIL + 1),
        **layer("encoder.up_layer.conv", width, width, CODE_FRAMES * TAIL + 1),
        **layer("encoder.after_norm", width),
    }
    for stack, depth in (("encoder.", config.num_blocks), ("encoder.up_", config.num_up_blocks)):
        shapes |= layer(f"{stack}embed.out.0", width, width) | layer(f"{stack}embed.out.1", width)
        for block in (f"{stack}encoders.{index}" for index in range(depth)):
            for part in ("q", "k", "v", "out"):
                shapes |= layer(f"{block}.self_attn.linear_{part}", width, width)
            shapes[f"{block}.self_attn.linear_pos.weight"] = (width, width)
            shapes |= {f"{block}.self_attn.pos_bias_{part}": (heads, width // heads) for part in "uv"}
            shapes |= layer(f"{block}.feed_forward.w_1", config.linear_units, width)
            shapes |= layer(f"{block}.feed_forward.w_2", width, config.linear_units)
            shapes |= layer(f"{block}.norm_mha", width) | layer(f"{block}.norm_ff", width)
    return shapes


def _dit(config: DitConfig, bins: int) -> Shapes:
    width, inner = config.hidden_size, config.num_heads * config.head_dim
    shapes = {
        **layer(f"{DIT}t_embedder.mlp.0", width, TIME_FEATURES),
        **layer(f"{DIT}t_embedder.mlp.2", width, width),
        **layer(f"{DIT}in_proj", width, 4 * bins),
        **layer(f"{DIT}final_layer.adaLN_modulation.1", 2 * width, width),
        **layer(f"{DIT}final_layer.linear", bins, width),
    }
    for block in (f"{DIT}blocks.{index}" for index in range(config.depth)):
        shapes |= layer(f"{block}.adaLN_modulation.1", 9 * width, width)
        for part in "qkv":
            shapes |= layer(f"{block}.attn.to_{part}", inner, width)
        shapes |= layer(f"{block}.attn.q_norm", config.head_dim) | layer(f"{block}.attn.k_norm", config.head_dim)
        shapes |= layer(f"{block}.attn.proj", width, inner)
        for index in (1, 6):
            shapes |= layer(f"{block}.conv.block.{index}", width, width, TAIL + 1)
        shapes |= layer(f"{block}.conv.block.3", width)
        shapes |= layer(f"{block}.mlp.fc1", int(width * config.mlp_ratio), width)
        shapes |= layer(f"{block}.mlp.fc2", width, int(width * config.mlp_ratio))
    return shapes
