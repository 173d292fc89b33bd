"""Tools, calls and results for a chat template: in its own fields if it knows them, and else as plain text."""

import json
from collections.abc import Mapping, Sequence
from itertools import groupby, takewhile
from typing import Any

from omnirt.protocol.inputs import ChatMessage, Function, ToolCall
from omnirt.text.chat_template import Joined, Trusted
from omnirt.text.tool_parser import CALL, END_CALL, written_call

_ASK_FOR_OUTCOME = "Tell me the outcome in a plain sentence."


def declared(function: Function) -> dict[str, Any]:
    parameters = dict(function.parameters or {"type": "object", "properties": {}})
    described = {"name": function.name, "description": function.description, "parameters": parameters}
    return {"type": "function", "function": described}


def tool_fields(turn: ChatMessage) -> dict[str, Any]:
    """What a message has beside its role and content."""
    if turn.tool_calls:
        return {"tool_calls": [_call_field(call) for call in turn.tool_calls]}
    return {} if turn.tool_call_id is None else {"tool_call_id": turn.tool_call_id}


def in_call_order(turns: Sequence[ChatMessage]) -> list[ChatMessage]:
    """A prompt shows no ids, so only its place says which call a result answers."""
    places: dict[str | None, tuple[int, int]] = {}
    ordered: list[ChatMessage] = []
    for are_results, run in groupby(turns, lambda turn: turn.role == "tool"):
        for turn in sorted(run, key=lambda result: places.get(result.tool_call_id, (0, 0))) if are_results else run:
            places |= {call.id: (len(ordered), place) for place, call in enumerate(turn.tool_calls)}
            ordered.append(turn)
    return ordered


def called_since_user(turns: Sequence[ChatMessage]) -> set[str]:
    """The functions that have been called since the user last spoke."""
    recent = takewhile(lambda turn: turn.role != "user", reversed(turns))
    return {call.name for turn in recent for call in turn.tool_calls}


def as_plain_turns(turns: Sequence[ChatMessage]) -> list[ChatMessage]:
    """Calls become the assistant's text, and each run of results one turn of the user that asks for the outcome.

    Results stand in no tags: a model that has not learnt them writes them back, or calls again.
    """
    plain: list[ChatMessage] = []
    names: dict[str | None, str] = {}  # by id, which some clients use again in each round
    for are_results, run in groupby(turns, lambda turn: turn.role == "tool"):
        if are_results:
            parts = [p for turn in run for p in (f"Result of {names.get(turn.tool_call_id)}:", *turn.parts)]
            plain.append(ChatMessage("user", [*parts, _ASK_FOR_OUTCOME]))
            continue
        for turn in run:
            names |= {call.id: call.name for call in turn.tool_calls}
            calls = [_written(call) for call in turn.tool_calls]
            plain.append(ChatMessage(turn.role, [*filter(None, turn.parts), *calls]) if calls else turn)
    return plain


def tool_instructions(functions: Sequence[Function]) -> str:
    form = (
        "\n</tools>\nWhen a function can do or look up what the user asks, call it, and never make up its result. "
        f"A call has this form:\n{written_call('function_name', json.dumps({'argument': 'value'}))}\n"
        "If no function fits, just answer."
    )
    listed = "\n".join(json.dumps(declared(function)["function"], ensure_ascii=False) for function in functions)
    return Joined(Trusted("You can call these functions:\n<tools>\n"), listed, Trusted(form))


def schema_instructions(schema: Mapping[str, Any]) -> str:
    return f"Answer with JSON that matches this schema:\n{json.dumps(dict(schema), ensure_ascii=False)}"


def instructed(turns: Sequence[ChatMessage], paragraphs: Sequence[str], role: str) -> list[ChatMessage]:
    """With these instructions in the first turn, which is of `role`."""
    text = Joined(*[piece for paragraph in paragraphs for piece in ("\n\n", paragraph)][1:])
    if not turns or turns[0].role != role:
        return [ChatMessage(role, [text]), *turns]
    parts = [*turns[0].parts, Joined("\n", text)] if role == "system" else [Joined(text, "\n"), *turns[0].parts]
    return [ChatMessage(role, parts), *turns[1:]]


def _written(call: ToolCall) -> str:
    inside = written_call(call.name, call.arguments).removeprefix(CALL).removesuffix(END_CALL)
    return Joined(Trusted(CALL), inside, Trusted(END_CALL))


def _call_field(call: ToolCall) -> dict[str, Any]:
    try:
        arguments = json.loads(call.arguments or "{}")
    except (ValueError, RecursionError):  # The call was cut short.
        arguments = call.arguments
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": arguments}}
