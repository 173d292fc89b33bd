"""Tools and response formats as chat completions spell them."""

import uuid
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from omnirt.protocol.inputs import Function, Tools
from omnirt.protocol.stage import ToolCallDelta

Json = dict[str, Any]


class _Name(BaseModel):
    name: str


class _Function(_Name):
    description: str | None = None
    parameters: Json | None = None  # always enforced, so `strict` changes nothing


class _Tool(BaseModel):
    type: Literal["function"]
    function: _Function


class _NamedChoice(BaseModel):
    type: Literal["function"]
    function: _Name


class _Schema(BaseModel):
    content: Json = Field(alias="schema")


class _PlainFormat(BaseModel):
    type: Literal["text", "json_object"]


class _SchemaFormat(BaseModel):
    type: Literal["json_schema"]
    json_schema: _Schema


class ToolFields(BaseModel):
    tools: list[_Tool] | None = None
    tool_choice: Literal["auto", "required", "none"] | _NamedChoice | None = None
    parallel_tool_calls: bool | None = None
    response_format: Annotated[_PlainFormat | _SchemaFormat, Field(discriminator="type")] | None = None

    def offered_tools(self) -> Tools | None:
        given = [tool.function for tool in self.tools or ()]
        functions = [Function(each.name, each.description or "", each.parameters) for each in given]
        choice, parallel = self.tool_choice or "auto", self.parallel_tool_calls is not False
        if isinstance(choice, _NamedChoice):
            return Tools(functions, "required", choice.function.name, parallel)
        return Tools(functions, choice, None, parallel) if functions or choice == "required" else None

    def answer_schema(self) -> Json | None:
        form = self.response_format
        if isinstance(form, _SchemaFormat):
            return form.json_schema.content
        return {"type": "object"} if form and form.type == "json_object" else None


def call_delta(piece: ToolCallDelta) -> Json:
    if piece.name is None:
        return {"index": piece.index, "function": {"arguments": piece.arguments}}
    return {"index": piece.index} | _opened(piece)


def whole_calls(pieces: Iterable[ToolCallDelta]) -> list[Json]:
    calls: list[Json] = []
    for piece in pieces:
        if piece.name is None:
            calls[piece.index]["function"]["arguments"] += piece.arguments
        else:
            calls.append(_opened(piece))
    return calls


def _opened(piece: ToolCallDelta) -> Json:
    function = {"name": piece.name, "arguments": piece.arguments}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
