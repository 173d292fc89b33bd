import pytest

from tests.support.cosyvoice3_cloning import assert_speaks_as_the_cpu_does


@pytest.mark.extended
def test_cosyvoice3_speaks_as_on_the_cpu(platform, tiny_cosyvoice3):
    assert_speaks_as_the_cpu_does(tiny_cosyvoice3, platform)
