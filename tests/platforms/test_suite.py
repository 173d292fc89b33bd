"""Tests of the contract itself: what `omnirt check` passes, and what it fails."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from omnirt.testing.emulation.registration import registered
from tests.serving import OMNIRT

ROOT = Path(__file__).parents[2]


def run(*arguments, **options):
    return subprocess.run([*OMNIRT, "check", *arguments], capture_output=True, text=True, **options)


@pytest.mark.parametrize(
    ("backend", "only", "rule", "cause"),
    [
        ("OverridesARule", "the runner", "runner inherits the rules", "Faster overrides ModelRunner.finish_step"),
        ("ReplacesARuleLater", "the runner", "runner inherits the rules", "the runner replaces abort"),
        ("SkipsAKvRelease", "way out", "every way out returns blocks slot and state[abort]", "(0, 1)"),
        ("InvertsAMask", "every dtype", "logits in every dtype match the reference alone and in a batch", "not close"),
        ("InvertsAMask", "paged", "kv write and paged attention[6-2-64]", "off by"),
        ("LosesItsSecondCard", "collectives", "collectives", "card 1 is off"),
    ],
)
def test_faulty_backend_fails_the_rule_that_it_breaks(backend, only, rule, cause):
    with registered("faulty", f"tests.platforms.faulty_backends:{backend}"):
        done = run("--device", "faulty", "--only", only, "--json", cwd=ROOT)
    report = json.loads(done.stdout)
    failures = {name: why for row in report["checks"] for name, why in row["failures"].items()}
    assert (done.returncode, report["passed"]) == (1, False)
    assert cause in failures[rule]


def test_same_attention_with_its_mask_the_right_way_passes():
    with registered("faulty", "tests.platforms.faulty_backends:KeepsTheMask"):
        done = run("--device", "faulty", "--only", "paged", cwd=ROOT)
    assert (done.returncode, done.stdout.splitlines()[-1]) == (0, "faulty: passed")
    assert "op: kv write and paged attention  ok" in done.stdout and "EMULATED" not in done.stdout


def test_example_backend_installs_and_passes_every_check(tmp_path):
    source = shutil.copytree(ROOT / "examples/backend", tmp_path / "source")
    assert sum(len(file.read_text().splitlines()) for file in source.iterdir() if file.is_file()) < 100
    install = [sys.executable, "-m", "pip", "install", "-q", "--no-deps", "--target", tmp_path / "site", source]
    subprocess.run(install, check=True)
    (tmp_path / "pytest.ini").write_text("[pytest]\naddopts = --no-such-option\n")
    done = run("--device", "abacus", "--json", cwd=tmp_path, env=os.environ | {"PYTHONPATH": str(tmp_path / "site")})
    report = json.loads(done.stdout)
    rows = {row["name"]: row for row in report["checks"]}
    assert (done.returncode, report["device"], report["emulated"], report["passed"]) == (0, "abacus", False, True)
    assert all(rows[name]["passed"] for name in ("contract: input", "op: moe", "collectives", "tiny model end to end"))
    assert 0 < rows["op: rms norm"]["largest_error"] < 1e-5 and report["versions"]["torch"]


@pytest.mark.parametrize(
    ("arguments", "line"),
    [
        (["--device", "cpu", "--emulate"], "error: --emulate needs --device cuda or npu\n"),
        (["--device", "cpu", "--only", "nothing such"], "error: no check's name contains 'nothing such'; try"),
    ],
)
def test_check_that_would_check_nothing_is_refused(arguments, line):
    done = run(*arguments)
    assert done.returncode == 1 and done.stderr.startswith(line)
