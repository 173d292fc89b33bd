import subprocess
import sys

import pytest

from omnirt.platforms.discovery import load_platform
from omnirt.testing.contract import Contract
from omnirt.testing.reference import ReferencePlatform


class RunsAhead(ReferencePlatform):
    asynchronous = True


class TestContract(Contract):
    @pytest.fixture(params=["cpu", ReferencePlatform, RunsAhead])
    def platform(self, request):
        return load_platform("cpu") if request.param == "cpu" else request.param()


def test_contract_imports_nothing_of_the_server_or_media_stack():
    code = "import sys, omnirt.testing.contract; print(sorted({'av', 'starlette', 'zmq', 'soxr'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
