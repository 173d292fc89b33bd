"""Formats tools, tool calls and results for a chat template: as its own fields, or as text if it has none."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any

from omnirt.protocol.inputs import ChatMessage, Function, ToolCall
from omnirt.text.masking import JoinedText, TrustedText
from omnirt.text.tool_parser import TOOL_CALL_END, TOOL_CALL_START, format_tool_call

_ASK_FOR_OUTCOME = "Tell me the outcome in a plain sentence."


def tool_definition(function: Function) -> dict[str, Any]:
    """Return a function in the form of OpenAI's `tools`, which templates take."""
    parameters = dict(function.parameters or {"type": "object", "properties": {}})
    definition = {"name": function.name, "description": function.description, "parameters": parameters}
    return {"type": "function", "function": definition}


def tool_fields(message: ChatMessage) -> dict[str, Any]:
    """Return a message's template fields other than its role and content."""
    if message.tool_calls:
        return {"tool_calls": [_call_field(call) for call in message.tool_calls]}
    return {} if message.tool_call_id is None else {"tool_call_id": message.tool_call_id}


def sort_tool_results(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Sort tool results into the order of their calls. A prompt shows no ids, so only order pairs them."""
    call_order: dict[str | None, tuple[int, int]] = {}
    ordered: list[ChatMessage] = []
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        group = list(run)
        if are_results:
            group.sort(key=lambda result: call_order.get(result.tool_call_id, (0, 0)))
        for message in group:
            call_order |= {call.id: (len(ordered), index) for index, call in enumerate(message.tool_calls)}
            ordered.append(message)
    return ordered


def called_since_user(messages: Sequence[ChatMessage]) -> set[str]:
    """Return the names of the functions called since the last user message."""
    recent = takewhile(lambda message: message.role != "user", reversed(messages))
    return {call.name for message in recent for call in message.tool_calls}


def flatten_tool_messages(messages: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Rewrite tool calls as assistant text, and each run of results as a user message that asks for the outcome.

    Results get no tags: a model that was not trained on them echoes them, or calls the function again.
    """
    plain: list[ChatMessage] = []
    names: dict[str | None, str] = {}  # by id, which some clients use again in each round
    for are_results, run in groupby(messages, lambda message: message.role == "tool"):
        if are_results:
            parts = [p for message in run for p in (f"Result of {names.get(message.tool_call_id)}:", *message.parts)]
            plain.append(ChatMessage("user", [*parts, _ASK_FOR_OUTCOME]))
            continue
        for message in run:
            names |= {call.id: call.name for call in message.tool_calls}
            calls = [_call_as_text(call) for call in message.tool_calls]
            plain.append(ChatMessage(message.role, [*filter(None, message.parts), *calls]) if calls else message)
    return plain


def tool_instructions(functions: Sequence[Function]) -> str:
    form = (
        "\n</tools>\nWhen a function can do or look up what the user asks, call it, and never make up its result. "
        f"A call has this form:\n{format_tool_call('function_name', json.dumps({'argument': 'value'}))}\n"
        "If no function fits, just answer."
    )
    definitions = "\n".join(
        json.dumps(tool_definition(function)["function"], ensure_ascii=False) for function in functions
    )
    return JoinedText(TrustedText("You can call these functions:\n<tools>\n"), definitions, TrustedText(form))


def schema_instructions(schema: Mapping[str, Any]) -> str:
    return f"Answer with JSON that matches this schema:\n{json.dumps(dict(schema), ensure_ascii=False)}"


def add_instructions(messages: Sequence[ChatMessage], paragraphs: Sequence[str], role: str) -> list[ChatMessage]:
    """Add `paragraphs` to the first message if it has `role`, or else in a new first message."""
    text = JoinedText(*[piece for paragraph in paragraphs for piece in ("\n\n", paragraph)][1:])
    if not messages or messages[0].role != role:
        return [ChatMessage(role, [text]), *messages]
    existing = messages[0].parts
    parts = [*existing, JoinedText("\n", text)] if role == "system" else [JoinedText(text, "\n"), *existing]
    return [ChatMessage(role, parts), *messages[1:]]


def _call_as_text(call: ToolCall) -> str:
    inside = format_tool_call(call.name, call.arguments).removeprefix(TOOL_CALL_START).removesuffix(TOOL_CALL_END)
    return JoinedText(TrustedText(TOOL_CALL_START), inside, TrustedText(TOOL_CALL_END))


def _call_field(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):  # The tool call was truncated.
        arguments = call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
