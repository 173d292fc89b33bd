"""Piper voices: text to speech on onnxruntime, a clause at a time. Start with `pipeline`."""

import os
from typing import TYPE_CHECKING

from omnirt.pipelines.registry import Family

if TYPE_CHECKING:
    from omnirt.loader.checkpoint import Checkpoint

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # onnxruntime reads it at import.

CATALOGUE = "voices.json"


def _has_voices(checkpoint: "Checkpoint", download: bool) -> bool:
    if checkpoint.folder is not None:
        return not checkpoint.find("config.json") and any(checkpoint.folder.rglob("*.onnx.json"))
    return checkpoint.find(CATALOGUE, download) is not None


FAMILY = Family(
    name="Piper voices", role="tts", target="omnirt.models.piper.pipeline:PiperPipeline", matches=_has_voices
)
