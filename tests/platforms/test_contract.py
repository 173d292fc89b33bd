import subprocess
import sys

import pytest

from omnirt.errors import ConfigError
from omnirt.platforms.discovery import load_platform, platform_names
from omnirt.testing.contract import Contract
from omnirt.testing.reference import ReferencePlatform


class TestEveryPlatform(Contract):
    @pytest.fixture(params=[*platform_names(), "reference"])
    def platform(self, request):
        if request.param == "reference":
            return ReferencePlatform()
        try:
            return load_platform(request.param)
        except ConfigError as error:
            if request.param == "cpu":
                raise
            pytest.skip(str(error))


def test_contract_imports_nothing_of_the_server_or_media_stack():
    code = "import sys, omnirt.testing.contract; print(sorted({'av', 'starlette', 'zmq', 'soxr'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"


def test_platform_of_another_package_is_found_by_its_entry_point(tmp_path, monkeypatch):
    info = tmp_path / "vendor-1.0.dist-info"
    info.mkdir()
    (info / "METADATA").write_text("Name: vendor\nVersion: 1.0\n")
    (info / "entry_points.txt").write_text("[omnirt.platforms]\nacme = omnirt.testing.reference:ReferencePlatform\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert isinstance(load_platform("acme"), ReferencePlatform)
    assert load_platform("auto").name != "cpu"


def test_unknown_device_lists_the_known_ones():
    with pytest.raises(ConfigError, match=r"no platform named 'abacus'.*auto, cpu"):
        load_platform("abacus")
