import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omnirt.models.minicpm_o.code2wav.input_processor import CodeWindowProcessor
from omnirt.models.minicpm_o.payloads import Code2WavOptions, CodeWindow
from omnirt.protocol.outputs import Frames
from omnirt.protocol.payload import to_payload
from omnirt.protocol.stage import ReplacePrompt, Snapshot
from tests.support.minicpm_o_code2wav import turn_end

SILENT = [4218] * 3


def make_processor(duplex):
    return CodeWindowProcessor(Code2WavOptions("v", duplex))


def code_range(start, end):
    return Frames(torch.arange(start, end))


def describe(updates):
    return [(u.payload["epoch"], u.payload["sequence"], len(u.payload["codes"]), u.payload["last"]) for u in updates]


@settings(max_examples=40, deadline=None)
@given(st.lists(st.integers(0, 60), min_size=1, max_size=6).filter(any), st.booleans())
def test_windows_overlap_by_three_and_hold_each_code_once(units, duplex):
    processor, updates, total = make_processor(duplex), [], 0
    for count in units:
        updates += processor.push([code_range(total, total := total + count)]) + (processor.end() if duplex else [])
    windows = [
        update.payload for update in updates + processor.push([turn_end(0)]) + processor.end() + processor.finish()
    ]
    ahead, codes = SILENT, []
    for sequence, window in enumerate(windows):
        assert (window["codes"][:3], window["sequence"], window["last"]) == (ahead, sequence, window is windows[-1])
        assert len(window["codes"]) == 28 or window["last"] or (duplex and not sequence)
        ahead, codes = window["codes"][-3:], codes + window["codes"][3:]
    assert codes == list(range(total))


def test_only_a_turns_first_audio_comes_from_a_short_window():
    processor = make_processor(duplex=True)
    assert processor.push([code_range(0, 4)]) + processor.end() == []
    assert describe(processor.push([code_range(4, 5)]) + processor.end()) == [(0, 0, 8, False)]
    assert processor.push([code_range(5, 29)]) + processor.end() == []
    assert describe(processor.push([turn_end(0)]) + processor.end()) == [(0, 1, 27, True)]


@pytest.mark.parametrize(("duplex", "how"), [(False, "end"), (False, "finish"), (True, "finish")])
def test_speech_that_is_cut_short_is_still_spoken(duplex, how):
    processor = make_processor(duplex)
    assert describe(processor.push([code_range(0, 27)]) + getattr(processor, how)()) == [
        (0, 0, 28, False),
        (0, 1, 5, True),
    ]


def test_a_late_duplicate_does_not_end_the_next_turn():
    processor = make_processor(duplex=True)
    processor.push([code_range(0, 2), turn_end(4)])
    assert processor.push([code_range(0, 7), turn_end(4), turn_end(3)]) == [Snapshot()] * 2
    assert describe(processor.push([turn_end(5)])) == [(1, 0, 10, True)]


def test_answers_in_turn_mode_may_all_have_one_number():
    processor = make_processor(duplex=False)
    answers = [update for _ in range(2) for update in processor.push([code_range(0, 2), turn_end(0)]) + processor.end()]
    assert describe(answers) == [(0, 0, 5, True), (1, 0, 5, True)]


def test_a_reset_drops_what_was_held_and_ends_an_epoch_only_if_it_had_begun():
    processor = make_processor(duplex=True)
    processor.push([code_range(0, 2), turn_end(0)])
    assert processor.reset() == [ReplacePrompt(payload=to_payload(CodeWindow(epoch=1)), keeps_turns=True)]
    processor.push([code_range(0, 30)])
    assert (
        processor.reset()
        == processor.reset()
        == [ReplacePrompt(payload=to_payload(CodeWindow(epoch=2)), keeps_turns=True)]
    )
    (window,) = processor.push([code_range(7, 8), turn_end(0)])
    assert (window.payload["epoch"], window.payload["sequence"], window.payload["codes"]) == (2, 0, [*SILENT, 7])
