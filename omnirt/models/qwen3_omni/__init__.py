"""Qwen3-Omni: a multimodal thinker, a talker that turns its text into codes, and a vocoder. Start with `pipeline`."""

from pathlib import Path
from typing import TYPE_CHECKING

from omnirt.pipelines.registry import DefaultDeployment, Family

if TYPE_CHECKING:
    from omnirt.loader.checkpoint import Checkpoint

_PUBLISHED_WIDTH = 2048


def _deployment(checkpoint: "Checkpoint") -> DefaultDeployment:
    config = checkpoint.json("config.json")
    name = "qwen3_omni_moe.yaml" if config.get("enable_audio_output", True) else "qwen3_omni_moe_thinker_only.yaml"
    # The platform sections' devices and context lengths are planned for the published thinker. For a narrower one,
    # the memory plan chooses the context, on one device.
    width = config.get("thinker_config", {}).get("text_config", {}).get("hidden_size", _PUBLISHED_WIDTH)
    return DefaultDeployment(Path(__file__).with_name(name), use_platform_sections=width >= _PUBLISHED_WIDTH)


FAMILY = Family(
    name="Qwen3-Omni",
    role="omni",
    target="omnirt.models.qwen3_omni.pipeline:Qwen3OmniPipeline",
    model_types=("qwen3_omni_moe",),
    deployment=_deployment,
    tiny={"qwen3-omni": "omnirt.models.qwen3_omni.tiny:write_qwen3_omni"},
)
