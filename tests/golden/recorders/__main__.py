"""The recording process: `python -m tests.golden.recorders RECORDER INPUTS OUTPUT SOURCE...`."""

import sys
from importlib import import_module

import torch
from safetensors.torch import save_file


def main(recorder, inputs, output, *sources):
    sys.modules["omnirt"] = None  # Importing it raises.
    sys.path[:0] = sources
    record = import_module(f"tests.golden.recorders.{recorder}").record
    with torch.no_grad():
        results = record(**torch.load(inputs, weights_only=False))
    tensors, metadata = results if isinstance(results, tuple) else (results, None)
    save_file({name: tensor.contiguous().clone() for name, tensor in tensors.items()}, output, metadata)


if __name__ == "__main__":
    main(*sys.argv[1:])
