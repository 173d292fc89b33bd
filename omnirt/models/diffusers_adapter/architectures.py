"""The diffusers pipelines that the adapter serves, as a table of everything that differs between them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any, Literal

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.models.common.diffusion.modules import Forward, wrap_forward
from omnirt.models.common.diffusion.tensor_parallel import TensorParallelPlan, make_tp_plan
from omnirt.protocol.diffusion import Medium


@dataclass(frozen=True, slots=True)
class TextEncoderSpec:
    """A text encoder in the subfolder `text_encoder{suffix}`, and how a prompt is tokenized for it."""

    class_name: str
    max_tokens: int  # not counting `prefix_tokens`
    suffix: str = ""
    padding: Literal["none", "tokens", "zeros"] = "none"  # to `max_tokens`: pad tokens before it, or zeros after it
    pooled: bool = False  # It gives one vector for the truncated prompt, beside an encoder of the whole prompt.
    template: str = "{}"
    prefix_tokens: int = 0  # of the template; they are dropped from the output
    cleans_prompt: bool = False  # of HTML entities, repeated spaces and broken Unicode
    causal: bool = False
    backbone: str = ""  # the submodule that encodes text
    unused: tuple[str, ...] = ()  # submodules that are not loaded
    # Only the feed-forward layers are sharded. They are most of the weights, and allow more ranks than the heads do.
    tp_plan: TensorParallelPlan = field(default_factory=dict)

    @property
    def subfolder(self) -> str:
        return f"text_encoder{self.suffix}"

    @property
    def tokenizer_subfolder(self) -> str:
        return f"tokenizer{self.suffix}"


def _flux_positions(height: int, width: int, text_tokens: int) -> dict[str, Any]:
    image = torch.cartesian_prod(torch.zeros(1), torch.arange(height).float(), torch.arange(width).float())
    return {"img_ids": image, "txt_ids": torch.zeros(text_tokens, 3)}


def _qwen_positions(height: int, width: int, text_tokens: int) -> dict[str, Any]:
    return {"img_shapes": [[(1, height, width)]]}


@dataclass(frozen=True, slots=True)
class PipelineArchitecture:
    """The components, guidance, defaults and limits of one diffusers pipeline class."""

    name: str
    medium: Medium
    dit_class: str
    vae_class: str
    text_encoders: tuple[TextEncoderSpec, ...]
    required_config: Mapping[str, Any]  # DiT config values; any other value is a variant that we do not serve
    schedulers: tuple[str, ...] = ("FlowMatchEulerDiscreteScheduler",)
    tp_plan: TensorParallelPlan | None = None  # if the DiT's class has none
    adapt_dit: Callable[[Platform, Any], None] | None = None  # replaces ops that some devices lack
    packed: bool = True  # The DiT takes latents packed into 2x2 patches, and timesteps from 0 to 1.
    position_kwargs: Callable[[int, int, int], dict[str, Any]] = lambda *_: {}  # from the size in patches
    fp32_latents: bool = False  # and a float32 VAE
    # Classifier-free guidance (CFG)
    cfg_param: Literal["guidance_scale", "true_cfg_scale"] = "true_cfg_scale"
    cfg_scale: float = 1.0
    cfg_by_default: bool = False  # even without a negative prompt
    default_negative_prompt: str = ""
    cfg_renorm: bool = False  # Each token's guided prediction is rescaled to the norm of its conditional one.
    distilled_scale: float | None = None  # if the DiT takes an embedded guidance scale
    # Request defaults
    width: int = 1024
    height: int = 1024
    frames: int = 1
    fps: float = 0.0
    steps: int = 50
    # Request limits
    max_pixels: int = 2048 * 1024
    max_seconds: int = 0
    max_latent_tokens: int = 120_000  # 8 s of Wan 2.1 at 1280x720


def _use_real_rope(platform: Platform, dit: Any) -> None:
    """Compute Qwen-Image's rotary embedding in real numbers. diffusers uses complex ones, which Ascend lacks."""
    wrap_forward(dit.pos_embed, partial(_real_rope_tables, platform))
    for block in dit.transformer_blocks:
        block.attn.processor = _QwenAttentionProcessor()


def _real_rope_tables(platform: Platform, forward: Forward, /, *args: Any, **kwargs: Any) -> tuple[Tensor, ...]:
    """Return the image's and the text's tables, [tokens, head_dim], with cosines and sines interleaved."""
    tables = forward(*args, **kwargs | {"device": torch.device("cpu")})
    return tuple(platform.upload(torch.view_as_real(table).flatten(1)) for table in tables)


def _apply_rope(x: Tensor, table: Tensor) -> Tensor:
    real, imaginary = x.unflatten(-1, (-1, 2)).unbind(-1)
    cos, sin = table[:, None].unflatten(-1, (-1, 2)).unbind(-1)
    return torch.stack([real * cos - imaginary * sin, real * sin + imaginary * cos], -1).flatten(-2).to(x.dtype)


class _QwenAttentionProcessor:
    """Joint attention over text and image tokens. A batch is one prompt, so there is no padding to mask."""

    def __call__(
        self,
        attn: Any,
        hidden_states: Tensor,  # [1, tokens, width]
        encoder_hidden_states: Tensor,
        image_rotary_emb: tuple[Tensor, Tensor],
        attention_mask: None = None,
        encoder_hidden_states_mask: None = None,
    ) -> tuple[Tensor, Tensor]:
        def project(text: Forward, image: Forward, norms: tuple[Forward, Forward] | None = None) -> Tensor:
            streams = [x.unflatten(-1, (attn.heads, -1)) for x in (text(encoder_hidden_states), image(hidden_states))]
            return torch.cat([norm(x) for norm, x in zip(norms, streams, strict=True)] if norms else streams, 1)

        table, text_tokens = torch.cat(image_rotary_emb[::-1]), encoder_hidden_states.shape[1]
        q = _apply_rope(project(attn.add_q_proj, attn.to_q, (attn.norm_added_q, attn.norm_q)), table)
        k = _apply_rope(project(attn.add_k_proj, attn.to_k, (attn.norm_added_k, attn.norm_k)), table)
        v = project(attn.add_v_proj, attn.to_v)
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        output = F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)
        return attn.to_out[0](output[:, text_tokens:]), attn.to_add_out(output[:, :text_tokens])


_QWEN_TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
_QWEN = TextEncoderSpec(
    "Qwen2_5_VLForConditionalGeneration",
    1024,
    template=_QWEN_TEMPLATE,
    prefix_tokens=34,
    causal=True,
    backbone="model.language_model",
    unused=("model.visual", "lm_head"),
    tp_plan=make_tp_plan("model.language_model.layers.*.mlp", colwise="gate_proj up_proj", rowwise="down_proj"),
)
_QWEN_VARIANT_FLAGS = ("guidance_embeds", "zero_cond_t", "use_additional_t_cond", "use_layer3d_rope")
_T5_PLAN = make_tp_plan("encoder.block.*.layer.1.DenseReluDense", colwise="wi wi_0 wi_1", rowwise="wo")
_T5 = TextEncoderSpec("T5EncoderModel", 512, suffix="_2", padding="tokens", tp_plan=_T5_PLAN)
_UMT5 = TextEncoderSpec("UMT5EncoderModel", 512, padding="zeros", cleans_prompt=True, tp_plan=_T5_PLAN)
_CLIP = TextEncoderSpec("CLIPTextModel", 77, padding="tokens", pooled=True)
_WAN_PLAN = make_tp_plan("blocks.*.*", colwise="to_q to_k to_v net.0.proj", rowwise="to_out.0 net.2")
_WAN_PLAN |= make_tp_plan("blocks.*.*", across_heads="norm_q norm_k")

ARCHITECTURES = {
    "QwenImagePipeline": PipelineArchitecture(
        "Qwen-Image",
        "image",
        "QwenImageTransformer2DModel",
        "AutoencoderKLQwenImage",
        text_encoders=(_QWEN,),
        required_config=dict.fromkeys(_QWEN_VARIANT_FLAGS, False),
        adapt_dit=_use_real_rope,
        position_kwargs=_qwen_positions,
        cfg_scale=4.0,
        default_negative_prompt=" ",
        cfg_renorm=True,
    ),
    "FluxPipeline": PipelineArchitecture(
        "Flux",
        "image",
        "FluxTransformer2DModel",
        "AutoencoderKL",
        text_encoders=(_CLIP, _T5),
        required_config={"patch_size": 1},
        position_kwargs=_flux_positions,
        distilled_scale=3.5,
        steps=28,
    ),
    "WanPipeline": PipelineArchitecture(
        "Wan",
        "video",
        "WanTransformer3DModel",
        "AutoencoderKLWan",
        text_encoders=(_UMT5,),
        required_config={"image_dim": None, "added_kv_proj_dim": None, "patch_size": [1, 2, 2]},
        schedulers=("UniPCMultistepScheduler", "FlowMatchEulerDiscreteScheduler"),
        tp_plan=_WAN_PLAN,
        packed=False,
        fp32_latents=True,
        cfg_param="guidance_scale",
        cfg_scale=5.0,
        cfg_by_default=True,
        width=832,
        height=480,
        frames=81,
        fps=16.0,
        max_pixels=1024 * 1024,
        max_seconds=12,
    ),
}


def resolve_variant(
    arch: PipelineArchitecture, model_index: Mapping[str, Any], dit_config: Mapping[str, Any]
) -> PipelineArchitecture:
    """Apply the published settings of a checkpoint that shares its pipeline class with another model."""
    if arch.distilled_scale is not None and not dit_config.get("guidance_embeds"):  # FLUX.1-schnell
        return replace(arch, distilled_scale=None, steps=4, text_encoders=(_CLIP, replace(_T5, max_tokens=256)))
    if model_index.get("expand_timesteps"):  # Wan2.2-TI2V-5B
        return replace(arch, width=1280, height=704, frames=121, fps=24.0)
    return arch
