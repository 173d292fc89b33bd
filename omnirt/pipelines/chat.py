"""The front end's side of a chat model on any engine: its prompt, its stage request and its sampling defaults."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any

import msgspec

from omnirt.errors import ConfigError, InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.pipelines.base import StageSpec
from omnirt.protocol.inputs import AudioInput, ChatInput, ImageInput, ReasoningEffort
from omnirt.protocol.outputs import OutputItem, Segment
from omnirt.protocol.payload import Payload, from_payload, to_payload
from omnirt.protocol.sampling import Constraint, ReasoningFormat, SamplingParams
from omnirt.protocol.stage import Append, MultiModalItem, StageRequest, TokenInputs, Update
from omnirt.runner.input_processor import StageInputProcessor
from omnirt.text import detokenizer, tool_prompt
from omnirt.text.chat_template import ChatRendering, ChatTemplate, ContentFormat
from omnirt.text.grammar.builder import build_constraint
from omnirt.text.grammar.matcher import GrammarPayload
from omnirt.text.prompt_tokenizer import Prompt, PromptTokenizer, split_prompt
from omnirt.text.tool_parser import TOOL_TAGS

_BAN_BIAS = -100.0


class PromptTemplate(msgspec.Struct, frozen=True):
    """A rendered prompt with a gap for the transcript of each audio input."""

    pieces: list[list[str | int]]  # each a `Prompt`; the gaps lie between them
    media: list[MultiModalItem] = []  # in order; `ChatSpec.tokenize` sets their offsets


class ChatSpec(StageSpec):
    """Base class for the spec of a stage that answers chats. A vision model overrides `_expand_images`."""

    name = "llm"
    max_image_size = 0  # the longest side of an input image, in pixels; 0 for a model that takes none
    _content_format: ContentFormat = "string"

    def __init__(self, checkpoint: Checkpoint, text_config: Any) -> None:
        super().__init__(checkpoint)
        self._config = text_config
        self._generation_config = checkpoint.json("generation_config.json", required=False)

    @cached_property
    def chat_template(self) -> ChatTemplate:
        tokenizer = self.checkpoint.tokenizer
        if tokenizer.chat_template:
            source = tokenizer.get_chat_template()
        else:
            source = self.checkpoint.json("chat_template.json", required=False).get("chat_template") or ""
        return ChatTemplate(tokenizer, source, self.max_context, self._content_format)

    @property
    def prompt_tokenizer(self) -> PromptTokenizer:
        return self.chat_template.prompt_tokenizer

    def default_sampling(self) -> dict[str, Any]:
        names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
        return {name: self._generation_config[name] for name in names if self._generation_config.get(name) is not None}

    def default_effort(self, chat: ChatInput) -> ReasoningEffort | None:
        """Turn reasoning off for a spoken answer, whose client would wait in silence. None defers to the template."""
        return None if chat.voice is None else "none"

    def can_reason(self) -> bool:
        return self.chat_template.reasoning_tags is not None

    def end_tokens(self) -> set[int]:
        eos = self._generation_config.get("eos_token_id", getattr(self._config, "eos_token_id", None))
        tokens = [*(eos if isinstance(eos, list) else [eos]), self.checkpoint.tokenizer.eos_token_id]
        return {token for token in tokens if token is not None}

    def download(self) -> None:
        if not self.chat_template.source:
            raise ConfigError(f"{self.checkpoint.source} has no chat template; serve its instruction-tuned version")
        super().download()

    def input_processor(self, options: Payload) -> StageInputProcessor:
        return TranscriptInputProcessor(from_payload(options, PromptTemplate), self.tokenize)

    def process_chat(
        self, stage: int, chat: ChatInput, sampling: SamplingParams
    ) -> tuple[StageRequest, PromptTemplate]:
        """Return this stage's request, with its grammar, stop strings and reasoning format, and its prompt."""
        rendering = ChatRendering(self.chat_template, chat, self.default_effort(chat))
        return self._build_request(stage, rendering, sampling), self._build_prompt(rendering)

    def render(self, chat: ChatInput) -> PromptTemplate:
        """Apply the chat template, leaving a gap for each audio input."""
        return self._build_prompt(ChatRendering(self.chat_template, chat, self.default_effort(chat)))

    def tokenize(self, prompt: Prompt, media: Sequence[MultiModalItem]) -> TokenInputs:
        return TokenInputs(self.prompt_tokenizer.encode(prompt))

    def token_bytes(self, token_id: int) -> bytes:
        return detokenizer.token_bytes(self.checkpoint.tokenizer.backend_tokenizer, token_id)

    def _build_prompt(self, rendering: ChatRendering) -> PromptTemplate:
        prompt, media = self._expand_images(*rendering.prompt())
        pieces = split_prompt(prompt, rendering.audio_placeholder)
        parts = (part for message in rendering.chat.messages for part in message.parts)
        if len(pieces) - 1 != sum(isinstance(part, AudioInput) for part in parts):
            raise InvalidRequestError("the model's chat template drops or repeats a message with audio", "messages")
        return PromptTemplate(pieces, media)

    def _build_request(self, stage: int, rendering: ChatRendering, sampling: SamplingParams) -> StageRequest:
        template, chat, reasoning = self.chat_template, rendering.chat, rendering.reasoning_format()
        constraint, stop_tags = self._build_constraint(chat, reasoning), _stop_tags(chat, sampling, reasoning)
        bias = sampling.logit_bias
        if reasoning.state == "optional" and rendering.thinking is False and not template.has_thinking_switch:
            bias = {token: _BAN_BIAS for tag, token in template.tag_tokens.items() if tag == reasoning.start} | bias
        parsed_tags = (reasoning.start, reasoning.end, *(TOOL_TAGS if constraint or stop_tags else ()))
        sampling = msgspec.structs.replace(
            sampling,
            stop=sampling.stop + stop_tags,
            logit_bias=bias,
            constraint=constraint,
            reasoning=reasoning,
            special_tags={token: tag for tag, token in template.tag_tokens.items() if tag in parsed_tags},
        )
        if constraint is None:
            return StageRequest(stage, sampling, emits=True)
        for name in ("ignore_eos", "min_tokens"):
            if getattr(sampling, name):
                raise InvalidRequestError("tools or a schema decide where the answer ends; leave it out", name)
        return StageRequest(stage, sampling, prepare=to_payload(GrammarPayload(constraint.grammar)), emits=True)

    def _build_constraint(self, chat: ChatInput, reasoning: ReasoningFormat) -> Constraint | None:
        template, tools = self.chat_template, chat.tools
        if tools and not tools.functions and tools.choice != "required" and tools.forced_function is None:
            tools = None
        if tools is None and chat.json_schema is None:
            return None
        if tools and not template.supports_tools:  # Such a model does not know when to stop, and repeats its call.
            tools = replace(tools, parallel=False)
        used_functions = tool_prompt.called_since_user(chat.messages) if tools and not template.lists_tools else None
        return build_constraint(tools, chat.json_schema, reasoning, template.tag_tokens, used_functions)

    def _expand_images(self, prompt: Prompt, images: list[ImageInput]) -> tuple[Prompt, list[MultiModalItem]]:
        """Return the prompt with each image's placeholder tokens, and the inputs for the vision encoder."""
        return prompt, []


def _stop_tags(chat: ChatInput, sampling: SamplingParams, reasoning: ReasoningFormat) -> tuple[str, ...]:
    """Return the tags that end the answer if they appear in its text.

    A tool tag outside a tool call means that the model is inventing a result, or a call that nobody can run. A
    reasoning block that starts after some text escapes the reasoning parser, and would be spoken.
    """
    if chat.json_schema is not None or sampling.ignore_eos:
        return ()
    if chat.voice is not None:
        return (*TOOL_TAGS, reasoning.start)
    has_tools = (chat.tools and chat.tools.functions) or any(message.tool_calls for message in chat.messages)
    return TOOL_TAGS if has_tools else ()


class TranscriptInputProcessor(StageInputProcessor):
    """Fills the gaps of a `PromptTemplate` with the previous stage's transcripts, and sends the whole prompt."""

    def __init__(
        self, template: PromptTemplate, tokenize: Callable[[Prompt, Sequence[MultiModalItem]], TokenInputs]
    ) -> None:
        self._template = template
        self._tokenize = tokenize
        self._transcripts = [""]

    def push(self, items: Sequence[OutputItem]) -> list[Update]:
        self._transcripts[-1] += "".join(item.text for item in items if isinstance(item, Segment))
        return []

    def end(self) -> list[Update]:
        self._transcripts.append("")
        return []

    def finish(self) -> list[Update]:
        pairs = zip(self._template.pieces, self._transcripts, strict=True)
        prompt = [part for piece, transcript in pairs for part in (*piece, transcript.strip())]
        return [Append(self._tokenize(prompt, self._template.media))]

    def reset(self) -> list[Update]:
        self._transcripts = [""]
        return []
