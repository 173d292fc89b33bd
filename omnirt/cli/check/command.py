"""Runs the checks on one platform and prints what came of them."""

import json
import sys
from contextlib import nullcontext
from dataclasses import asdict
from importlib.metadata import version
from platform import python_version
from typing import TYPE_CHECKING, Annotated

import typer

from omnirt.errors import ConfigError

if TYPE_CHECKING:
    from omnirt.cli.check.results import Row

_EMULATED = "EMULATED: no {} hardware was used. This tests omnirt's code, and says nothing of a device or its speed."


def check(
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, npu, or a platform that a package adds.")] = "auto",
    emulate: Annotated[bool, typer.Option("--emulate", help="Use a stand-in for cuda or npu, on the CPU.")] = False,
    only: Annotated[str, typer.Option(help="Run only the checks whose row or name contains this.")] = "",
    ranks: Annotated[
        int | None,
        typer.Option(min=2, help="Also check tensor parallel, USP and tiles on this many processes."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Test a device: the runner's contract, each op against the reference, and a tiny model end to end."""
    from omnirt.cli.check.results import run_checks
    from omnirt.platforms.discovery import load_platform
    from omnirt.testing.emulation.registration import STAND_INS, registered

    if emulate and device not in STAND_INS:
        raise ConfigError(f"--emulate needs --device {' or '.join(STAND_INS)}")
    with registered(device, STAND_INS[device], cards=ranks) if emulate else nullcontext():
        platform = load_platform(device)
        if ranks and platform.dedicated_memory and ranks > (count := platform.device_count()):
            raise ConfigError(f"--ranks {ranks} needs as many {platform.name} devices, and {count} can be seen")
        versions = {"python": python_version(), **{name: version(name) for name in ("omnirt", "torch", "transformers")}}
        versions |= platform.versions()
        if not as_json:
            print(_EMULATED.format(device) if emulate else platform.describe(platform.dtypes()[0]))
            print(", ".join(f"{name} {value}" for name, value in versions.items()), flush=True)
        rows = run_checks(platform, only, ranks)
    passed = not any(row.failures for row in rows)
    if as_json:
        summary = {"device": platform.name, "emulated": emulate, "passed": passed, "versions": versions}
        print(json.dumps(summary | {"checks": [asdict(row) for row in rows]}, indent=2))
    else:
        _print(rows)
        print(f"{platform.name}{' (emulated)' if emulate else ''}: {'passed' if passed else 'FAILED'}")
    sys.exit(not passed)


def _print(rows: "list[Row]") -> None:
    from rich.console import Console
    from rich.table import Column, Table

    numbers = [Column(title, justify="right") for title in ("Passed", "Largest error", "Seconds")]
    table = Table("Check", "Result", *numbers, box=None)
    for row in rows:
        error = "" if row.largest_error is None else f"{row.largest_error:.1e}"
        result = "[red]FAILED" if row.failures else "ok"
        table.add_row(row.name, result, f"{row.passed}/{row.passed + len(row.failures)}", error, f"{row.seconds:.1f}")
    Console().print(table)
    for row in rows:
        for name, cause in row.failures.items():
            print(f"FAILED {name}: {cause}")
