"""Renders a conversation with a model's chat template, and probes the template for what it supports."""

import re
import secrets
from collections.abc import Mapping, Sequence
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal

from omnirt.errors import InvalidRequestError
from omnirt.protocol.inputs import AudioInput, ChatInput, ChatMessage, Function, ImageInput, ReasoningEffort, ToolCall
from omnirt.protocol.sampling import ReasoningFormat
from omnirt.text import tool_prompt
from omnirt.text.masking import ControlTokenGuard, Mask
from omnirt.text.prompt_tokenizer import Prompt, PromptTokenizer
from omnirt.text.reasoning import REASONING_TAGS
from omnirt.text.tool_parser import TOOL_CALL_END, TOOL_CALL_START, TOOL_TAGS

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerFast

ContentFormat = Literal["string", "parts"]
"""How a template takes a message's content: as one string, or as the typed parts of a vision model."""

_THINKING_SWITCHES = ("enable_thinking", "thinking")  # templates use either name
_TYPICAL_TOKEN_CHARS, _MAX_TOKEN_CHARS = 8, 128  # generous bounds on a token's length
_COUNT_CHUNK_CHARS = 2**14
_PROBE_MESSAGE, _PROBE_FUNCTION = ChatMessage("user", ["Hello"]), Function("probe", "probe-description")


class ChatTemplate:
    """A model's Jinja chat template and what it supports. `ChatRendering` applies it to one chat."""

    def __init__(
        self, tokenizer: "PreTrainedTokenizerFast", source: str, max_context: int, content_format: ContentFormat
    ) -> None:
        self.source, self.content_format = source, content_format
        self._tokenizer, self.max_context = tokenizer, max_context
        self._named_templates = tokenizer.chat_template if isinstance(tokenizer.chat_template, dict) else {}
        backend = tokenizer.backend_tokenizer
        self.prompt_tokenizer = PromptTokenizer(backend, "\n".join([source, *self._named_templates.values()]))
        self.guard = ControlTokenGuard(self.prompt_tokenizer, source)
        tags = (*TOOL_TAGS, *(tag for pair in REASONING_TAGS for tag in pair))
        # The tool and reasoning tags that are single tokens of this vocabulary.
        self.tag_tokens: dict[str, int] = {
            tag: token for tag in tags if (token := backend.token_to_id(tag)) is not None
        }
        known = source + "".join(self.tag_tokens)
        self.reasoning_tags = next((pair for pair in REASONING_TAGS if any(tag in known for tag in pair)), None)

    @cached_property
    def supports_tools(self) -> bool:
        """Whether the template shows functions and results, and writes a tool call in the syntax of our grammar."""
        messages = [
            _PROBE_MESSAGE,
            ChatMessage("assistant", [], [ToolCall("a" * 9, "probe", '{"x": 1}')]),
            ChatMessage("tool", ["probe-result"], tool_call_id="a" * 9),
        ]
        text = "".join(self._probe(messages, [_PROBE_FUNCTION]).split())
        tool_call = f'{TOOL_CALL_START}{{"name":"probe","arguments":{{"x":1}}}}{TOOL_CALL_END}'
        return all(expected in text for expected in (_PROBE_FUNCTION.description, tool_call, "probe-result"))

    @cached_property
    def lists_tools(self) -> bool:
        """Whether the template shows functions in any syntax, which means that the model was trained on tools."""
        return _PROBE_FUNCTION.description in self._probe([_PROBE_MESSAGE], [_PROBE_FUNCTION])

    @cached_property
    def has_thinking_switch(self) -> bool:
        on, off = (self._probe([_PROBE_MESSAGE], **dict.fromkeys(_THINKING_SWITCHES, value)) for value in (True, False))
        return on != off

    @cached_property
    def instruction_role(self) -> str:
        """The role of a message that carries our instructions: `system`, unless the template drops or rejects it."""
        text = self._probe([ChatMessage("system", ["probe-system"]), _PROBE_MESSAGE])
        return "system" if "probe-system" in text else "user"

    def _probe(self, messages: Sequence[ChatMessage], functions: Sequence[Function] = (), /, **arguments: bool) -> str:
        try:
            return self.apply(messages, functions, arguments, "", Mask())
        except InvalidRequestError:
            return ""

    def apply(
        self,
        messages: Sequence[ChatMessage],
        functions: Sequence[Function],
        arguments: Mapping[str, Any],
        audio_placeholder: str,
        mask: Mask,
    ) -> str:
        """Render `messages`, with every value from the caller passed through `mask`."""
        source = self._named_templates.get("tool_use", self.source) if functions else self.source
        try:
            conversation = [self._format_message(message, audio_placeholder, mask) for message in messages]
            masked = {name: mask.data(value) for name, value in arguments.items()}
            options = {"add_generation_prompt": True, **masked, "tokenize": False}
            if functions:
                options["tools"] = mask.data([tool_prompt.tool_definition(function) for function in functions])
            return str(self._tokenizer.apply_chat_template(conversation, chat_template=source or None, **options))
        except InvalidRequestError:
            raise
        except Exception as error:
            raise InvalidRequestError(f"the model's chat template refused them: {error}", "messages") from error

    def _format_message(self, message: ChatMessage, audio_placeholder: str, mask: Mask) -> dict[str, Any]:
        masked = [mask.text(part, message.role) if isinstance(part, str) else part for part in message.parts]
        parts = [audio_placeholder if isinstance(part, AudioInput) else part for part in masked]
        fields: dict[str, Any] = {"role": message.role}
        if self.content_format == "parts":
            fields["content"] = _typed_parts(parts)
        else:
            fields["content"] = "\n".join(part for part in parts if isinstance(part, str))
        fields |= {name: mask.data(value) for name, value in tool_prompt.tool_fields(message).items()}
        if message.reasoning:
            fields["reasoning_content"] = mask.data(message.reasoning)
        return fields

    def check_length(self, text: str) -> None:
        """Reject a text far beyond the context, counting it in chunks: tokenizing takes hundreds of bytes a token."""
        context, tokens = self.max_context, 0
        if len(text) <= _TYPICAL_TOKEN_CHARS * context:
            return
        for start in range(0, len(text), _COUNT_CHUNK_CHARS):
            chunk = text[start : start + _COUNT_CHUNK_CHARS]
            tokens += len(self._tokenizer.backend_tokenizer.encode_batch([chunk], add_special_tokens=False)[0])
            if tokens > 2 * context:  # Chunk boundaries add tokens, but far fewer than this margin.
                cause = f"over {tokens} tokens do not fit in the model's context of {context}; shorten the conversation"
                raise InvalidRequestError(cause, "messages", "context_length_exceeded")


class ChatRendering:
    """One chat's prompt. The template is applied on first need, so that a request's cheaper checks can come first."""

    def __init__(self, template: ChatTemplate, chat: ChatInput, default_effort: ReasoningEffort | None) -> None:
        self._template, self.chat = template, chat
        self.thinking = _resolve_thinking(chat, default_effort)
        self.audio_placeholder = f"\ue000{secrets.token_hex(8)}\ue000"
        self._messages: list[ChatMessage] = []
        self._functions: Sequence[Function] = ()
        self._text: str | None = None

    def prompt(self) -> tuple[Prompt, list[ImageInput]]:
        """Return the prompt, in which only the template's own control tokens are token ids, and its images in order."""
        text = self._unmasked_text()
        self._template.check_length(text)
        images = [part for message in self._messages for part in message.parts if isinstance(part, ImageInput)]
        return self._template.guard.parse(text, self._render), images

    def reasoning_format(self) -> ReasoningFormat:
        """Find whether the prompt leaves a reasoning block open, closed or up to the model.

        This differs by request: some templates decide by the system message, or by the role of the last message.
        """
        if self._template.reasoning_tags is None:
            return ReasoningFormat()
        start, end = self._template.reasoning_tags
        if self.chat.template_arguments.get("continue_final_message"):
            final_message = "".join(part for part in self.chat.messages[-1].parts if isinstance(part, str))
            if final_message.lstrip().startswith(start) and end not in final_message:
                return ReasoningFormat(start, end, "open")
        # A start-of-speech token may follow the tag.
        ending = re.sub(r"\s*<\|\w+\|>$", "", self._unmasked_text().rstrip()[-100:])
        if ending.endswith(start):
            return ReasoningFormat(start, end, "open")
        return ReasoningFormat(start, end, "none" if ending.endswith(end) else "optional")

    def _unmasked_text(self) -> str:
        if self._text is None:
            self._messages, self._functions = self._adapt_messages()
            self._text = self._render(Mask())
        return self._text

    def _adapt_messages(self) -> tuple[list[ChatMessage], Sequence[Function]]:
        """Return the messages and functions for the template, with what it has no field for moved into messages."""
        template, chat = self._template, self.chat
        size = sum(len(call.name) + len(call.arguments) for message in chat.messages for call in message.tool_calls)
        size += sum(len(message.reasoning or "") for message in chat.messages)
        if size > _MAX_TOKEN_CHARS * template.max_context:
            cause = "the tool calls and the reasoning do not fit in the context"
            raise InvalidRequestError(cause, "messages", "context_length_exceeded")
        messages = tool_prompt.sort_tool_results(chat.messages)
        functions = chat.tools.functions if chat.tools else ()
        uses_tools = functions or any(message.tool_calls or message.role == "tool" for message in messages)
        instructions = []
        if uses_tools and not template.supports_tools:
            if functions:
                instructions.append(tool_prompt.tool_instructions(functions))
            messages, functions = tool_prompt.flatten_tool_messages(messages), ()
        if chat.json_schema is not None:
            instructions.append(tool_prompt.schema_instructions(chat.json_schema))
        if instructions:
            messages = tool_prompt.add_instructions(messages, instructions, template.instruction_role)
        return messages, functions

    def _render(self, mask: Mask) -> str:
        arguments = dict(self.chat.template_arguments)
        if self.thinking is not None:
            arguments = dict.fromkeys(_THINKING_SWITCHES, self.thinking) | arguments
        if self.thinking and self.chat.reasoning_effort:
            arguments = {"reasoning_effort": self.chat.reasoning_effort} | arguments
        text = self._template.apply(self._messages, self._functions, arguments, self.audio_placeholder, mask)
        if self.thinking is False and self._template.reasoning_tags:
            start, end = self._template.reasoning_tags
            if text.rstrip().endswith(start):  # The template has no switch and always opens the block, so close it.
                return f"{text}\n{end}\n\n"
        return text


def _resolve_thinking(chat: ChatInput, default_effort: ReasoningEffort | None) -> bool | None:
    """Return whether the model should reason before it answers `chat`, or None to leave that to the template."""
    for name in _THINKING_SWITCHES:
        if name in chat.template_arguments:
            return bool(chat.template_arguments[name])
    effort = chat.reasoning_effort or default_effort
    return None if effort is None else effort not in ("none", "minimal")


def _typed_parts(parts: list[str | ImageInput]) -> list[dict[str, str]]:
    content: list[dict[str, str]] = []
    for part in parts or [""]:
        if isinstance(part, ImageInput):
            content.append({"type": "image"})
        elif content and content[-1]["type"] == "text":
            content[-1]["text"] += f"\n{part}"
        else:
            content.append({"type": "text", "text": part})
    return content
