"""A request's tools and JSON schema as one llguidance grammar, checked before anything is queued."""

import json
import re
from collections.abc import Mapping
from functools import lru_cache
from typing import Any

from omnirt.errors import InvalidRequestError
from omnirt.models.base import Function, Tools
from omnirt.models.decoder.calls import CALL, END_CALL, END_THINK, THINK, call_head
from omnirt.runtime.messages import Constraint, Thought

MOST_CALLS = 16  # in one answer; a small model would else repeat a call until the context is full
_MOST_FUNCTIONS, _MOST_CHARACTERS = 128, 2**18
_NAME = re.compile(r"[\w.-]{1,64}", re.ASCII)
# The layout in which templates write a call back. It leaves no room for whitespace to run on.
_LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_MAY_ADD_PROPERTIES = {"additionalProperties", "patternProperties", "minProperties", "allOf", "anyOf", "oneOf", "$ref"}


def constrain(
    tools: Tools | None, schema: Mapping[str, Any] | None, thought: Thought, tokens: Mapping[str, int]
) -> Constraint:
    """`tokens` has those marks that are single tokens of the model."""

    def mark(text: str) -> str:
        return f"<[{tokens[text]}]>" if text in tokens else json.dumps(text)

    functions = _functions(tools) if tools else []
    forced = tools is not None and (tools.choice == "required" or tools.only is not None)
    rules = ["TEXT: /(?s:.*)/", r"GAP: /[ \n]{1,2}/"]
    answers = []
    if schema is not None:
        param = "response_format"
        _check_size(schema, param)
        rules.append(f"value: {_json_rule(schema, param)}")
        answers += [] if forced else ["GAP? value"]
    elif not forced:
        rules.append(f"PROSE: TEXT & ~/(?s:.*){CALL}(?s:.*)/")
        answers.append("PROSE")
    if tools and functions:
        more = rf' ("\n"? {mark(CALL)} call){{0,{MOST_CALLS - 1}}}' if tools.parallel and not tools.only else ""
        rules += [rf'call: "\n"? ({" | ".join(functions)}) "}}" "\n"? {mark(END_CALL)}']
        if forced or schema is not None:
            rules.append(f"opening: GAP? {mark(CALL)}")
        else:
            rules += _text_until("opening", CALL, tokens)
        answers.append(f"opening call{more}")
    if thought != "none":
        rules += _text_until("thought", END_THINK, tokens)
    before = {"none": "", "optional": f"({mark(THINK)} thought)? ", "open": "thought "}[thought]
    grammar = "\n".join([f"start: {before}({' | '.join(answers)})", *rules])
    _check(grammar, "tools" if tools else "response_format")
    marks = {token: text for text, token in tokens.items()}
    return Constraint(grammar, marks, thought, json=schema is not None)


def _text_until(rule: str, mark: str, tokens: Mapping[str, int]) -> list[str]:
    """A model may spell a mark out even if it has a token for it."""
    as_token = f" | TEXT <[{tokens[mark]}]>" if mark in tokens else ""
    return [f"{rule}: {rule}_spelled{as_token}", f"{rule}_spelled[lazy]: TEXT {json.dumps(mark)}"]


def _functions(tools: Tools) -> list[str]:
    """A call up to the end of its arguments, for each function that may be called. The others are checked too."""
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
        param += ".parameters"
        calls[name] = f"{json.dumps(call_head(name))} {_json_rule(_arguments(function, param), param)}"
    if tools.only is not None:
        if tools.only not in calls:
            raise InvalidRequestError(f"{tools.only[:64]!r} is not among the tools", "tool_choice")
        return [calls[tools.only]]
    if tools.choice == "required" and not calls:
        raise InvalidRequestError("a call is required, but there are no tools", "tool_choice")
    return [] if tools.choice == "none" else list(calls.values())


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


def _json_rule(schema: Mapping[str, Any], param: str) -> str:
    rule = "%json " + json.dumps({**_closed(schema), "x-guidance": _LAYOUT})
    _check(f"start: {rule}", param)
    return rule


def _check_size(content: object, param: str) -> None:
    try:
        size = len(json.dumps(content, ensure_ascii=False, allow_nan=False))
    except (RecursionError, TypeError, ValueError) as error:
        raise InvalidRequestError(f"it cannot be written as JSON: {error}", param) from None
    if size > _MOST_CHARACTERS:
        raise InvalidRequestError(f"{size} characters exceed the limit of {_MOST_CHARACTERS}", param, "limit_exceeded")


def _check(grammar: str, param: str) -> None:
    if problem := _problem(grammar):
        raise InvalidRequestError(f"the schema is invalid or unsupported: {problem}", param)


@lru_cache(2 * _MOST_FUNCTIONS)
def _problem(grammar: str) -> str:
    from llguidance import LLMatcher

    failed, messages = LLMatcher.validate_grammar_with_warnings(grammar)
    if not failed:
        return ""
    # The place and the excerpt are of our grammar, which the caller never saw.
    cause = re.sub(r"^at \d+\(\d+\): (failed to compile JSON schema: )?|\n +\d+ \| (?s:.*)", "", messages[0])
    return " ".join(cause.split())[:300]
