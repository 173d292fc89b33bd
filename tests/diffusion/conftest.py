import pytest

from tests.serving import Server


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


@pytest.fixture(scope="session")
def h3_data(tmp_path_factory):
    return tmp_path_factory.mktemp("h3-data")


@pytest.fixture(scope="session")
def h3(tiny_h3, h3_data):
    with Server(tiny_h3, "--dtype", "float32", "--data-dir", h3_data) as server:
        yield server
        server.wait_idle()
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def flux(tiny_pipeline):
    with Server(tiny_pipeline("flux"), "--dtype", "float32") as server:
        yield server
        server.wait_idle()
        assert "Traceback" not in server.log
