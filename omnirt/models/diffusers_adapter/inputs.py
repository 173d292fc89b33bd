"""What the adapter's painter is asked for."""

from msgspec import Struct

Tokens = list[list[int]]  # for each of the family's readers


class AdapterInputs(Struct, frozen=True):
    prompt: Tokens
    negative: Tokens | None  # None: without guidance
    width: int
    height: int
    frames: int
    steps: int
    scale: float
    distilled_scale: float | None
    flow_shift: float | None
    step_cache: bool | None
