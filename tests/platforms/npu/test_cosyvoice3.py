import pytest

from omnirt.testing.emulation import npu
from tests.support.cosyvoice3_cloning import CosyVoiceDriver, assert_speaks_as_the_cpu_does, pieces, utterance


def test_cosyvoice3_speaks_as_on_the_cpu(platform, tiny_cosyvoice3):
    assert_speaks_as_the_cpu_does(tiny_cosyvoice3, platform)


@pytest.mark.skipif(not npu.installed(), reason="only the emulator counts waits")
def test_talker_step_waits_only_for_its_results(platform, tiny_cosyvoice3):
    driver = CosyVoiceDriver(tiny_cosyvoice3, platform)
    stage = driver.stage()
    for run in "ab":  # In the second, nothing is left to set up.
        npu.waits.clear()
        driver.submit(stage, run, utterance("Hi.", 0, "Yes."), max_tokens=3)
        stage.drain()
    assert len(pieces(stage, "b")[0][1]) == 3 and set(npu.waits) == {"event"}
