"""MiniCPM-o 4.5: an omni model that converses in turns or in full duplex. Start with `pipeline`."""

from pathlib import Path

from omnirt.pipelines.registry import DefaultDeployment, Family

FAMILY = Family(
    name="MiniCPM-o 4.5",
    role="omni",
    target="omnirt.models.minicpm_o.pipeline:MiniCpmOPipeline",
    model_types=("minicpmo",),
    deployment=DefaultDeployment(Path(__file__).with_name("minicpmo_4_5.yaml")),
    tiny={"minicpm-o": "omnirt.models.minicpm_o.tiny:write_minicpm_o"},
)
