"""Tools for testing a platform. They need pytest, and no server.

Start at `contract/`, the suite that every platform must pass. `harness.py` builds the small stages that it runs, and
`emulation/` emulates CUDA and Ascend hardware.
"""

import pytest


def explain_assertions() -> None:
    """Make the running pytest show the values in the contract's failed assertions."""
    pytest.register_assert_rewrite(*(f"{__name__}.{module}" for module in ("contract", "driver", "harness")))


explain_assertions()
