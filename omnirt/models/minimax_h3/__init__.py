"""MiniMax-H3: generates video with audio from text, first and last frames, or references. Start with `spec`."""

from typing import TYPE_CHECKING

from omnirt.pipelines.registry import DIFFUSERS_INDEXES, Family, diffusers_class

if TYPE_CHECKING:
    from omnirt.loader.checkpoint import Checkpoint

# The native layout is not served. It is matched so that the spec can say which layout to use instead.
_INDEXES = (*DIFFUSERS_INDEXES, "FL2VA/model_index.json", "Ref2VA/model_index.json")


def _is_h3(checkpoint: "Checkpoint", download: bool) -> bool:
    return (diffusers_class(checkpoint, download, _INDEXES) or "").startswith("MiniMaxH3")


FAMILY = Family(
    name="MiniMax-H3",
    role="diffusion",
    target="omnirt.models.minimax_h3.spec:MiniMaxH3Spec",
    matches=_is_h3,
    requires={"diffusers": "diffusion"},
    tiny={"minimax-h3": "omnirt.models.minimax_h3.tiny:write_minimax_h3"},
)
