import pytest

from omnirt.config.loader import load_deployment


@pytest.fixture
def load(tmp_path):
    """Loads `text` as deploy.yaml, beside an optional base.yaml that it inherits from."""

    def load(text, base=None, **flags):
        if base is not None:
            (tmp_path / "base.yaml").write_text(base)
            text = f"base_config: base.yaml\n{text}"
        (tmp_path / "deploy.yaml").write_bytes(text.encode() if isinstance(text, str) else text)
        return load_deployment(tmp_path / "deploy.yaml", **flags)

    return load
