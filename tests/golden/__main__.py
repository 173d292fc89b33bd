"""Record golden tensors with the upstream code, and write them or compare them with the committed ones."""

import argparse
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file

from tests.golden import inputs
from tests.support.paths import DATA, ROOT

# For each file: its module in `recorders/`, its inputs, and the largest difference that `--check` accepts.
# No bound is looser than that of a test which reads the file.
FILES = {
    "cosyvoice3/features": ("cosyvoice3_features", inputs.cosyvoice3_features, 1e-5),
    "cosyvoice3/golden": ("cosyvoice3_vocoder", inputs.cosyvoice3_vocoder, 1e-5),
    "minicpm_o/code2wav": ("minicpm_o_code2wav", inputs.minicpm_o_code2wav, 2e-5),
    "minicpm_o/duplex": ("minicpm_o_duplex", inputs.minicpm_o_duplex, 2e-3),
    "minicpm_o/senses": ("minicpm_o_thinker", inputs.minicpm_o_thinker, 2e-4),
    "minicpm_o/talker": ("minicpm_o_talker", inputs.minicpm_o_talker, 1e-5),
}


def record(name: str, sources: list[Path], folder: Path) -> Path:
    """Run a file's recorder with `folder` as its scratch space, and return the file that it wrote."""
    recorder, make_inputs, _ = FILES[name]
    arguments, result = folder / "inputs.pt", folder / "recorded.safetensors"
    torch.save(make_inputs(folder), arguments)
    command = [sys.executable, "-m", "tests.golden.recorders", recorder, arguments, result, *sources]
    if subprocess.run(command, cwd=ROOT).returncode:
        sys.exit(f"{name}: the recorder failed; tests/data/README.md lists what --source must provide")
    return result


def compare(name: str, recorded: Path, committed: Path) -> bool:
    """Print how two files differ, and return whether they agree. Integers and metadata must be equal."""
    actual, expected = load_file(recorded), load_file(committed)
    faults = [f"{key}: only in one file" for key in sorted(actual.keys() ^ expected.keys())]
    differences = {}
    for key in sorted(actual.keys() & expected.keys()):
        new, old = actual[key], expected[key]
        if (new.dtype, new.shape) != (old.dtype, old.shape):
            faults.append(f"{key}: {new.dtype} {list(new.shape)}, committed as {old.dtype} {list(old.shape)}")
            continue
        differences[key] = (new.double() - old.double()).abs().max().item()
        if not differences[key] <= (FILES[name][2] if old.is_floating_point() else 0):  # NaN fails too.
            faults.append(f"{key}: differs by {differences[key]:.2g}")
    with safe_open(recorded, "pt") as new_file, safe_open(committed, "pt") as old_file:
        if new_file.metadata() != old_file.metadata():
            faults.append("the metadata differs")
    largest = max(differences.values(), default=float("nan"))
    print(f"{name}: {'differs' if faults else 'agrees'}; the largest difference in {len(differences)} tensors", end=" ")
    print(f"is {largest:.2g}", *faults, sep="\n  ", flush=True)
    return not faults


def main() -> int:
    parser = argparse.ArgumentParser(prog="python -m tests.golden", description=__doc__)
    parser.add_argument("names", nargs="+", choices=FILES, metavar="NAME", help=", ".join(FILES))
    parser.add_argument(
        "--source",
        action="append",
        required=True,
        type=Path,
        metavar="DIR",
        help="an upstream checkout, or a folder of packages, to import from; may be repeated",
    )
    action = parser.add_mutually_exclusive_group()
    action.add_argument("--check", action="store_true", help="write nothing, and exit with 1 if a file differs")
    action.add_argument("--output", type=Path, default=DATA, metavar="DIR", help="default: tests/data")
    args = parser.parse_args()
    sources = [source.resolve() for source in args.source]
    for source in sources:
        if not source.is_dir() or source.is_relative_to(ROOT.resolve()):
            parser.error(f"--source {source} must be a folder outside this repository")

    all_agree = True
    for name in args.names:
        with tempfile.TemporaryDirectory() as folder:
            recorded = record(name, sources, Path(folder))
            target = args.output / f"{name}.safetensors"
            if args.check:
                all_agree &= compare(name, recorded, target)
            else:
                target.parent.mkdir(parents=True, exist_ok=True)
                print(f"wrote {shutil.copyfile(recorded, target)}", flush=True)
    return 0 if all_agree else 1


if __name__ == "__main__":
    sys.exit(main())
