"""How a request samples and constrains its tokens."""

from typing import Literal

from msgspec import Struct

THINK = "<think>"
END_THINK = "</think>"


class Constraint(Struct, frozen=True):
    """The grammar that each answer must match."""

    grammar: str  # llguidance's Lark
    calls: bool = True  # the answer may contain tool calls
    json: bool = False  # the text outside tool calls is one JSON value
    refused: tuple[str, ...] = ()  # a call to one of these functions is dropped, and ends the answer


class ReasoningFormat(Struct, frozen=True):
    """The tags around a model's reasoning."""

    start: str = THINK
    end: str = END_THINK
    # "open": the prompt has opened the block. "none": it has closed one, or the model is not known to reason.
    state: Literal["none", "optional", "open"] = "none"


class SamplingParams(Struct, frozen=True, omit_defaults=True):
    temperature: float = 1.0
    top_k: int = 0  # 0 or less keeps every token
    top_p: float = 1.0
    min_p: float = 0.0
    presence_penalty: float = 0.0
    frequency_penalty: float = 0.0
    repetition_penalty: float = 1.0
    logit_bias: dict[int, float] = {}
    seed: int | None = None
    max_tokens: int | None = None
    min_tokens: int = 0
    stop: tuple[str, ...] = ()
    stop_token_ids: tuple[int, ...] = ()
    ignore_eos: bool = False
    logprobs: int | None = None  # how many alternatives to report beside each token
    constraint: Constraint | None = None
    reasoning: ReasoningFormat | None = None
    special_tags: dict[int, str] = {}  # tool call and reasoning tags that are special tokens, which decoding omits
