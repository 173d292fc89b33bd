"""Our painter against diffusers' own pipeline."""

from functools import cache

import pytest

from tests.diffusion import h3_reference as h3

# A frame of 64x32 is two rows. The packed lengths of the first two are 437 and 438.
ORDERS = {
    "odd": h3.text_order("a robot dancing!!"),
    "even": h3.text_order("a robot is dancing", flow_shift=5.0, audio_flow_shift=1.5),
    "keyframes": h3.keyframe_order(),
    "references": h3.reference_order(),
    "last frame": h3.keyframe_order(["last"]),
    "15 s": h3.text_order(width=32, frames=362, steps=1),
    "two tiles": h3.keyframe_order(["first"], width=288, height=96, frames=22),
}


@pytest.fixture(scope="module")
def expected(tiny_h3):
    return cache(lambda name: h3.theirs(tiny_h3, ORDERS[name]))


@pytest.fixture(scope="module")
def painter(tiny_h3):
    return h3.painter(tiny_h3)


@pytest.mark.parametrize("name", ORDERS)
def test_one_rank_makes_what_diffusers_does(painter, expected, name):
    made, order = h3.ours(painter, ORDERS[name]), ORDERS[name]
    h3.assert_same(made, expected(name))
    assert made.frames.shape == (order.frames, order.height, order.width, 3)
    assert made.sound.shape == (2, round(order.frames / 24 * 40) * 800)
