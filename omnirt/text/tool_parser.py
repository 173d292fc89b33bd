"""How a call is written, in the convention of Hermes and Qwen, and the parser that finds calls in an answer."""

import re
from collections.abc import Callable

from omnirt.protocol.stage import Constraint, ToolCallDelta
from omnirt.text.reasoning import before_partial

CALL, END_CALL = "<tool_call>", "</tool_call>"
TOOL_TAGS = (CALL, END_CALL, "<tool_response>", "</tool_response>", "<tools>", "</tools>")
_HEAD = re.compile(r'\{"name": "([^"]*)", "arguments": ')


def call_head(name: str) -> str:
    return f'{{"name": "{name}", "arguments": '


def written_call(name: str, arguments: str) -> str:
    return f"{CALL}\n{call_head(name)}{arguments}}}\n{END_CALL}"


class ToolCallParser:
    """Splits an answer that follows its grammar into text and calls, however it is cut into pieces.

    Each state takes what it can of `_rest`, and hands the remainder to the next.
    """

    def __init__(self, constraint: Constraint) -> None:
        self._state: Callable[[], None] = self._json_or_call if constraint.json else self._prose
        self._refused = constraint.refused
        self._rest = self._text = ""
        self._pieces: list[ToolCallDelta] = []
        self._index = self._depth = 0
        self._quoted = self._escaped = False
        self.in_call = False  # a call is open, and its arguments are not complete
        self.has_refused = False

    def push(self, text: str) -> tuple[str, list[ToolCallDelta]]:
        self._rest += text
        state = None
        while state != self._state:
            state = self._state
            state()
        result, self._text, self._pieces = (self._text, self._pieces), "", []
        return result

    def flush(self) -> str:
        """What was held back as the possible start of a mark."""
        held, self._rest = self._rest, ""
        return held if self._state == self._prose else ""

    def _take(self, length: int) -> str:
        taken, self._rest = self._rest[:length], self._rest[length:]
        return taken

    def _json_or_call(self) -> None:
        if rest := self._rest.lstrip():
            self._rest, self._state = rest, self._between if rest[0] == CALL[0] else self._value

    def _value(self) -> None:
        self._text += self._take(len(self._rest))

    def _prose(self) -> None:
        """The whitespace before a call belongs to the call, as a template will write it again."""
        if (at := self._rest.find(CALL)) >= 0:
            self._state = self._between
        else:
            at = before_partial(self._rest, CALL)
        self._text += self._take(len(self._rest[:at].rstrip()))

    def _between(self) -> None:
        if CALL in self._rest:
            self.in_call, self._state = True, self._head

    def _head(self) -> None:
        head = _HEAD.search(self._rest)
        if head and head[1] in self._refused:
            self.has_refused = True
        elif head:
            self._take(head.end())
            self._pieces.append(ToolCallDelta(self._index, head[1], ""))
            self._state = self._arguments

    def _arguments(self) -> None:
        length = 0
        for character in self._rest:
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
            self._pieces.append(ToolCallDelta(self._index, None, self._take(length)))
            if not self._depth:
                self._index += 1
                self.in_call, self._state = False, self._between
