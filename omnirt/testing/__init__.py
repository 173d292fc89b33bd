"""The contract that every platform is held to, and the tiny models that it runs. It needs pytest and no server."""

import pytest

pytest.register_assert_rewrite(
    *(f"{__name__}.{name}" for name in ("input_rules", "resource_rules", "batch_rules", "op_parity"))
)
