import pytest

from tests.support import minicpm_o_duplex

pytestmark = pytest.mark.extended


@pytest.fixture(scope="module")
def on_device(tiny_minicpm_o, platform):
    yield tiny_minicpm_o, platform
    minicpm_o_duplex.loaded.cache_clear()


@pytest.mark.parametrize("running", [pytest.param(False, marks=pytest.mark.slow), True])
def test_repeated_turn_end_replays_nothing(on_device, running):
    minicpm_o_duplex.assert_repeated_turn_end_replays_nothing(*on_device, running)


@pytest.mark.parametrize("in_flight", [pytest.param(False, marks=pytest.mark.slow), True])
def test_new_turn_frees_the_talker_once_and_drops_its_output(on_device, in_flight):
    minicpm_o_duplex.assert_new_turn_replaces_the_talkers(*on_device, in_flight)


@pytest.mark.slow
def test_four_sessions_equal_each_alone(on_device):
    minicpm_o_duplex.assert_four_sessions_equal_each_alone(*on_device, units=3)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["sampled", "greedy"])
def test_session_matches_the_reference(on_device, kind):
    minicpm_o_duplex.assert_session_matches_the_reference(*on_device, kind, graphs=kind == "greedy")
