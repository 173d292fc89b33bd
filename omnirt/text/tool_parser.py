"""The Hermes syntax for tool calls, and the streaming parser that extracts them from an answer."""

import re
from collections.abc import Callable

from omnirt.protocol.outputs import ToolCallDelta
from omnirt.protocol.sampling import Constraint
from omnirt.text.reasoning import find_partial_tag

TOOL_CALL_START, TOOL_CALL_END = "<tool_call>", "</tool_call>"
TOOL_TAGS = (TOOL_CALL_START, TOOL_CALL_END, "<tool_response>", "</tool_response>", "<tools>", "</tools>")
_HEAD = re.compile(r'\{"name": "([^"]*)", "arguments": ')


def format_call_head(name: str) -> str:
    """Return a tool call's JSON up to its arguments."""
    return f'{{"name": "{name}", "arguments": '


def format_tool_call(name: str, arguments: str) -> str:
    return f"{TOOL_CALL_START}\n{format_call_head(name)}{arguments}}}\n{TOOL_CALL_END}"


class ToolCallParser:
    """Splits a grammar-constrained answer, arriving in arbitrary pieces, into text and tool calls.

    `_state` is the method that handles the buffer next. Each consumes what it can and leaves the rest to the next
    state.
    """

    def __init__(self, constraint: Constraint) -> None:
        self._state: Callable[[], None] = self._json_or_call if constraint.json else self._in_text
        self._refused = constraint.refused
        self._buffer = self._text = ""
        self._deltas: list[ToolCallDelta] = []
        self._index = self._depth = 0
        self._quoted = self._escaped = False
        self.in_call = False  # a tool call has started, and its arguments are incomplete
        self.has_refused = False  # the model called one of `constraint.refused`

    def push(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        self._buffer += text
        state = None
        while state != self._state:
            state = self._state
            state()
        result = self._text, self._deltas
        self._text, self._deltas = "", []
        return result

    def flush(self) -> str:
        """Return the text held back as the possible start of a tag."""
        buffered, self._buffer = self._buffer, ""
        return buffered if self._state == self._in_text else ""

    def _take(self, length: int) -> str:
        taken, self._buffer = self._buffer[:length], self._buffer[length:]
        return taken

    def _json_or_call(self) -> None:
        if rest := self._buffer.lstrip():
            self._buffer = rest
            self._state = self._between_calls if rest[0] == TOOL_CALL_START[0] else self._in_json

    def _in_json(self) -> None:
        self._text += self._take(len(self._buffer))

    def _in_text(self) -> None:
        """Emit text up to a tool call, less the whitespace before it, which the chat template writes itself."""
        if (at := self._buffer.find(TOOL_CALL_START)) >= 0:
            self._state = self._between_calls
        else:
            at = find_partial_tag(self._buffer, TOOL_CALL_START)
        self._text += self._take(len(self._buffer[:at].rstrip()))

    def _between_calls(self) -> None:
        if TOOL_CALL_START in self._buffer:
            self.in_call, self._state = True, self._in_head

    def _in_head(self) -> None:
        head = _HEAD.search(self._buffer)
        if head and head[1] in self._refused:
            self.has_refused = True
        elif head:
            self._take(head.end())
            self._deltas.append(ToolCallDelta(self._index, head[1], ""))
            self._state = self._in_arguments

    def _in_arguments(self) -> None:
        length = 0
        for character in self._buffer:
            length += 1
            if self._escaped:
                self._escaped = False
            elif self._quoted:
                self._escaped, self._quoted = character == "\\", character != '"'
            else:
                self._quoted = character == '"'
                self._depth += (character == "{") - (character == "}")
                if not self._depth:
                    break
        if length:
            self._deltas.append(ToolCallDelta(self._index, None, self._take(length)))
            if not self._depth:
                self._index += 1
                self.in_call, self._state = False, self._between_calls
