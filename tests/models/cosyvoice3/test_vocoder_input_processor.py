import pytest
import torch

from omnirt.errors import EngineError
from omnirt.models.cosyvoice3.vocoder.tiny import write_config
from omnirt.protocol.outputs import Frames, StageMetadata
from omnirt.protocol.stage import ReplacePrompt
from tests.support.cosyvoice3_vocoder import piece, spec_of


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return spec_of(write_config(tmp_path_factory.mktemp("config")))


def cuts(updates):
    """For each chunk: how many tokens it speaks, and how many it holds."""
    return [(update.payload["count"], len(update.payload["tokens"])) for update in updates]


def test_chunks_grow_and_end_on_the_blocks_however_the_tokens_arrive(spec):
    start, frames = piece(0, 20, 300)
    for size in (1, 7, 300):
        processor = spec.input_processor({})
        updates = processor.push([start]) + [
            u for part in frames.data.split(size) for u in processor.push([Frames(part)])
        ]
        assert cuts(updates + processor.end()) == [(30, 33), (80, 83), (180, 183), (280, 283), (300, 300)]
        assert processor.finish() == []


def test_a_chunk_waits_for_the_tokens_that_it_looks_ahead_at(spec):
    processor = spec.input_processor({})
    assert processor.push(piece(0, 50, 27)) == []
    assert cuts(processor.push([Frames(torch.tensor([7]))])) == [(25, 28)]


def test_chunks_stay_large_for_later_pieces_and_start_small_for_each_prompt(spec):
    processor, items = spec.input_processor({}), piece(0, 20, 110)
    small = cuts(processor.push(items) + processor.end())
    other = spec.input_processor({})
    assert small == [(30, 33), (80, 83), (110, 110)] == cuts(other.push(items) + other.end())
    assert cuts(processor.push(items)) == [(105, 108)]
    assert processor.reset() == [ReplacePrompt()] and processor.end() == []
    assert cuts(processor.push(items) + processor.end()) == small


def test_silence_past_five_in_a_row_is_withheld(spec):
    processor = spec.input_processor({})
    processor.push([piece(0, 5, 1)[0], Frames(torch.tensor([9, 1, 2, 28]))])
    processor.push([Frames(torch.tensor([29, 55, 248, 2323, 9, 494, 494]))])
    assert processor.end()[0].payload["tokens"].tolist() == [9, 1, 2, 28, 29, 55, 9, 494, 494]


def test_a_start_ends_the_piece_before_it_and_an_empty_piece_is_no_work(spec):
    processor = spec.input_processor({})
    assert cuts(processor.push([*piece(0, 5, 4), *piece(1, 5, 0)]) + processor.end()) == [(4, 4)]


@pytest.mark.parametrize("after", ["nothing", "end", "reset"])
def test_tokens_without_their_own_start_are_refused(spec, after):
    processor, (start, frames) = spec.input_processor({}), piece(0, 5, 4)
    if after != "nothing":
        processor.push([start, frames])
        getattr(processor, after)()
    with pytest.raises(EngineError, match="without the voice"):
        processor.push([frames])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"speaker": None}, "incomplete or wrong.*speaker"),
        ({"speaker": torch.zeros(1, 192)}, r"speaker vector must be torch.float32 \[192\]"),
        ({"mel": torch.zeros(9, 80)}, r"mel must be torch.float32 \[10, 80\]"),
        ({"mel": torch.full((10, 80), torch.nan)}, "mel must be finite"),
        ({"tokens": torch.full((5,), 6561)}, "6561 is not a speech token"),
    ],
)
def test_bad_conditioning_is_named(spec, change, cause):
    with pytest.raises(EngineError, match=cause):
        spec.input_processor({}).push([StageMetadata(piece(0, 5, 1)[0].payload | change)])


@pytest.mark.parametrize(
    ("tokens", "cause"),
    [([-1], "-1 is not a speech token"), ([[9]], "must be torch.int64"), ([9] * 2996, "at most 3000")],
)
def test_bad_tokens_are_named(spec, tokens, cause):
    with pytest.raises(EngineError, match=cause):
        spec.input_processor({}).push([piece(0, 5, 1)[0], Frames(torch.tensor(tokens))])
