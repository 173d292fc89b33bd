"""Tools and JSON output through the official client. The model is far too small to get either right unaided."""

import json
from typing import Literal

import openai
import pydantic
import pytest

from tests.support.server import JOHN, audio_part

MESSAGES = [{"role": "user", "content": "What is the weather in Paris?"}]
GREEDY = {"model": "any", "temperature": 0, "seed": 1, "max_tokens": 60}
SPOKEN = {"modalities": ["text", "audio"], "audio": {"voice": JOHN, "format": "pcm16"}}


class Weather(pydantic.BaseModel):
    city: str
    unit: Literal["celsius", "fahrenheit"]


WEATHER = openai.pydantic_function_tool(Weather, name="get_weather", description="The weather in a city")
CLOCK = {"type": "function", "function": {"name": "get_time"}}
REQUIRED = {"tools": [WEATHER], "tool_choice": "required", **GREEDY}


def test_required_tool_call_parses_and_its_result_is_read_after_a_cached_prefix(cascade):
    first = cascade.client.chat.completions.parse(messages=MESSAGES, **REQUIRED)
    (choice,) = first.choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, choice.message.content, call.function.name) == ("tool_calls", None, "get_weather")
    assert call.function.parsed_arguments.city == "Paris"
    result = {"role": "tool", "tool_call_id": call.id, "content": "The temperature in Paris is 23 degrees."}
    messages = [*MESSAGES, choice.message, result]
    second = cascade.client.chat.completions.create(messages=messages, **REQUIRED | {"tool_choice": "none"})
    assert "23" in second.choices[0].message.content and second.choices[0].message.tool_calls is None
    assert second.usage.prompt_tokens_details.cached_tokens > first.usage.prompt_tokens


def test_streamed_tool_call_to_a_spoken_question_is_rebuilt_and_not_read_aloud(cascade):
    messages = [{"role": "user", "content": [audio_part(cascade.say(MESSAGES[0]["content"]))]}]
    with cascade.client.chat.completions.stream(messages=messages, **REQUIRED, **SPOKEN) as stream:
        pieces = [event.arguments_delta for event in stream if event.type == "tool_calls.function.arguments.delta"]
        (choice,) = stream.get_final_completion().choices
    (call,) = choice.message.tool_calls
    assert (choice.finish_reason, call.id[:5], call.function.parsed_arguments.city) == ("tool_calls", "call_", "Paris")
    assert len(pieces) > 3 and not choice.message.content and not choice.message.audio.data


def test_named_function_is_called_whatever_was_asked(cascade):
    (choice,) = cascade.chat("Hello", tools=[WEATHER, CLOCK], tool_choice=CLOCK, **SPOKEN).choices
    assert [(call.function.name, call.function.arguments) for call in choice.message.tool_calls] == [("get_time", "{}")]
    assert (choice.message.audio.transcript, choice.audio_metadata["frame_count"]) == ("", 0)


def test_tool_call_cut_by_the_limit_says_length(cascade):
    (choice,) = cascade.client.chat.completions.create(messages=MESSAGES, **REQUIRED | {"max_tokens": 22}).choices
    arguments = choice.message.tool_calls[0].function.arguments
    assert choice.finish_reason == "length" and arguments.startswith("{") and not arguments.endswith("}")


def test_schema_output_parses(cascade):
    (choice,) = cascade.client.chat.completions.parse(messages=MESSAGES, response_format=Weather, **GREEDY).choices
    assert (choice.message.parsed.city, choice.finish_reason) == ("Paris", "stop")


def test_json_object_is_streamed_as_content(cascade):
    chunks = cascade.chat("Give the capital of France.", response_format={"type": "json_object"}, stream=True)
    assert isinstance(json.loads("".join(chunk.choices[0].delta.content or "" for chunk in chunks)), dict)


def test_schema_that_nothing_can_finish_fails_with_its_cause(cascade):
    endless = {"type": "json_schema", "json_schema": {"name": "endless", "schema": {"$ref": "#"}}}
    with pytest.raises(openai.BadRequestError, match="cannot be met"):
        cascade.chat("Hello", response_format=endless)
