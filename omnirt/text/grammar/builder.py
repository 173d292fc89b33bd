"""A request's tools and JSON schema as one llguidance grammar, checked before anything is queued."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from omnirt.errors import InvalidRequestError
from omnirt.protocol.inputs import Function, Tools
from omnirt.protocol.stage import Constraint, ReasoningFormat
from omnirt.text.grammar.check import first_problem
from omnirt.text.tool_parser import CALL, END_CALL, call_head

MOST_CALLS = 16  # in one answer; a small model would else repeat a call until the context is full
_MOST_FUNCTIONS, _MOST_BYTES = 128, 2**18
_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)
# The layout in which templates write a call back. It leaves no room for whitespace to run on.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A line that begins with a tag or with JSON, outside code: how a model that has not learnt calls often writes one.
_IMITATED_CALL = r"([^`]*\n)?\s*[<{]"
_MAY_ADD_PROPERTIES = {"additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"}


def constrain(
    tools: Tools | None,
    schema: Mapping[str, Any] | None,
    reasoning: ReasoningFormat,
    tokens: Mapping[str, int],
    spent: Collection[str] | None = None,
) -> Constraint:
    """`tokens` has those tags that are single tokens of the model.

    `spent` is given for a model that has not learnt to call functions, and holds those that it may not choose again.
    """

    def mark(text: str) -> str:
        return f"<[{tokens[text]}]>" if text in tokens else json.dumps(text)

    calls = _calls(tools) if tools else {}
    parts = [(f"tools[{index}].function.parameters", call) for index, call in enumerate(calls.values())]
    forced = tools is not None and (tools.choice == "required" or tools.only is not None)
    rules = ["TEXT: /(?s:.*)/", r"GAP: /[ \n]{1,2}/"]
    refused = tuple(sorted(spent)) if spent and not forced else ()
    # A dropped call leaves an empty answer, which would match no schema.
    allowed, answers = _allowed(tools, calls, refused) if tools and not (refused and schema) else [], []
    if schema is not None:
        _check_size(schema, "response_format")
        parts.append(("response_format", value := _json_rule(schema)))
        rules.append(f"value: {value}")
        answers += [] if forced else ["GAP? value"]
    elif not forced:
        # Where no call is allowed, its tag is a stop string. An answer that began with it would be empty.
        excluded = f"(?s:.*){CALL}" if allowed else rf"\s*{CALL if CALL in tokens else CALL[0]}"
        if spent is not None:
            excluded += f"|{_IMITATED_CALL}"
        rules.append(f"PROSE: TEXT & ~/({excluded})(?s:.*)/")
        answers.append("PROSE")
    if tools and allowed:
        more = rf' ("\n"? {mark(CALL)} call){{0,{MOST_CALLS - 1}}}' if tools.parallel and not tools.only else ""
        rules.append(rf'call: "\n"? ({" | ".join(allowed)}) "}}" "\n"? {mark(END_CALL)}')
        if forced or schema is not None:
            rules.append(f"opening: GAP? {mark(CALL)}")
        else:
            rules += _text_until("opening", "PROSE", CALL, tokens)
        answers.append(f"opening call{more}")
    if reasoning.state != "none":
        rules += _text_until("thought", "TEXT", reasoning.end, tokens)
    before = {"none": "", "optional": f"({mark(reasoning.start)} thought)? ", "open": "thought "}[reasoning.state]
    grammar = "\n".join([f"start: {before}({' | '.join(answers)})", *rules])
    if problem := first_problem((*(f"start: {part}" for _, part in parts), grammar)):
        params = [*(param for param, _ in parts), "tools" if tools else "response_format"]
        raise InvalidRequestError(f"the schema is invalid or unsupported: {problem[1]}", params[problem[0]])
    return Constraint(grammar, calls=bool(allowed), json=schema is not None, refused=refused)


def _text_until(rule: str, text: str, mark: str, tokens: Mapping[str, int]) -> list[str]:
    """A model may spell a mark out even if it has a token for it."""
    as_token = f" | {text} <[{tokens[mark]}]>" if mark in tokens else ""
    return [f"{rule}: {rule}_spelled{as_token}", f"{rule}_spelled[lazy]: {text} {json.dumps(mark)}"]


def _calls(tools: Tools) -> dict[str, str]:
    """A call up to the end of its arguments, by the function's name."""
    if len(tools.functions) > _MOST_FUNCTIONS:
        raise InvalidRequestError(f"give at most {_MOST_FUNCTIONS} functions", "tools", "limit_exceeded")
    _check_size([[each.description, each.parameters] for each in tools.functions], "tools")
    calls: dict[str, str] = {}
    for index, function in enumerate(tools.functions):
        name, param = function.name, f"tools[{index}].function"
        if not _NAME.fullmatch(name):
            raise InvalidRequestError("use 1 to 64 letters, digits, dots, dashes and underscores", f"{param}.name")
        if name in calls:
            raise InvalidRequestError(f"two functions are named {name}", f"{param}.name")
        calls[name] = f"{json.dumps(call_head(name))} {_json_rule(_arguments(function, f'{param}.parameters'))}"
    return calls


def _allowed(tools: Tools, calls: Mapping[str, str], refused: Collection[str]) -> list[str]:
    if tools.only is not None:
        if tools.only not in calls:
            raise InvalidRequestError(f"{tools.only[:64]!r} is not among the tools", "tool_choice")
        return [calls[tools.only]]
    if tools.choice == "required" and not calls:
        raise InvalidRequestError("a call is required, but there are no tools", "tool_choice")
    # Masking only the refused functions would turn a repeated call into a call of some other function.
    return [] if tools.choice == "none" or calls.keys() <= set(refused) else list(calls.values())


def _arguments(function: Function, param: str) -> dict[str, Any]:
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise InvalidRequestError("its type must be object", param)
    return schema


def _closed(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """With only the properties that it lists, unless it provides for others. A small model would invent some."""
    listed, required = schema.get("properties"), schema.get("required", [])
    if isinstance(listed, dict) and isinstance(required, list) and all(str(name) in listed for name in required):
        return schema if _MAY_ADD_PROPERTIES & schema.keys() else {**schema, "additionalProperties": False}
    return schema


def _json_rule(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**_closed(schema), "x-guidance": _LAYOUT}, ensure_ascii=False)


def _check_size(content: object, param: str) -> None:
    try:
        size = len(json.dumps(content, ensure_ascii=False, allow_nan=False).encode())
    except (RecursionError, TypeError, ValueError) as error:
        raise InvalidRequestError(f"it cannot be written as JSON: {error}", param) from None
    if size > _MOST_BYTES:
        raise InvalidRequestError(f"{size} bytes exceed the limit of {_MOST_BYTES}", param, "limit_exceeded")
