import pytest


@pytest.fixture(scope="session")
def tiny_h3(tmp_path_factory):
    from omnirt.testing.tiny.minimax_h3 import write_minimax_h3

    return write_minimax_h3(tmp_path_factory.mktemp("minimax-h3"))


@pytest.fixture(scope="session")
def dits(tmp_path_factory):
    from tests.diffusion.dits import CLASSES, write_dit

    return {name: write_dit(name, tmp_path_factory.mktemp(name)) for name in CLASSES}


@pytest.fixture(scope="session")
def tiny_pipeline(tmp_path_factory):
    """Gives the folder of a tiny Qwen-Image, Flux or Wan, by name."""
    from tests.diffusion.adapting import writing_once

    return writing_once(tmp_path_factory)
