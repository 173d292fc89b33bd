"""Ray runs only inside namespaces of our own, with no route out: it would look for cloud metadata otherwise."""

import base64
import json
import os
import secrets
import subprocess
import sys

import pytest
from huggingface_hub.constants import HF_HOME

from tests.support.paths import ROOT
from tests.support.ray_cluster import ask
from tests.support.server import PIPER, Server

# Whatever is left in them ends with their first process.
NAMESPACES = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--fork", "--kill-child"]


@pytest.mark.timeout(600)
def test_two_node_cluster(tiny_model, tmp_path):
    try:
        link = [*NAMESPACES, "ip", "link", "add", "near", "type", "veth", "peer", "name", "far"]
        subprocess.run(link, check=True, capture_output=True, text=True)
    except (OSError, subprocess.CalledProcessError) as error:
        pytest.skip(f"no network namespace can be made here: {getattr(error, 'stderr', error)}")
    with Server("--llm", tiny_model, "--tts", PIPER) as local:
        text, samples = ask(local)
    (tmp_path / "ray_bootstrap_config.yaml").write_text("provider: {type: local}")
    environment = {
        "HOME": str(tmp_path),
        "HF_HOME": HF_HOME,
        "HF_HUB_OFFLINE": "1",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": secrets.token_hex(32),
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    }
    expected = {"model": str(tiny_model), "text": text, "samples": base64.b64encode(samples).decode()}
    inside = subprocess.run(
        [*NAMESPACES, sys.executable, "-m", "tests.support.ray_cluster"],
        input=json.dumps(expected),
        env=os.environ | environment,
        cwd=ROOT,
        capture_output=True,
        text=True,
    )
    assert inside.returncode == 0, inside.stdout + inside.stderr
