"""Runs the suite under pytest, apart from any configuration that lies about, and gathers its results into rows."""

import contextlib
import io
import os
import sys
from dataclasses import dataclass, field
from pathlib import Path
from unittest.mock import patch

import pytest

from omnirt.device.platform import Platform
from omnirt.errors import ConfigError, EngineError
from omnirt.testing import explain_assertions

_SUITE = Path(__file__).with_name("suite.py")
_ROWS = {
    "Contract": "contract: the runner",
    "InputRules": "contract: input",
    "ResourceRules": "contract: resources",
    "BatchRules": "contract: batches",
    "SplitRules": "contract: ranks",
    "MeshRules": "contract: meshes",
}


@dataclass
class Row:
    name: str
    passed: int = 0
    failures: dict[str, str] = field(default_factory=dict)
    largest_error: float | None = None
    seconds: float = 0.0


class _Plugin:
    def __init__(self, platform: Platform, only: str, ranks: int | None) -> None:
        self.rows: dict[str, Row] = {}
        self._row_of: dict[str, Row] = {}
        self._platform, self._only = platform, only.lower().replace("_", " ")
        self._ranks = ranks
        self._progress = os.fdopen(os.dup(2), "w", buffering=1) if sys.stderr.isatty() else None

    @pytest.fixture(scope="session")
    def platform(self) -> Platform:
        return self._platform

    @pytest.fixture(scope="session")
    def ranks(self) -> int | None:
        return self._ranks

    def pytest_generate_tests(self, metafunc: pytest.Metafunc) -> None:
        from omnirt.cli.check.mesh import cases  # Not before pytest can rewrite the assertions that it imports.

        if "mesh_run" in metafunc.fixturenames:
            metafunc.parametrize("case", cases(self._ranks or 2))

    def pytest_configure(self) -> None:
        explain_assertions()

    def pytest_collection_modifyitems(self, items: list[pytest.Function]) -> None:
        one_card = self._platform.dedicated_memory and self._platform.device_count() < 2
        for item in items:
            over_ranks = "mesh_run" in item.fixturenames
            if (one_card and item.name.endswith("two_devices")) or (over_ranks and not self._ranks):
                continue
            owner, name = item.function.__qualname__.partition(".")[0], _words(item.originalname)
            title = _ROWS.get(owner) or (f"op: {name}" if owner == "OpParity" else name)
            if over_ranks:
                title = f"{self._ranks} ranks: {item.callspec.id}"
            if self._only in f"{title} {_words(item.name)}".lower():
                self._row_of[item.nodeid] = self.rows.setdefault(title, Row(title))
        items[:] = [item for item in items if item.nodeid in self._row_of]

    def pytest_runtest_logreport(self, report: pytest.TestReport) -> None:
        row = self._row_of[report.nodeid]
        row.seconds = round(row.seconds + report.duration, 3)
        if not report.passed:
            crash = getattr(report.longrepr, "reprcrash", None)
            cause = crash.message if crash else report.longreprtext
            if logged := report.caplog.strip():  # An exception in a stage became a failed request, and was logged.
                cause = f"{logged.splitlines()[-1]}; then {cause}"
            row.failures[_words(report.nodeid.rpartition("::")[2])] = " ".join(cause.split())[:300]
        elif report.when == "call":
            row.passed += 1
        elif report.when == "teardown" and not row.failures:
            for _, error in report.user_properties:
                assert isinstance(error, float)
                row.largest_error = max(row.largest_error or 0, error)
        if self._progress and report.when == "teardown":
            done = sum(each.passed + len(each.failures) for each in self.rows.values())
            print(f"{done}/{len(self._row_of)}", end="\r", file=self._progress, flush=True)


def _words(test_name: str) -> str:
    return test_name.removeprefix("test_").replace("_", " ")


def run_checks(platform: Platform, only: str, ranks: int | None = None) -> list[Row]:
    plugin, log = _Plugin(platform, only, ranks), io.StringIO()
    arguments = [str(_SUITE), "-c", os.devnull, "--rootdir", str(_SUITE.parent), "--noconftest", "--tb=short", "-q"]
    apart = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "PYTEST_ADDOPTS": "", "PYTEST_PLUGINS": ""}
    with patch.dict(os.environ, apart), contextlib.redirect_stdout(log):
        status = pytest.main([*arguments, "-p", "no:cacheprovider"], plugins=[plugin])
    if status == pytest.ExitCode.NO_TESTS_COLLECTED:
        raise ConfigError(f"no check's name contains {only!r}; try contract, op, collectives or 'end to end'")
    if status not in (pytest.ExitCode.OK, pytest.ExitCode.TESTS_FAILED):
        raise EngineError(f"the checks did not run to their end:\n{log.getvalue()}")
    return list(plugin.rows.values())
