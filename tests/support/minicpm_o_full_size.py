"""A checkpoint with the published MiniCPM-o's config and weight shapes, but no weight data."""

import shutil

import pytest

from omnirt.loader.checkpoint import Checkpoint
from tests.support.paths import DATA, SHARED
from tests.support.sparse_checkpoints import listed_shapes, write_sparse_safetensors

CONFIG = SHARED / "models/minicpm-o-4.5/config.reconstructed.json"
SHAPES = listed_shapes(DATA / "minicpm_o/keys.model.tsv")


def copy_without_weights(folder, tiny):
    shutil.copytree(tiny, folder, ignore=shutil.ignore_patterns("*.safetensors*"), dirs_exist_ok=True)
    return folder


def real_size(folder, tiny, shapes=SHAPES):
    if not CONFIG.exists():
        pytest.skip(f"the config is not at {CONFIG}")
    shutil.copy(CONFIG, copy_without_weights(folder, tiny) / "config.json")
    write_sparse_safetensors(folder / "model.safetensors", shapes)
    return Checkpoint(str(folder))
