"""The names and shapes in `flow.pt` and `hift.pt`. Those files have no header that could be fetched alone."""

from omnirt.models.common.token2wav.layout import TIME_FEATURES, Shapes, generator_shapes, layer
from omnirt.models.cosyvoice3.config import CausalHiftConfig, FlowConfig

FLOW_FILE, HIFT_FILE = "flow.pt", "hift.pt"
DIT = "decoder.estimator."
POSITION_GROUPS = 16
PITCH_KERNELS = (4, 3, 3, 3, 3)  # The first looks ahead, and the others back.


def flow_shapes(config: FlowConfig) -> Shapes:
    bins, ahead, dit = config.output_size, config.pre_lookahead_layer, config.decoder.estimator
    dim, inner = dit.dim, dit.heads * dit.dim_head
    shapes: Shapes = {
        "input_embedding.weight": (config.vocab_size, bins),
        **layer("spk_embed_affine_layer", bins, config.spk_embed_dim),
        **layer("pre_lookahead_layer.conv1", ahead.channels, bins, ahead.pre_lookahead_len + 1),
        **layer("pre_lookahead_layer.conv2", bins, ahead.channels, 3),
        **layer(f"{DIT}time_embed.time_mlp.0", dim, TIME_FEATURES),
        **layer(f"{DIT}time_embed.time_mlp.2", dim, dim),
        **layer(f"{DIT}input_embed.proj", dim, 4 * bins),
        **layer(f"{DIT}input_embed.conv_pos_embed.conv1.0", dim, dim // POSITION_GROUPS, 31),
        **layer(f"{DIT}input_embed.conv_pos_embed.conv2.0", dim, dim // POSITION_GROUPS, 31),
        f"{DIT}rotary_embed.inv_freq": (dit.dim_head // 2,),
        **layer(f"{DIT}norm_out.linear", 2 * dim, dim),
        **layer(f"{DIT}proj_out", bins, dim),
    }
    for index in range(dit.depth):
        block = f"{DIT}transformer_blocks.{index}"
        shapes |= layer(f"{block}.attn_norm.linear", 6 * dim, dim)
        for part in "qkv":
            shapes |= layer(f"{block}.attn.to_{part}", inner, dim)
        shapes |= layer(f"{block}.attn.to_out.0", dim, inner)
        shapes |= layer(f"{block}.ff.ff.0.0", dit.ff_mult * dim, dim)
        shapes |= layer(f"{block}.ff.ff.2", dim, dit.ff_mult * dim)
    return shapes


def hift_shapes(config: CausalHiftConfig) -> Shapes:
    return generator_shapes(config, PITCH_KERNELS, config.conv_pre_look_right + 1, transposed=False)
