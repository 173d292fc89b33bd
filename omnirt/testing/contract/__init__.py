"""The suite that every platform must pass. Subclass `Contract` in a test file, and give it a `platform` fixture:

class TestMyDevice(Contract):
    @pytest.fixture
    def platform(self):
        return MyPlatform()
"""

import inspect

import pytest
import torch

from omnirt.device.platform import Platform
from omnirt.runner.model_runner import ModelRunner, final_methods
from omnirt.testing.batch_rules import BatchRules
from omnirt.testing.contract.inputs import InputRules
from omnirt.testing.contract.resources import ResourceRules
from omnirt.testing.contract.tensor_parallel import SplitRules
from omnirt.testing.harness import Harness
from omnirt.testing.mesh_trials import MeshRules
from omnirt.testing.op_parity import OpParity


class Contract(InputRules, ResourceRules, BatchRules, SplitRules, MeshRules, OpParity):
    """All the checks. Each base class has those of one topic."""

    dtype: torch.dtype | None = None  # for the checks that compare tokens; by default float32, if the platform has it

    @pytest.fixture
    def harness(self, platform: Platform) -> Harness:
        return Harness(platform, self.dtype)

    def test_runner_inherits_the_rules(self, harness: Harness) -> None:
        runner = harness.decoder_stage().runner
        assert isinstance(runner, ModelRunner)
        replaced = [
            name for name, method in final_methods().items() if inspect.getattr_static(runner, name) is not method
        ]
        assert not replaced, f"the runner replaces {', '.join(replaced)}"
