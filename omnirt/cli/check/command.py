"""The command line of `omnirt check`."""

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
    from omnirt.cli.check.runner import CheckResult

_EMULATED = "EMULATED: no {} hardware was used. This tests omnirt's code, not a real device or its speed."


def check(
    device: Annotated[str, typer.Option(help="auto, cpu, cuda, npu, or the name of a platform plugin.")] = "auto",
    emulate: Annotated[bool, typer.Option("--emulate", help="Emulate cuda or npu on the CPU.")] = False,
    only: Annotated[str, typer.Option(help="Run only the checks whose name contains this text.")] = "",
    ranks: Annotated[
        int | None,
        typer.Option(min=2, help="Also check tensor, sequence and VAE parallelism on this many processes."),
    ] = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print JSON.")] = False,
) -> None:
    """Test a device: run the backend contract, compare each op with the reference, and serve a tiny model."""
    from omnirt.cli.check.runner import run_checks
    from omnirt.platforms.discovery import load_platform
    from omnirt.testing.emulation.registration import EMULATED_PLATFORMS, registered

    if emulate and device not in EMULATED_PLATFORMS:
        raise ConfigError(f"--emulate needs --device {' or '.join(EMULATED_PLATFORMS)}")
    with registered(device, EMULATED_PLATFORMS[device], num_devices=ranks) if emulate else nullcontext():
        platform = load_platform(device)
        if ranks and platform.dedicated_memory and ranks > (count := platform.device_count()):
            raise ConfigError(f"--ranks {ranks} needs as many {platform.name} devices, and {count} can be seen")
        versions = {"python": python_version(), **{name: version(name) for name in ("omnirt", "torch", "transformers")}}
        versions |= platform.versions()
        if not as_json:
            print(_EMULATED.format(device) if emulate else platform.describe(platform.dtypes()[0]))
            print(", ".join(f"{name} {value}" for name, value in versions.items()), flush=True)
        results = run_checks(platform, only, ranks)
    passed = not any(result.failures for result in results)
    if as_json:
        summary = {"device": platform.name, "emulated": emulate, "passed": passed, "versions": versions}
        print(json.dumps(summary | {"checks": [asdict(result) for result in results]}, indent=2))
    else:
        _print_results(results)
        print(f"{platform.name}{' (emulated)' if emulate else ''}: {'passed' if passed else 'FAILED'}")
    sys.exit(not passed)


def _print_results(results: "list[CheckResult]") -> None:
    from rich.console import Console
    from rich.table import Column, Table

    numbers = [Column(title, justify="right") for title in ("Passed", "Largest error", "Seconds")]
    table = Table("Check", "Result", *numbers, box=None)
    for result in results:
        error = "" if result.largest_error is None else f"{result.largest_error:.1e}"
        status = "[red]FAILED" if result.failures else "ok"
        passed = f"{result.passed}/{result.passed + len(result.failures)}"
        table.add_row(result.name, status, passed, error, f"{result.seconds:.1f}")
    Console().print(table)
    for result in results:
        for name, cause in result.failures.items():
            print(f"FAILED {name}: {cause}")
