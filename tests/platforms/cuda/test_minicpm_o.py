import pytest

from tests.support.minicpm_o_chats import CHATS, assert_device_equals_the_cpu, assert_graphs_change_nothing

pytestmark = pytest.mark.extended


@pytest.mark.parametrize("kinds", [["audio"], pytest.param(list(CHATS), marks=pytest.mark.slow)])
def test_turn_mode_equals_the_cpus(tiny_minicpm_o, platform, kinds):
    assert_device_equals_the_cpu(tiny_minicpm_o, platform, kinds)


@pytest.mark.slow
def test_graphs_change_nothing(tiny_minicpm_o, platform):
    assert_graphs_change_nothing(tiny_minicpm_o, platform)
