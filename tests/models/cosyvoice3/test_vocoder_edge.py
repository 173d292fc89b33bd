import pytest
import torch

from omnirt.errors import EngineError
from omnirt.models.cosyvoice3.tiny_vocoder import write_config
from omnirt.protocol.stage import Frames, ReplacePrompt, StageMetadata
from tests.support.cosyvoice3_vocoder import piece, spec_of


@pytest.fixture(scope="module")
def spec(tmp_path_factory):
    return spec_of(write_config(tmp_path_factory.mktemp("config")))


def cuts(updates):
    """Of each chunk: the tokens to speak, and those that it holds."""
    return [(update.payload["count"], len(update.payload["tokens"])) for update in updates]


def test_chunks_grow_and_end_on_the_blocks_however_the_tokens_arrive(spec):
    cue, frames = piece(0, 20, 300)
    for size in (1, 7, 300):
        edge = spec.input_processor({})
        updates = edge.push([cue]) + [u for part in frames.data.split(size) for u in edge.push([Frames(part)])]
        assert cuts(updates + edge.end()) == [(30, 33), (80, 83), (180, 183), (280, 283), (300, 300)]
        assert edge.finish() == []


def test_a_chunk_waits_for_the_tokens_that_it_looks_ahead_at(spec):
    edge = spec.input_processor({})
    assert edge.push(piece(0, 50, 27)) == []
    assert cuts(edge.push([Frames(torch.tensor([7]))])) == [(25, 28)]


def test_chunks_stay_large_for_later_pieces_and_start_small_for_each_prompt(spec):
    edge, items = spec.input_processor({}), piece(0, 20, 110)
    small = cuts(edge.push(items) + edge.end())
    assert (
        small == [(30, 33), (80, 83), (110, 110)] == cuts((other := spec.input_processor({})).push(items) + other.end())
    )
    assert cuts(edge.push(items)) == [(105, 108)]
    assert edge.reset() == [ReplacePrompt()] and edge.end() == []
    assert cuts(edge.push(items) + edge.end()) == small


def test_silence_past_five_in_a_row_is_withheld(spec):
    edge = spec.input_processor({})
    edge.push([piece(0, 5, 1)[0], Frames(torch.tensor([9, 1, 2, 28]))])
    edge.push([Frames(torch.tensor([29, 55, 248, 2323, 9, 494, 494]))])
    assert edge.end()[0].payload["tokens"].tolist() == [9, 1, 2, 28, 29, 55, 9, 494, 494]


def test_a_cue_ends_the_piece_before_it_and_an_empty_piece_is_no_work(spec):
    edge = spec.input_processor({})
    assert cuts(edge.push([*piece(0, 5, 4), *piece(1, 5, 0)]) + edge.end()) == [(4, 4)]


@pytest.mark.parametrize("after", ["nothing", "end", "reset"])
def test_tokens_without_their_own_cue_are_refused(spec, after):
    edge, (cue, frames) = spec.input_processor({}), piece(0, 5, 4)
    if after != "nothing":
        edge.push([cue, frames])
        getattr(edge, after)()
    with pytest.raises(EngineError, match="without the voice"):
        edge.push([frames])


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"speaker": None}, "incomplete or wrong.*speaker"),
        ({"speaker": torch.zeros(1, 192)}, r"speaker vector must be torch.float32 \[192\]"),
        ({"mel": torch.zeros(9, 80)}, r"mel must be torch.float32 \[10, 80\]"),
        ({"mel": torch.full((10, 80), torch.nan)}, "mel must be finite"),
        ({"tokens": torch.full((5,), 6561)}, "6561 is no speech token"),
    ],
)
def test_bad_conditioning_is_named(spec, change, cause):
    with pytest.raises(EngineError, match=cause):
        spec.input_processor({}).push([StageMetadata(piece(0, 5, 1)[0].payload | change)])


@pytest.mark.parametrize(
    ("tokens", "cause"), [([-1], "-1 is no speech token"), ([[9]], "must be torch.int64"), ([9] * 2996, "at most 3000")]
)
def test_bad_tokens_are_named(spec, tokens, cause):
    with pytest.raises(EngineError, match=cause):
        spec.input_processor({}).push([piece(0, 5, 1)[0], Frames(torch.tensor(tokens))])
