"""What `make bench` concludes from figures, and when it refuses to. Nothing here is timed."""

import json
import subprocess
import sys

import pytest

from benchmarks.record import Record, hardware
from benchmarks.targets import judge
from benchmarks.text import require_equal_work
from omnirt.cli.bench.report import summarize
from omnirt.cli.bench.responses import RequestResult


def text_row(sides):
    rounds = {
        side: [{"tokens_per_s": rate, "first_token_ms": wait} for rate in rates]
        for side, (rates, wait) in sides.items()
    }
    return {"rounds": rounds}


def outcomes(row, figures):
    return [(verdict.ratio, verdict.met) for verdict in judge({row: {"figures": figures}})]


def test_each_measure_is_held_to_the_peer_that_is_best_at_it():
    figures = text_row({"omnirt": ([10, 600, 900], 200), "vLLM": ([300], 400), "llama.cpp": ([100], 100)})
    assert outcomes("text-16", figures) == [(2, True), (0.5, False)]


def test_without_a_peer_only_the_limit_is_judged():
    figures = text_row({"omnirt": ([60], 1)}) | {"weight_bytes": 10, "read_bytes_per_s": [1000]}
    assert outcomes("text-1", figures) == [(None, None), (0.6, False), (None, None)]


def test_faster_transcription_with_more_errors_misses_its_target():
    sides = {"omnirt": {"seconds": 1, "word_error_rate": 0.2}, "peer": {"seconds": 4, "word_error_rate": 0.1}}
    assert outcomes("transcription", {"clips": 8, "sides": sides})[0] == (4, False)


def test_an_unfinished_search_for_callers_counts_against_omnirt():
    figures = {"ceiling": 20, "by_deadline": {"held": 8}, "first_come": {"held": 2, "dropped": 6}}
    assert outcomes("callers", figures) == [(1.6, False), (0.4, False)]


@pytest.mark.parametrize(("read", "written"), [(149, 128), (150, 127)])
def test_sides_that_did_different_work_are_not_compared(read, written):
    ours = summarize([RequestResult(prompt_tokens=150, output_tokens=128)], 1)
    theirs = summarize([RequestResult(prompt_tokens=read, output_tokens=written)], 1)
    with pytest.raises(SystemExit, match=f"vLLM read {read} tokens and wrote {written}"):
        require_equal_work({"omnirt": ours, "vLLM": theirs}, 128)


def test_a_row_measured_again_replaces_only_itself(tmp_path):
    first = Record(tmp_path / "speed.json", hardware(), {})
    first.add("perplexity", {"bfloat16": 10, "int8": 11}, {})
    first.add("int8", text_row({"omnirt": ([100], 1), "llama.cpp": ([100], 1)}), {})
    Record.read(first.file).add("int8", text_row({"omnirt": ([150], 1), "llama.cpp": ([100], 1)}), {})
    saved = json.loads(first.file.read_text())["verdicts"]
    assert [(each["ratio"], each["met"]) for each in saved] == [(1.5, True), (1.1, False)]
    assert "| 150 | 100 for llama.cpp | 1.5 | 1.4 or more | yes |" in Record.read(first.file).markdown()


def test_rows_are_not_merged_into_the_figures_of_other_hardware(tmp_path):
    other = Record(tmp_path / "speed.json", hardware() | {"cores": 999}, {})
    other.add("perplexity", {"bfloat16": 10, "int8": 11}, {})
    before = other.file.read_bytes()
    command = [sys.executable, "-m", "benchmarks", "--rows", "host", "--json", other.file]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 1 and "other hardware, 999 cores" in done.stderr
    assert other.file.read_bytes() == before
