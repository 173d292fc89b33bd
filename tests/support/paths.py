"""Where the tests find their files."""

from pathlib import Path

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests/data"
SUPPORT = ROOT / "tests/support"
DOCS = ROOT / "docs"
SHARED = ROOT.parent / "shared"  # Other people's files. A test that needs one skips without it.
