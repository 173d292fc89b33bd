"""The wire format of tools, tool calls and response formats in chat completions."""

import uuid
from collections.abc import Iterable
from typing import Annotated, Any, Literal

from pydantic import BaseModel, Field

from omnirt.protocol.inputs import Function, Tools
from omnirt.protocol.outputs import ToolCallDelta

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

    def to_tools(self) -> Tools | None:
        definitions = [tool.function for tool in self.tools or ()]
        functions = [Function(each.name, each.description or "", each.parameters) for each in definitions]
        choice, parallel = self.tool_choice or "auto", self.parallel_tool_calls is not False
        if isinstance(choice, _NamedChoice):
            return Tools(functions, "required", choice.function.name, parallel)
        return Tools(functions, choice, None, parallel) if functions or choice == "required" else None

    def to_json_schema(self) -> Json | None:
        response_format = self.response_format
        if isinstance(response_format, _SchemaFormat):
            return response_format.json_schema.content
        return {"type": "object"} if response_format and response_format.type == "json_object" else None


def tool_call_delta(delta: ToolCallDelta) -> Json:
    if delta.name is None:
        return {"index": delta.index, "function": {"arguments": delta.arguments}}
    return {"index": delta.index} | _new_tool_call(delta)


def merge_tool_calls(deltas: Iterable[ToolCallDelta]) -> list[Json]:
    tool_calls: list[Json] = []
    for delta in deltas:
        if delta.name is None:
            tool_calls[delta.index]["function"]["arguments"] += delta.arguments
        else:
            tool_calls.append(_new_tool_call(delta))
    return tool_calls


def _new_tool_call(delta: ToolCallDelta) -> Json:
    function = {"name": delta.name, "arguments": delta.arguments}
    return {"id": f"call_{uuid.uuid4().hex[:24]}", "type": "function", "function": function}
