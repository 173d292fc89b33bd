"""Checkpoints and servers that many folders share. Each is made on first use and lasts for the pytest process.

A family is imported inside its fixture, so that a lane loads only what it uses and needs no other lane's packages.
"""

import os
from contextlib import contextmanager

import pytest

from tests.support.server import PIPER, SMOLLM, WHISPER, WHISPER_TINY, Server

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"


@pytest.fixture(scope="session", autouse=True)
def data_home(tmp_path_factory):
    """Keep every test, and every server that one starts, away from the user's own stored voices."""
    os.environ["XDG_DATA_HOME"] = str(tmp_path_factory.mktemp("data-home"))


# Checkpoints with tiny random weights.


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from omnirt.models.causal_lm.tiny import write_decoder

    # Its context is long enough that a reply without a limit outlasts any test.
    return write_decoder(tmp_path_factory.mktemp("tiny"), max_position_embeddings=2**17)


@pytest.fixture(scope="session")
def tiny_qwen3_omni(tmp_path_factory):
    from omnirt.models.qwen3_omni.tiny import write_qwen3_omni

    return write_qwen3_omni(tmp_path_factory.mktemp("qwen3-omni"))


@pytest.fixture(scope="session")
def tiny_minicpm_o(tmp_path_factory):
    from omnirt.models.minicpm_o.tiny import write_minicpm_o

    return write_minicpm_o(tmp_path_factory.mktemp("minicpm-o"))


@pytest.fixture(scope="session")
def tiny_cosyvoice3(tmp_path_factory):
    from omnirt.models.cosyvoice3.tiny import write_cosyvoice3

    return write_cosyvoice3(tmp_path_factory.mktemp("cosyvoice3"))


@pytest.fixture(scope="session")
def tiny_h3(tmp_path_factory):
    from omnirt.models.minimax_h3.tiny import write_minimax_h3

    return write_minimax_h3(tmp_path_factory.mktemp("minimax-h3"))


@pytest.fixture(scope="session")
def tiny_pipeline(tmp_path_factory):
    """A function that returns the folder of a tiny Qwen-Image, Flux or Wan, by name."""
    from tests.support.diffusion.adapter import checkpoint_factory

    return checkpoint_factory(tmp_path_factory)


@pytest.fixture(scope="session")
def dits(tmp_path_factory):
    from tests.support.diffusion.dits import DIT_CONFIGS, write_dit

    return {name: write_dit(name, tmp_path_factory.mktemp(name)) for name in DIT_CONFIGS}


# Servers. The tiny ones run in float32, where a request's output hardly depends on the rest of its batch.


@contextmanager
def shared_server(*arguments):
    """Run a server, and check at the end that no test left a request, a KV block or a traceback behind."""
    with Server(*arguments) as server:
        yield server
        server.wait_idle()
        assert "Traceback" not in server.log


@pytest.fixture(scope="session")
def cascade_config(tmp_path_factory):
    path = tmp_path_factory.mktemp("cascade") / "sessions.yaml"
    path.write_text("duplex_session: {max_sessions: 6}")
    return path


@pytest.fixture(scope="session")
def cascade(cascade_config):
    """Whisper, SmolLM2 and Piper, on real weights."""
    models = ["--asr", WHISPER, "--llm", SMOLLM, "--tts", PIPER]
    host = ["--allowed-host", "playground.test"]  # A browser treats a page from this host as another machine's.
    with shared_server(*models, "--deploy-config", cascade_config, *host) as server:
        yield server


@pytest.fixture(scope="session")
def omni(tiny_qwen3_omni):
    with shared_server(tiny_qwen3_omni, "--dtype", "float32") as server:
        yield server


@pytest.fixture(scope="session")
def minicpm(tiny_minicpm_o, tmp_path_factory):
    """It has the four sessions of the bundled deployment."""
    data_dir = tmp_path_factory.mktemp("minicpm-data")
    with shared_server(tiny_minicpm_o, "--dtype", "float32", "--data-dir", data_dir) as server:
        yield server


@pytest.fixture(scope="session")
def cosy_data(tmp_path_factory):
    return tmp_path_factory.mktemp("cosy-data")


@pytest.fixture(scope="session")
def cosy(tiny_model, tiny_cosyvoice3, cosy_data):
    models = ["--asr", WHISPER_TINY, "--llm", tiny_model, "--tts", tiny_cosyvoice3]
    with shared_server(*models, "--dtype", "float32", "--data-dir", cosy_data) as server:
        yield server


@pytest.fixture(scope="session")
def h3_data(tmp_path_factory):
    return tmp_path_factory.mktemp("h3-data")


@pytest.fixture(scope="session")
def h3(tiny_h3, h3_data):
    with shared_server(tiny_h3, "--dtype", "float32", "--data-dir", h3_data) as server:
        yield server


@pytest.fixture(scope="session")
def flux(tiny_pipeline):
    with shared_server(tiny_pipeline("flux"), "--dtype", "float32") as server:
        yield server
