import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from omnirt.models.minicpm_o.code2wav_edge import WindowEdge
from omnirt.protocol.stage import Frames, ReplacePrompt, Snapshot
from tests.support.minicpm_o_code2wav import turn_end

SILENT = [4218] * 3


def counted(start, end):
    return Frames(torch.arange(start, end))


def places(updates):
    return [(u.payload["epoch"], u.payload["sequence"], len(u.payload["codes"]), u.payload["last"]) for u in updates]


@settings(max_examples=40, deadline=None)
@given(st.lists(st.integers(0, 60), min_size=1, max_size=6).filter(any), st.booleans())
def test_windows_overlap_by_three_and_hold_each_code_once(units, duplex):
    edge, updates, total = WindowEdge("v", duplex), [], 0
    for count in units:
        updates += edge.push([counted(total, total := total + count)]) + (edge.end() if duplex else [])
    windows = [update.payload for update in updates + edge.push([turn_end(0)]) + edge.end() + edge.finish()]
    ahead, said = SILENT, []
    for sequence, window in enumerate(windows):
        assert (window["codes"][:3], window["sequence"], window["last"]) == (ahead, sequence, window is windows[-1])
        assert len(window["codes"]) == 28 or window["last"] or (duplex and not sequence)
        ahead, said = window["codes"][-3:], said + window["codes"][3:]
    assert said == list(range(total))


def test_only_a_turns_first_sound_comes_from_a_short_window():
    edge = WindowEdge("v", duplex=True)
    assert edge.push([counted(0, 4)]) + edge.end() == []
    assert places(edge.push([counted(4, 5)]) + edge.end()) == [(0, 0, 8, False)]
    assert edge.push([counted(5, 29)]) + edge.end() == []
    assert places(edge.push([turn_end(0)]) + edge.end()) == [(0, 1, 27, True)]


@pytest.mark.parametrize(("duplex", "how"), [(False, "end"), (False, "finish"), (True, "finish")])
def test_speech_that_is_cut_short_is_still_spoken(duplex, how):
    edge = WindowEdge("v", duplex)
    assert places(edge.push([counted(0, 27)]) + getattr(edge, how)()) == [(0, 0, 28, False), (0, 1, 5, True)]


def test_a_late_duplicate_does_not_end_the_next_turn():
    edge = WindowEdge("v", duplex=True)
    edge.push([counted(0, 2), turn_end(4)])
    assert edge.push([counted(0, 7), turn_end(4), turn_end(3)]) == [Snapshot()] * 2
    assert places(edge.push([turn_end(5)])) == [(1, 0, 10, True)]


def test_answers_in_turn_mode_may_all_have_one_number():
    edge = WindowEdge("v", duplex=False)
    answers = [update for _ in range(2) for update in edge.push([counted(0, 2), turn_end(0)]) + edge.end()]
    assert places(answers) == [(0, 0, 5, True), (1, 0, 5, True)]


def test_a_reset_drops_what_was_held_and_ends_an_epoch_only_if_it_had_begun():
    edge = WindowEdge("v", duplex=True)
    edge.push([counted(0, 2), turn_end(0)])
    assert edge.reset() == [ReplacePrompt(payload={"epoch": 1}, keeps_turns=True)]
    edge.push([counted(0, 30)])
    assert edge.reset() == edge.reset() == [ReplacePrompt(payload={"epoch": 2}, keeps_turns=True)]
    (window,) = edge.push([counted(7, 8), turn_end(0)])
    assert (window.payload["epoch"], window.payload["sequence"], window.payload["codes"]) == (2, 0, [*SILENT, 7])
