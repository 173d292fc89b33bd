"""Full-size checkpoints that take no disk space, and a platform that loads them without reading them."""

import csv
import itertools
import json
import math
import re
from contextlib import contextmanager
from unittest import mock

import torch
from safetensors import safe_open

from omnirt.device.platform import Platform
from omnirt.loader.weights import StoredWeights
from omnirt.runner.model_runner import ModelRunner

_RANGE = re.compile(r"\{(\d+)\.\.(\d+)\}")


class MetaPlatform(Platform):
    name = "meta"
    device = torch.device("meta")

    def device_count(self):
        return 1

    def memory(self):
        return 2**40, 2**40

    def dtypes(self):
        return [torch.bfloat16, torch.float32]

    def runner_class(self):
        return ModelRunner


def listed_shapes(path, file=None):
    """Read weight shapes from a table whose keys hold inclusive ranges, such as `layers.{0..23}`."""
    shapes = {}
    for row in csv.DictReader(path.read_text().splitlines(), delimiter="\t"):
        if row.get("file") == file:
            ranges = [range(int(first), int(last) + 1) for first, last in _RANGE.findall(row["key"])]
            for numbers in itertools.product(*ranges):
                shapes[_RANGE.sub("{}", row["key"]).format(*numbers)] = [int(n) for n in row["shape"].split("x")]
    return shapes


def write_sparse_safetensors(path, shapes):
    """Write bfloat16 tensors of these shapes as a sparse file."""
    header, end = {}, 0
    for name, shape in shapes.items():
        header[name] = {"dtype": "BF16", "shape": shape, "data_offsets": [end, end := end + 2 * math.prod(shape)]}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.truncate(8 + len(text) + end)


def write_meta_state_dict(path, shapes):
    torch.save({name: torch.empty(shape, device="meta") for name, shape in shapes.items()}, path)


class _Header:
    """A safetensors file whose tensors are on the meta device. Even an unused view of a hollow file reads ahead."""

    def __init__(self, path, framework):
        self._file = safe_open(path, framework)
        self.keys = self._file.keys

    def get_tensor(self, name):
        return torch.empty(self._file.get_slice(name).get_shape(), dtype=torch.bfloat16, device="meta")


@contextmanager
def weights_read():
    """Collect the names of the weights that are read inside the block."""
    names, stored = set(), StoredWeights.stored

    def noting(self, name, *shape):
        names.add(name)
        return stored(self, name, *shape)

    with mock.patch.object(StoredWeights, "stored", noting), mock.patch("omnirt.loader.weights.safe_open", _Header):
        yield names
