"""A family that omnirt does not have. `test_registry.py` copies this folder into a copy of `omnirt/models`."""

from pathlib import Path

from omnirt.pipelines.registry import DefaultDeployment, Family

FAMILY = Family(
    name="Beep",
    role="tts",
    target=f"{__name__}.model:BeepPipeline",
    model_types=("beep",),
    deployment=DefaultDeployment(Path(__file__).with_name("beep.yaml")),
    tiny={"beep": f"{__name__}.model:write_beep"},
)
