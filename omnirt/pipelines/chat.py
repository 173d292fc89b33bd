"""What a chat model has whichever engine runs it: its template, its tokens and its sampling defaults."""

import re
import secrets
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property, partial
from typing import Any

import msgspec

from omnirt.errors import ConfigError, InvalidRequestError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.pipelines.base import StageSpec
from omnirt.pipelines.chat_input import PromptTemplate, TranscriptInputProcessor
from omnirt.protocol.inputs import AudioInput, ChatInput, ChatMessage, Function, ImageInput, ReasoningEffort, ToolCall
from omnirt.protocol.stage import (
    Constraint,
    MultiModalItem,
    Payload,
    ReasoningFormat,
    SamplingParams,
    StageRequest,
    TokenInputs,
)
from omnirt.runner.input_processor import StageInputProcessor
from omnirt.text import tool_prompt
from omnirt.text.chat_template import Mask, TemplateRenderer
from omnirt.text.grammar.builder import constrain
from omnirt.text.prompt_tokenizer import Prompt, PromptTokenizer, split
from omnirt.text.reasoning import REASONING_TAGS
from omnirt.text.tool_parser import CALL, END_CALL, TOOL_TAGS

_LONG_TOKEN, _LONGEST_TOKEN, _PIECE = 8, 128, 2**14  # characters
_THINKING_SWITCHES = ("enable_thinking", "thinking")  # the names that chat templates give it
_FORBIDDEN = -100.0


class ChatSpec(StageSpec):
    name = "llm"
    image_edge = 0  # it sees no pictures

    def __init__(self, checkpoint: Checkpoint, text_config: Any) -> None:
        super().__init__(checkpoint)
        self._config = text_config
        self._generation = checkpoint.json("generation_config.json", required=False)

    def default_sampling(self) -> dict[str, Any]:
        names = ("temperature", "top_k", "top_p", "min_p", "repetition_penalty")
        return {name: self._generation[name] for name in names if self._generation.get(name) is not None}

    def end_tokens(self) -> set[int]:
        listed = self._generation.get("eos_token_id", getattr(self._config, "eos_token_id", None))
        tokens = [*(listed if isinstance(listed, list) else [listed]), self.checkpoint.tokenizer.eos_token_id]
        return {token for token in tokens if token is not None}

    def download(self) -> None:
        if not self._template:
            raise ConfigError(f"{self.checkpoint.source} has no chat template; serve its instruction-tuned version")
        super().download()

    def input_processor(self, options: Payload) -> StageInputProcessor:
        return TranscriptInputProcessor(msgspec.convert(options, PromptTemplate), self.tokenize)

    def render(self, chat: ChatInput) -> PromptTemplate:
        """Apply the chat template, leaving a gap for each sound."""
        gap = f"\ue000{secrets.token_hex(8)}\ue000"
        turns, functions = self._for_template(chat)
        render = partial(self._prompt, chat, turns, functions, gap)
        self._check_length(text := render(Mask()))
        parts = [part for turn in turns for part in turn.parts]
        pictures = [part for part in parts if isinstance(part, ImageInput)]
        prompt, media = self._place_pictures(self._renderer.prompt(text, render), pictures)
        pieces = split(prompt, gap)
        if len(pieces) - 1 != sum(isinstance(part, AudioInput) for part in parts):
            raise InvalidRequestError("the model's chat template drops or repeats a message with audio", "messages")
        return PromptTemplate(pieces, media)

    def stage_request(self, stage: int, chat: ChatInput, sampling: SamplingParams) -> StageRequest:
        """Its hop on a chat's route, still without the prompt."""
        reasoning = self._reasoning_format(chat)
        constraint, stop, bias = self._constraint(chat, reasoning), sampling.stop, sampling.logit_bias
        has_tools = (chat.tools and chat.tools.functions) or any(turn.tool_calls for turn in chat.messages)
        spoken, stops_at_tags = chat.voice is not None, chat.json_schema is None and not sampling.ignore_eos
        if stops_at_tags and (has_tools or spoken):
            stop += TOOL_TAGS  # Outside a call, the model is making up a result or a call that nobody can run.
        if stops_at_tags and spoken:
            stop += (reasoning.start,)  # A block that begins after some text is not the parser's.
        if reasoning.state == "optional" and self._thinks(chat) is False and not self._has_thinking_switch:
            bias = {token: _FORBIDDEN for tag, token in self._tag_tokens.items() if tag == reasoning.start} | bias
        shown = (reasoning.start, reasoning.end, *(TOOL_TAGS if constraint or stop != sampling.stop else ()))
        marks = {token: tag for tag, token in self._tag_tokens.items() if tag in shown}
        sampling = msgspec.structs.replace(
            sampling, stop=stop, logit_bias=bias, constraint=constraint, reasoning=reasoning, special_tags=marks
        )
        if constraint is None:
            return StageRequest(stage, sampling, emits=True)
        for name in ("ignore_eos", "min_tokens"):
            if getattr(sampling, name):
                raise InvalidRequestError("tools or a schema decide where the answer ends; leave it out", name)
        return StageRequest(stage, sampling, prepare={"grammar": constraint.grammar}, emits=True)

    def _check_length(self, text: str) -> None:
        """Tokenising takes hundreds of bytes a token, so a text that looks too long is first counted in pieces."""
        context, tokenizer, tokens = self.max_context, self.checkpoint.tokenizer.backend_tokenizer, 0
        for at in range(0, len(text) if len(text) > _LONG_TOKEN * context else 0, _PIECE):
            tokens += len(tokenizer.encode_batch([text[at : at + _PIECE]], add_special_tokens=False)[0])
            if tokens > 2 * context:  # Well clear of what the cuts add.
                cause = f"over {tokens} tokens do not fit in the model's context of {context}; shorten the conversation"
                raise InvalidRequestError(cause, "messages", "context_length_exceeded")

    def _constraint(self, chat: ChatInput, reasoning: ReasoningFormat) -> Constraint | None:
        tools = chat.tools
        if tools and not tools.functions and tools.choice != "required" and tools.only is None:
            tools = None
        if tools is None and chat.json_schema is None:
            return None
        if tools and not self._knows_tools:  # A model that never learnt when to stop calling repeats itself.
            tools = replace(tools, parallel=False)
        spent = tool_prompt.called_since_user(chat.messages) if tools and not self._lists_tools else None
        return constrain(tools, chat.json_schema, reasoning, self._tag_tokens, spent)

    def can_reason(self) -> bool:
        return self._reasoning_tags is not None

    def default_effort(self, chat: ChatInput) -> ReasoningEffort | None:
        """None leaves it to the chat template. A listener would wait in silence while the model thinks."""
        return None if chat.voice is None else "none"

    def tokenize(self, prompt: Prompt, media: Sequence[MultiModalItem]) -> TokenInputs:
        return TokenInputs(self.prompt_tokenizer.encode(prompt))

    @cached_property
    def prompt_tokenizer(self) -> PromptTokenizer:
        tokenizer = self.checkpoint.tokenizer
        named = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
        return PromptTokenizer(tokenizer.backend_tokenizer, "\n".join([self._template or "", *named.values()]))

    @cached_property
    def _renderer(self) -> TemplateRenderer:
        return TemplateRenderer(self.prompt_tokenizer, self._template or "")

    def token_bytes(self, token_id: int) -> bytes:
        tokenizer = self.checkpoint.tokenizer.backend_tokenizer
        piece: str = tokenizer.id_to_token(token_id) or ""
        if byte := re.fullmatch("<0x([0-9A-F]{2})>", piece):
            return bytes.fromhex(byte[1])
        text: str = tokenizer.decode([token_id], skip_special_tokens=False)
        if "\ufffd" in text and all(character in _BYTE_OF for character in piece):
            return bytes(_BYTE_OF[character] for character in piece)
        return (piece.replace("▁", " ") if "▁" in piece else text).encode()

    @cached_property
    def _template(self) -> str | None:
        tokenizer = self.checkpoint.tokenizer
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()
        if tokenizer.chat_template:
            return tokenizer.get_chat_template()
        return self.checkpoint.json("chat_template.json", required=False).get("chat_template")

    def _for_template(self, chat: ChatInput) -> tuple[list[ChatMessage], Sequence[Function]]:
        """What the template has no field for goes into the turns."""
        calls = sum(len(call.name) + len(call.arguments) for turn in chat.messages for call in turn.tool_calls)
        if calls + sum(len(turn.reasoning or "") for turn in chat.messages) > _LONGEST_TOKEN * self.max_context:
            cause = "the calls and the reasoning do not fit in the context"
            raise InvalidRequestError(cause, "messages", "context_length_exceeded")
        turns, functions = tool_prompt.in_call_order(chat.messages), chat.tools.functions if chat.tools else ()
        instructions = []
        if (functions or any(turn.tool_calls or turn.role == "tool" for turn in turns)) and not self._knows_tools:
            instructions += [tool_prompt.tool_instructions(functions)] if functions else []
            turns, functions = tool_prompt.as_plain_turns(turns), ()
        if chat.json_schema is not None:
            instructions.append(tool_prompt.schema_instructions(chat.json_schema))
        if instructions:
            turns = tool_prompt.instructed(turns, instructions, self._instructing_role)
        return turns, functions

    def _prompt(
        self, chat: ChatInput, turns: Sequence[ChatMessage], functions: Sequence[Function], gap: str, mask: Mask
    ) -> str:
        thinks, arguments = self._thinks(chat), dict(chat.template_arguments)
        if thinks is not None:
            arguments = dict.fromkeys(_THINKING_SWITCHES, thinks) | arguments
        if thinks and chat.reasoning_effort:
            arguments = {"reasoning_effort": chat.reasoning_effort} | arguments
        text = self._render(turns, functions, arguments, gap, mask)
        if thinks is False and (tags := self._reasoning_tags) and text.rstrip().endswith(tags[0]):
            return f"{text}\n{tags[1]}\n\n"  # The template has no switch, and always opens the block.
        return text

    def _render(
        self,
        turns: Sequence[ChatMessage],
        functions: Sequence[Function],
        given: Mapping[str, Any],
        gap: str,
        mask: Mask,
    ) -> str:
        tokenizer, template = self.checkpoint.tokenizer, self._template
        if functions and isinstance(tokenizer.chat_template, dict):
            template = tokenizer.chat_template.get("tool_use", template)
        try:
            messages = [self._message(turn, gap, mask) for turn in turns]
            masked = {name: mask.data(value) for name, value in given.items()}
            arguments = {"add_generation_prompt": True, **masked, "tokenize": False}
            if functions:
                arguments["tools"] = mask.data([tool_prompt.declared(function) for function in functions])
            return str(tokenizer.apply_chat_template(messages, chat_template=template, **arguments))
        except InvalidRequestError:
            raise
        except Exception as error:
            raise InvalidRequestError(f"the model's chat template refused them: {error}", "messages") from error

    def _message(self, turn: ChatMessage, gap: str, mask: Mask) -> dict[str, Any]:
        parts = [mask.text(part, turn.role) if isinstance(part, str) else part for part in turn.parts]
        content = self._content([gap if isinstance(part, AudioInput) else part for part in parts])
        fields = {name: mask.data(value) for name, value in tool_prompt.tool_fields(turn).items()}
        if turn.reasoning:
            fields["reasoning_content"] = mask.data(turn.reasoning)
        return {"role": turn.role, "content": content} | fields

    def _probe(self, turns: Sequence[ChatMessage], functions: Sequence[Function] = (), **given: Any) -> str:
        try:
            return self._render(turns, functions, given, "", Mask())
        except InvalidRequestError:
            return ""

    @cached_property
    def _knows_tools(self) -> bool:
        """Whether the template shows functions and results, and writes a call as the grammar will."""
        turns = [
            ChatMessage("user", ["Hello"]),
            ChatMessage("assistant", [], [ToolCall("a" * 9, "probe", '{"x": 1}')]),
            ChatMessage("tool", ["probe-result"], tool_call_id="a" * 9),
        ]
        text = "".join(self._probe(turns, [Function("probe", "probe-description")]).split())
        call = f'{CALL}{{"name":"probe","arguments":{{"x":1}}}}{END_CALL}'
        return all(shown in text for shown in ("probe-description", call, "probe-result"))

    @cached_property
    def _lists_tools(self) -> bool:
        """Whether the template shows functions at all, as that of any model that has learnt to call them does."""
        return "probe-description" in self._probe(
            [ChatMessage("user", ["Hello"])], [Function("probe", "probe-description")]
        )

    @cached_property
    def _instructing_role(self) -> str:
        text = self._probe([ChatMessage("system", ["probe-system"]), ChatMessage("user", ["Hello"])])
        return "system" if "probe-system" in text else "user"

    def _thinks(self, chat: ChatInput) -> bool | None:
        for name in _THINKING_SWITCHES:
            if name in chat.template_arguments:
                return bool(chat.template_arguments[name])
        effort = chat.reasoning_effort or self.default_effort(chat)
        return None if effort is None else effort not in ("none", "minimal")

    def _reasoning_format(self, chat: ChatInput) -> ReasoningFormat:
        """By this chat's own prompt: some templates decide by the system message, or by whose turn was last."""
        if self._reasoning_tags is None:
            return ReasoningFormat()
        start, end = self._reasoning_tags
        text = self._prompt(chat, *self._for_template(chat), "", Mask()).rstrip()
        if chat.template_arguments.get("continue_final_message"):
            begun = "".join(part for part in chat.messages[-1].parts if isinstance(part, str))
            if begun.lstrip().startswith(start) and end not in begun:
                return ReasoningFormat(start, end, "open")
        if text.endswith(start):
            return ReasoningFormat(start, end, "open")
        closed = re.search(rf"{re.escape(end)}\s*(<\|\w+\|>)?$", text[-100:])  # A token that opens speech may follow.
        return ReasoningFormat(start, end, "none" if closed else "optional")

    @cached_property
    def _reasoning_tags(self) -> tuple[str, str] | None:
        known = (self._template or "") + "".join(self._tag_tokens)
        return next(((start, end) for start, end in REASONING_TAGS if start in known or end in known), None)

    @cached_property
    def _has_thinking_switch(self) -> bool:
        probe = partial(self._probe, [ChatMessage("user", ["Hello"])], ())
        return probe(**dict.fromkeys(_THINKING_SWITCHES, True)) != probe(**dict.fromkeys(_THINKING_SWITCHES, False))

    @cached_property
    def _tag_tokens(self) -> dict[str, int]:
        tokenizer = self.checkpoint.tokenizer.backend_tokenizer
        tags = (*TOOL_TAGS, *(tag for pair in REASONING_TAGS for tag in pair))
        return {tag: token for tag in tags if (token := tokenizer.token_to_id(tag)) is not None}

    def _content(self, parts: list[str | ImageInput]) -> object:
        return "\n".join(part for part in parts if isinstance(part, str))

    def _place_pictures(self, prompt: Prompt, pictures: list[ImageInput]) -> tuple[Prompt, list[MultiModalItem]]:
        return prompt, []


def typed_parts(parts: list[str | ImageInput]) -> list[dict[str, str]]:
    """A message's content as the templates of vision models take it."""
    content: list[dict[str, str]] = []
    for part in parts or [""]:
        if isinstance(part, ImageInput):
            content.append({"type": "image"})
        elif content and content[-1]["type"] == "text":
            content[-1]["text"] += f"\n{part}"
        else:
            content.append({"type": "text", "text": part})
    return content


# Byte-level vocabularies spell a printable byte as itself, and the others as the characters from 256 on.
_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(256 + index): byte for index, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
