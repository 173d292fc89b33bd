import pytest

from omnirt.testing.emulation import npu
from tests.support.qwen3_omni_code2wav import (
    Code2WavDriver,
    Code2WavOracle,
    assert_a_mixed_batch_is_exact,
    assert_half_precision_is_as_close_as_transformers,
    random_codes,
)


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Code2WavOracle(tmp_path_factory.mktemp("code2wav"), sliding_window=6)


def test_a_mixed_batch_equals_a_one_shot_decode(reference, platform):
    assert_a_mixed_batch_is_exact(reference, platform, [22, 11, 3])


@pytest.mark.slow
def test_bfloat16_is_as_close_as_transformers(reference, platform):
    assert_half_precision_is_as_close_as_transformers(reference, platform)


@pytest.mark.skipif(not npu.installed(), reason="only the emulator counts waits")
def test_a_step_waits_for_the_device_once(reference, platform):
    stage = Code2WavDriver(reference.spec, platform)
    stage.send_frames("a", random_codes(8))
    stage.step()
    npu.waits.clear()
    stage.step()
    assert npu.waits.total() == 1 and len(stage.audio_chunks("a")) == 2
