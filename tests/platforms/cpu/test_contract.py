import subprocess
import sys

import pytest

from omnirt.platforms.discovery import load_platform
from omnirt.testing.contract import Contract
from omnirt.testing.contract.batching import BatchChecks
from omnirt.testing.contract.inputs import InputChecks
from omnirt.testing.contract.mesh import MeshChecks
from omnirt.testing.contract.resources import ResourceChecks
from omnirt.testing.contract.tensor_parallel import TensorParallelChecks
from omnirt.testing.harness import Harness
from omnirt.testing.reference import ReferencePlatform


class Asynchronous(ReferencePlatform):
    asynchronous = True


class TestContract(Contract):
    @pytest.fixture
    def platform(self):
        return load_platform("cpu")


class TestRunnerOnReferenceOps(InputChecks, ResourceChecks, BatchChecks, TensorParallelChecks, MeshChecks):
    """The runner's checks with another block size, with and without overlap scheduling.

    The op checks would compare the reference with itself; tests/kernels/test_reference.py covers those ops.
    """

    @pytest.fixture(params=[ReferencePlatform, Asynchronous])
    def harness(self, request):
        return Harness(request.param())


def test_contract_imports_nothing_of_the_server_or_media_stack():
    code = "import sys, omnirt.testing.contract; print(sorted({'av', 'starlette', 'zmq', 'soxr'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
