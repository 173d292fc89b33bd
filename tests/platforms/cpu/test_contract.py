import subprocess
import sys

import pytest

from omnirt.platforms.discovery import load_platform
from omnirt.testing.batch_rules import BatchRules
from omnirt.testing.contract import Contract
from omnirt.testing.contract.inputs import InputRules
from omnirt.testing.contract.resources import ResourceRules
from omnirt.testing.contract.tensor_parallel import SplitRules
from omnirt.testing.harness import Harness
from omnirt.testing.mesh_trials import MeshRules
from omnirt.testing.reference import ReferencePlatform


class Asynchronous(ReferencePlatform):
    asynchronous = True


class TestContract(Contract):
    @pytest.fixture
    def platform(self):
        return load_platform("cpu")


class TestRunnerOnReferenceOps(InputRules, ResourceRules, BatchRules, SplitRules, MeshRules):
    """The runner's checks with another block size, with and without overlap scheduling.

    The op checks would compare the reference with itself; tests/kernels/test_reference.py covers those ops.
    """

    @pytest.fixture(params=[ReferencePlatform, Asynchronous])
    def harness(self, request):
        return Harness(request.param())


def test_contract_imports_nothing_of_the_server_or_media_stack():
    code = "import sys, omnirt.testing.contract; print(sorted({'av', 'starlette', 'zmq', 'soxr'} & set(sys.modules)))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[]"
