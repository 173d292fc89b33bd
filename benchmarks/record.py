"""The JSON file of a run: the hardware, each row's versions and figures, and the verdicts on them."""

import json
import os
import platform
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import asdict
from datetime import UTC, datetime
from importlib.metadata import version
from pathlib import Path
from typing import Any

import psutil

from benchmarks.peers import OURS
from benchmarks.table import figure_text
from benchmarks.targets import Verdict, judge


class Record:
    def __init__(self, file: Path, hardware: dict[str, Any], rows: dict[str, Any]) -> None:
        self.file, self.hardware, self.rows = file, hardware, rows

    @classmethod
    def read(cls, file: Path) -> "Record":
        try:
            saved = json.loads(file.read_bytes())
            record = cls(file, saved["hardware"], saved["rows"])
            record.verdicts()
        except (OSError, ValueError, LookupError, TypeError) as error:
            raise SystemExit(f"{file} cannot be read as a run's figures: {error!r}") from None
        return record

    def add(self, row: str, figures: Mapping[str, Any], versions: Mapping[str, str]) -> None:
        """Saves at once, so that a later row's failure loses nothing."""
        self.rows[row] = {"date": f"{datetime.now(UTC):%Y-%m-%d %H:%M}", "versions": versions, "figures": figures}
        self.save()

    def save(self) -> None:
        whole = {"hardware": self.hardware, "verdicts": [*map(asdict, self.verdicts())], "rows": self.rows}
        self.file.parent.mkdir(parents=True, exist_ok=True)
        self.file.write_text(json.dumps(whole, indent=1) + "\n")

    def verdicts(self) -> list[Verdict]:
        return judge(self.rows)

    def machine(self) -> str:
        return "{cores} cores of {processor} with {instructions}, {memory_gib} GiB".format_map(self.hardware)

    def markdown(self) -> str:
        lines = ["| Measure | omnirt | Compared with | Ratio | Target | Met |", "|---|---:|---|---:|---|---|"]
        for verdict in self.verdicts():
            others = (f"{figure_text(figure)} for {side}" for side, figure in verdict.sides.items() if side != OURS)
            cells = (
                f"{verdict.measure}, {verdict.unit}",
                figure_text(verdict.sides[OURS]),
                "; ".join(others),
                "" if verdict.ratio is None else f"{verdict.ratio:.3g}",
                verdict.target,
                {True: "yes", False: "no", None: ""}[verdict.met],
            )
            lines.append(f"| {' | '.join(cells)} |")
        versions = dict.fromkeys(" ".join(named) for row in self.rows.values() for named in row["versions"].items())
        return "\n".join([*lines, "", f"{self.machine()}; {'; '.join(versions)}."])


def hardware() -> dict[str, Any]:
    first = Path("/proc/cpuinfo").read_text().partition("\n\n")[0]
    told = {key.strip(): value.strip() for key, _, value in (line.partition(":") for line in first.splitlines())}
    sets = {"amx_bf16": "AMX", "avx512_bf16": "AVX-512 BF16", "avx512f": "AVX-512", "avx2": "AVX2"}
    return {
        "processor": told.get("model name", platform.machine()),
        "family_and_model": [told.get("cpu family"), told.get("model")],
        "instructions": next((sets[flag] for flag in sets if flag in told.get("flags", "").split()), "no AVX2"),
        "cores": len(os.sched_getaffinity(0)),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
    }


def own_versions() -> dict[str, str]:
    versions = {name: version(name) for name in (OURS, "torch", "transformers", "onnxruntime")}
    with suppress(OSError, subprocess.CalledProcessError):  # Not every copy is a clone.
        commit = subprocess.check_output(["git", "-C", Path(__file__).parent, "describe", "--always"], text=True)
        versions[OURS] += f" at {commit.strip()}"
    return versions | {"Python": platform.python_version()}
