import pytest

from tests.support.qwen3_omni import CHATS, assert_device_equals_the_cpu, assert_graphs_change_nothing

pytestmark = pytest.mark.extended


@pytest.mark.parametrize("kinds", [["short audio"], pytest.param(list(CHATS), marks=pytest.mark.slow)])
def test_pipeline_equals_the_cpus(tiny_qwen3_omni, platform, kinds):
    assert_device_equals_the_cpu(tiny_qwen3_omni, platform, kinds)


@pytest.mark.slow
def test_graphs_change_nothing(tiny_qwen3_omni, platform):
    assert_graphs_change_nothing(tiny_qwen3_omni, platform, ["small image"])
