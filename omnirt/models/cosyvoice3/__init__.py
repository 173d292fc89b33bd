"""CosyVoice3: text to speech in the voice of a short reference recording. Start with `pipeline`."""

from pathlib import Path

from omnirt.pipelines.registry import DefaultDeployment, Family

CONFIG_FILE = "cosyvoice3.yaml"  # in a checkpoint; the file of that name in this folder is a deploy file

FAMILY = Family(
    name="CosyVoice3",
    role="tts",
    target="omnirt.models.cosyvoice3.pipeline:CosyVoice3Pipeline",
    matches=lambda checkpoint, download: checkpoint.find(CONFIG_FILE, download) is not None,
    deployment=DefaultDeployment(Path(__file__).with_name("cosyvoice3.yaml")),
    tiny={"cosyvoice3": "omnirt.models.cosyvoice3.tiny:write_cosyvoice3"},
)
