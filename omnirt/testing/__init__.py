"""The contract that every platform is held to, and the tiny models that it runs. It needs pytest and no server."""

import pytest


def explain_assertions() -> None:
    """Have the pytest that is running now show the values in a failed rule."""
    modules = ("input_rules", "resource_rules", "batch_rules", "op_parity", "driver", "rig")
    pytest.register_assert_rewrite(*(f"{__name__}.{module}" for module in modules))


explain_assertions()
