"""The pipelines that the adapter serves, and all that differs between them."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import Any, Literal

import torch

from omnirt.device.platform import Platform
from omnirt.models.common.diffusion.splitting import Plan
from omnirt.models.diffusers_adapter.rotary import turn_in_real_numbers
from omnirt.protocol.diffusion import Medium


@dataclass(frozen=True, slots=True)
class Reader:
    """A text encoder, in the subfolder `text_encoder{suffix}`, and its tokenizer."""

    kind: str
    tokens: int  # the most that it reads, after those `dropped`
    suffix: str = ""
    padding: Literal["none", "read", "zeros"] = "none"  # how its result comes to have `tokens` rows
    pooled: bool = False  # It sums up the prompt's beginning in one vector, beside a reader of the whole.
    template: str = "{}"
    dropped: int = 0  # rows of the template, which the denoiser does not see
    cleans: bool = False  # of entities, runs of spaces and damaged Unicode
    causal: bool = False
    backbone: str = ""  # the submodule that reads text
    unused: tuple[str, ...] = ()  # submodules that are not loaded
    # Only the feed-forward layers are split. They are most of the weights, and allow more ranks than the heads do.
    plan: Plan = field(default_factory=dict)

    @property
    def encoder(self) -> str:
        return f"text_encoder{self.suffix}"

    @property
    def tokenizer(self) -> str:
        return f"tokenizer{self.suffix}"


def _no_positions(down: int, across: int, text_rows: int) -> dict[str, Any]:
    return {}


@dataclass(frozen=True, slots=True)
class Family:
    name: str
    medium: Medium
    denoiser: str
    vae: str
    readers: tuple[Reader, ...]
    variants: Mapping[str, Any]  # the denoiser's settings that must be so, if they are given
    schedulers: tuple[str, ...] = ("FlowMatchEulerDiscreteScheduler",)
    plan: Plan | None = None  # for tensor parallelism, if the denoiser's class has none
    fit: Callable[[Platform, Any], None] | None = None  # makes the denoiser one that any device can run
    packed: bool = True  # The denoiser takes rows of 2x2 latents, and noise levels from 0 to 1.
    positions: Callable[[int, int, int], dict[str, Any]] = _no_positions  # the denoiser's arguments that tell them
    precise: bool = False  # Latents and the VAE are float32.
    # Classifier-free guidance
    scale_param: Literal["guidance_scale", "true_cfg_scale"] = "true_cfg_scale"
    scale: float = 1.0
    guides_unasked: bool = False
    blank: str = ""  # in place of a negative prompt
    keeps_norm: bool = False  # Each row of the guided prediction is as long as without guidance.
    distilled_scale: float | None = None  # if the denoiser takes one
    # What a request need not say
    width: int = 1024
    height: int = 1024
    frames: int = 1
    fps: float = 0.0
    steps: int = 50
    # The most that it may ask for
    most_pixels: int = 2048 * 1024
    most_seconds: int = 0
    most_rows: int = 120_000  # of the denoiser: 8 s of Wan 2.1 at 1280x720


def _flux_positions(down: int, across: int, text_rows: int) -> dict[str, Any]:
    image = torch.cartesian_prod(torch.zeros(1), torch.arange(down).float(), torch.arange(across).float())
    return {"img_ids": image, "txt_ids": torch.zeros(text_rows, 3)}


def _qwen_positions(down: int, across: int, text_rows: int) -> dict[str, Any]:
    return {"img_shapes": [[(1, down, across)]]}


def _plan(parent: str, **styles: str) -> dict[str, str]:
    return {f"{parent}.{name}": style for style, names in styles.items() for name in names.split()}


_QWEN_TEMPLATE = (
    "<|im_start|>system\nDescribe the image by detailing the color, shape, size, texture, quantity, text, spatial "
    "relationships of the objects and background:<|im_end|>\n<|im_start|>user\n{}<|im_end|>\n<|im_start|>assistant\n"
)
_QWEN = Reader(
    "Qwen2_5_VLForConditionalGeneration",
    1024,
    template=_QWEN_TEMPLATE,
    dropped=34,
    causal=True,
    backbone="model.language_model",
    unused=("model.visual", "lm_head"),
    plan=_plan("model.language_model.layers.*.mlp", colwise="gate_proj up_proj", rowwise="down_proj"),
)
_T5_PLAN = _plan("encoder.block.*.layer.1.DenseReluDense", colwise="wi wi_0 wi_1", rowwise="wo")
_T5 = Reader("T5EncoderModel", 512, suffix="_2", padding="read", plan=_T5_PLAN)
_UMT5 = Reader("UMT5EncoderModel", 512, padding="zeros", cleans=True, plan=_T5_PLAN)
_CLIP = Reader("CLIPTextModel", 77, padding="read", pooled=True)
_WAN_PLAN = _plan("blocks.*.*", colwise="to_q to_k to_v net.0.proj", rowwise="to_out.0 net.2")
_WAN_PLAN |= _plan("blocks.*.*", across_heads="norm_q norm_k")

FAMILIES = {
    "QwenImagePipeline": Family(
        "Qwen-Image",
        "image",
        "QwenImageTransformer2DModel",
        "AutoencoderKLQwenImage",
        readers=(_QWEN,),
        variants=dict.fromkeys(("guidance_embeds", "zero_cond_t", "use_additional_t_cond", "use_layer3d_rope"), False),
        fit=turn_in_real_numbers,
        positions=_qwen_positions,
        scale=4.0,
        blank=" ",
        keeps_norm=True,
    ),
    "FluxPipeline": Family(
        "Flux",
        "image",
        "FluxTransformer2DModel",
        "AutoencoderKL",
        readers=(_CLIP, _T5),
        variants={"patch_size": 1},
        positions=_flux_positions,
        distilled_scale=3.5,
        steps=28,
    ),
    "WanPipeline": Family(
        "Wan",
        "video",
        "WanTransformer3DModel",
        "AutoencoderKLWan",
        readers=(_UMT5,),
        variants={"image_dim": None, "added_kv_proj_dim": None, "patch_size": [1, 2, 2]},
        schedulers=("UniPCMultistepScheduler", "FlowMatchEulerDiscreteScheduler"),
        plan=_WAN_PLAN,
        packed=False,
        precise=True,
        scale_param="guidance_scale",
        scale=5.0,
        guides_unasked=True,
        width=832,
        height=480,
        frames=81,
        fps=16.0,
        most_pixels=1024 * 1024,
        most_seconds=12,
    ),
}


def member(family: Family, index: Mapping[str, Any], denoiser: Mapping[str, Any]) -> Family:
    """The row of a checkpoint that shares its pipeline class with another, by its makers' settings."""
    if family.distilled_scale is not None and not denoiser.get("guidance_embeds"):  # FLUX.1-schnell
        return replace(family, distilled_scale=None, steps=4, readers=(_CLIP, replace(_T5, tokens=256)))
    if index.get("expand_timesteps"):  # Wan2.2-TI2V-5B
        return replace(family, width=1280, height=704, frames=121, fps=24.0)
    return family
