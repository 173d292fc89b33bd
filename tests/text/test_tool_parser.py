import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnirt.protocol.sampling import Constraint
from omnirt.text.tool_parser import ToolCallParser, format_tool_call

TRICKY = json.dumps({"a": '}"{\\', "b": {"c": [{}]}, "d": "</tool_call><tool_call>", "é": "\\"}, ensure_ascii=False)
CALLS = f"{format_tool_call('f', TRICKY)}\n{format_tool_call('g.h', '{}')}"
PARSED = [["f", TRICKY], ["g.h", "{}"]]


def parse(pieces, **options):
    parser, text, calls = ToolCallParser(Constraint("", **options)), "", []
    for piece in pieces:
        new_text, found = parser.push(piece)
        text += new_text
        for call in found:
            calls += [] if call.name is None else [[call.name, ""]]
            calls[call.index][1] += call.arguments
    return text + parser.flush(), calls, parser.in_call


@pytest.mark.parametrize(
    ("answer", "options", "expected"),
    [
        (f" {CALLS}", {}, ("", PARSED, False)),
        (f"If 1 <2, <tool> <\n{CALLS}", {}, ("If 1 <2, <tool> <", PARSED, False)),
        ("No call \n<tool_cal", {}, ("No call \n<tool_cal", [], False)),
        (f"\n\n{TRICKY}", {"json": True}, (TRICKY, [], False)),
        (f"\n{CALLS}", {"json": True}, ("", PARSED, False)),
        ('Hi<tool_call>\n{"name": "f', {}, ("Hi", [], True)),
        ('<tool_call>{"name": "f", "arguments": {"a": "}', {}, ("", [["f", '{"a": "}']], True)),
    ],
)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(data=st.data())
def test_result_does_not_depend_on_where_tokens_end(answer, options, expected, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(answer)), max_size=20)))
    pieces = [answer[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert parse(pieces, **options) == parse(answer, **options) == expected
