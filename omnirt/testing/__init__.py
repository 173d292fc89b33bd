"""The contract that every platform is held to, and the tiny models that it runs. It needs pytest and no server."""

import pytest

pytest.register_assert_rewrite(*(f"{__name__}.{rules}_rules" for rules in ("input", "resource", "batch")))
