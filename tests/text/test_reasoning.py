import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from omnirt.protocol.sampling import ReasoningFormat
from omnirt.text.reasoning import ReasoningParser

OPTIONAL, OPEN = ReasoningFormat(state="optional"), ReasoningFormat(state="open")


def parse(pieces, form):
    parser = ReasoningParser(form)
    parts = [*map(parser.push, pieces), parser.flush()]
    return "".join(reasoning or "" for reasoning, _ in parts), "".join(text for _, text in parts)


@pytest.mark.parametrize(
    ("written", "form", "reasoning", "answer"),
    [
        ("<think>\nOne.\n\nTwo.\n</think>\n\nYes. \n", OPTIONAL, "One.\n\nTwo.", "Yes. \n"),
        ("\n <think>a < b </thin</think>Yes", OPTIONAL, "a < b </thin", "Yes"),
        ("<think>\n\n</think>\n\nYes", OPTIONAL, "", "Yes"),
        ("<think>Cut off </thi", OPTIONAL, "Cut off </thi", ""),
        ("So.\n</think>\n\nYes", OPEN, "So.", "Yes"),
        ("<think>\nSo.</think>Yes", OPEN, "So.", "Yes"),
        ("</think>Yes", OPEN, "", "Yes"),
        ("Never closed.", OPEN, "Never closed.", ""),
        ("So.</think>Write <think> and </think>.", OPEN, "So.", "Write <think> and </think>."),
        ("Write <think>a</think>", OPTIONAL, "", "Write <think>a</think>"),
        ("\n <thing>", OPTIONAL, "", "\n <thing>"),
        (" <thin", OPTIONAL, "", " <thin"),
        ("[THINK]a [b][/THINK]Yes", ReasoningFormat("[THINK]", "[/THINK]"), "a [b]", "Yes"),
    ],
)
@settings(max_examples=25, derandomize=True, deadline=None)
@given(data=st.data())
def test_parts_do_not_depend_on_where_tokens_end(written, form, reasoning, answer, data):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(written)), max_size=20)))
    pieces = [written[start:end] for start, end in zip([0, *cuts], [*cuts, None], strict=True)]
    assert parse(pieces, form) == parse(written, form) == parse([written], form) == (reasoning, answer)


def test_every_piece_of_the_block_counts_as_reasoning_even_without_text():
    parser = ReasoningParser(OPTIONAL)
    pieces = ["<think>", "\n", "So", "\n", "</think>", "\n\n", "Yes", "\n"]
    assert [parser.push(piece)[0] for piece in pieces] == ["", "", "So", "", "", "", None, None]
