"""Builds one llguidance grammar from a request's tools and JSON schema, and validates it before queueing."""

import json
import re
from collections.abc import Collection, Mapping
from typing import Any

from omnirt.errors import InvalidRequestError
from omnirt.protocol.inputs import Function, Tools
from omnirt.protocol.sampling import Constraint, ReasoningFormat
from omnirt.text.grammar.check import find_invalid_grammar
from omnirt.text.tool_parser import TOOL_CALL_END, TOOL_CALL_START, format_call_head

_MAX_TOOL_CALLS = 16  # per answer; otherwise a small model repeats one until the context is full
_MAX_FUNCTIONS, _MAX_SCHEMA_BYTES = 128, 2**18
_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)
# The JSON layout that chat templates use for earlier tool calls. It also rules out endless whitespace.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
# A line outside code that starts with a tag or JSON: how a model not trained on tools often imitates a tool call.
_IMITATED_CALL = r"([^`]*\n)?\s*[<{]"
_MAY_ADD_PROPERTIES = {"additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"}


def build_constraint(
    tools: Tools | None,
    schema: Mapping[str, Any] | None,
    reasoning: ReasoningFormat,
    tag_tokens: Mapping[str, int],
    used_functions: Collection[str] | None = None,
) -> Constraint:
    """Build the constraint for an answer: optional reasoning, then text, a JSON value or tool calls.

    `tag_tokens` has the tags that are single tokens of the model. `used_functions` is None for a model trained on
    tools; for any other it names the functions that the model may not choose again.
    """

    def tag(text: str) -> str:
        return f"<[{tag_tokens[text]}]>" if text in tag_tokens else json.dumps(text)

    calls = _call_rules(tools) if tools else {}
    # Each schema is also compiled alone, so that an error can name its request field.
    parts = [(f"tools[{index}].function.parameters", call) for index, call in enumerate(calls.values())]
    forced = tools is not None and (tools.choice == "required" or tools.forced_function is not None)
    rules = ["TEXT: /(?s:.*)/", r"GAP: /[ \n]{1,2}/"]
    refused = tuple(sorted(used_functions)) if used_functions and not forced else ()
    # A dropped call leaves an empty answer, which would match no schema.
    allowed = _allowed_calls(tools, calls, refused) if tools and not (refused and schema) else []
    answers = []
    if schema is not None:
        _check_size(schema, "response_format")
        value = _json_rule(schema)
        parts.append(("response_format", value))
        rules.append(f"value: {value}")
        answers += [] if forced else ["GAP? value"]
    elif not forced:
        # Where no call is allowed, its tag is a stop string. An answer that began with it would be empty.
        first = TOOL_CALL_START if TOOL_CALL_START in tag_tokens else TOOL_CALL_START[0]
        excluded = f"(?s:.*){TOOL_CALL_START}" if allowed else rf"\s*{first}"
        if used_functions is not None:
            excluded += f"|{_IMITATED_CALL}"
        rules.append(f"PROSE: TEXT & ~/({excluded})(?s:.*)/")
        answers.append("PROSE")
    if tools and allowed:
        repeat = rf' ("\n"? {tag(TOOL_CALL_START)} call){{0,{_MAX_TOOL_CALLS - 1}}}'
        more = repeat if tools.parallel and not tools.forced_function else ""
        rules.append(rf'call: "\n"? ({" | ".join(allowed)}) "}}" "\n"? {tag(TOOL_CALL_END)}')
        if forced or schema is not None:
            rules.append(f"opening: GAP? {tag(TOOL_CALL_START)}")
        else:
            rules += _text_until("opening", "PROSE", TOOL_CALL_START, tag_tokens)
        answers.append(f"opening call{more}")
    if reasoning.state != "none":
        rules += _text_until("thought", "TEXT", reasoning.end, tag_tokens)
    before = {"none": "", "optional": f"({tag(reasoning.start)} thought)? ", "open": "thought "}[reasoning.state]
    grammar = "\n".join([f"start: {before}({' | '.join(answers)})", *rules])
    if invalid := find_invalid_grammar((*(f"start: {part}" for _, part in parts), grammar)):
        index, cause = invalid
        params = [*(param for param, _ in parts), "tools" if tools else "response_format"]
        raise InvalidRequestError(f"the schema is invalid or unsupported: {cause}", params[index])
    return Constraint(grammar, calls=bool(allowed), json=schema is not None, refused=refused)


def _text_until(rule: str, text: str, tag: str, tag_tokens: Mapping[str, int]) -> list[str]:
    """Return the rules for `text` followed by a tag, which a model may spell out even if it has a token for it."""
    as_token = f" | {text} <[{tag_tokens[tag]}]>" if tag in tag_tokens else ""
    return [f"{rule}: {rule}_spelled{as_token}", f"{rule}_spelled[lazy]: {text} {json.dumps(tag)}"]


def _call_rules(tools: Tools) -> dict[str, str]:
    """Return, by function name, the rule for a tool call up to the end of its arguments."""
    if len(tools.functions) > _MAX_FUNCTIONS:
        raise InvalidRequestError(f"give at most {_MAX_FUNCTIONS} functions", "tools", "limit_exceeded")
    _check_size([[function.description, function.parameters] for function in tools.functions], "tools")
    calls: dict[str, str] = {}
    for index, function in enumerate(tools.functions):
        name, param = function.name, f"tools[{index}].function"
        if not _NAME.fullmatch(name):
            raise InvalidRequestError("use 1 to 64 letters, digits, dots, dashes and underscores", f"{param}.name")
        if name in calls:
            raise InvalidRequestError(f"two functions are named {name}", f"{param}.name")
        schema = _arguments_schema(function, f"{param}.parameters")
        calls[name] = f"{json.dumps(format_call_head(name))} {_json_rule(schema)}"
    return calls


def _allowed_calls(tools: Tools, calls: Mapping[str, str], refused: Collection[str]) -> list[str]:
    if tools.forced_function is not None:
        if tools.forced_function not in calls:
            raise InvalidRequestError(f"{tools.forced_function[:64]!r} is not among the tools", "tool_choice")
        return [calls[tools.forced_function]]
    if tools.choice == "required" and not calls:
        raise InvalidRequestError("a call is required, but there are no tools", "tool_choice")
    # Masking only the refused functions would turn a repeated call into a call of some other function.
    return [] if tools.choice == "none" or calls.keys() <= set(refused) else list(calls.values())


def _arguments_schema(function: Function, param: str) -> dict[str, Any]:
    schema = {"type": "object", **(function.parameters or {"properties": {}})}
    if schema["type"] != "object":
        raise InvalidRequestError("its type must be object", param)
    return schema


def _close_schema(schema: Mapping[str, Any]) -> Mapping[str, Any]:
    """Forbid unlisted properties, which a small model would invent, unless the schema provides for them."""
    listed, required = schema.get("properties"), schema.get("required", [])
    if isinstance(listed, dict) and isinstance(required, list) and all(str(name) in listed for name in required):
        return schema if _MAY_ADD_PROPERTIES & schema.keys() else {**schema, "additionalProperties": False}
    return schema


def _json_rule(schema: Mapping[str, Any]) -> str:
    return "%json " + json.dumps({**_close_schema(schema), "x-guidance": _LAYOUT}, ensure_ascii=False)


def _check_size(content: object, param: str) -> None:
    try:
        size = len(json.dumps(content, ensure_ascii=False, allow_nan=False).encode())
    except (RecursionError, TypeError, ValueError) as error:
        raise InvalidRequestError(f"it cannot be written as JSON: {error}", param) from None
    if size > _MAX_SCHEMA_BYTES:
        raise InvalidRequestError(f"{size} bytes exceed the limit of {_MAX_SCHEMA_BYTES}", param, "limit_exceeded")
