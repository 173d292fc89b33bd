"""These tests run vLLM itself. It takes long to start, so each file starts it once and ends by killing it."""

import os
from importlib.util import find_spec

import pytest


@pytest.fixture(scope="session", autouse=True)
def _vllm_is_installed():
    if find_spec("vllm") is None:
        refuse = pytest.fail if os.environ.get("OMNIRT_REQUIRE_VLLM") else pytest.skip
        refuse("vllm is not installed; .ci/vllm runs these tests")
