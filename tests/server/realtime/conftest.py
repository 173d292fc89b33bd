from functools import cache

import pytest

from tests.support.realtime_client import wait_for_sessions


@pytest.fixture(scope="session")
def voice(cascade):
    """A text as 24 kHz PCM."""
    return cache(lambda text: cascade.say(text, response_format="pcm"))


@pytest.fixture
def server(cascade):
    yield cascade
    wait_for_sessions(cascade)
