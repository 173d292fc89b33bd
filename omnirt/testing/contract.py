"""The contract. Subclass it in a test file, and give it a `platform` fixture:

class TestMyDevice(Contract):
    @pytest.fixture
    def platform(self):
        return MyPlatform()
"""

import inspect

import pytest
import torch

from omnirt.device.platform import Platform
from omnirt.runner.model_runner import ModelRunner, rules
from omnirt.testing.batch_rules import BatchRules
from omnirt.testing.input_rules import InputRules
from omnirt.testing.mesh_rules import MeshRules
from omnirt.testing.op_parity import OpParity
from omnirt.testing.resource_rules import ResourceRules
from omnirt.testing.rig import Rig
from omnirt.testing.split_rules import SplitRules


class Contract(InputRules, ResourceRules, BatchRules, SplitRules, MeshRules, OpParity):
    dtype: torch.dtype | None = None  # of the rules that compare tokens; by default float32, if the platform has it

    @pytest.fixture
    def rig(self, platform: Platform) -> Rig:
        return Rig(platform, self.dtype)

    def test_runner_inherits_the_rules(self, rig: Rig) -> None:
        runner = rig.actor().runner
        assert isinstance(runner, ModelRunner)
        replaced = [name for name, rule in rules().items() if inspect.getattr_static(runner, name) is not rule]
        assert not replaced, f"the runner replaces {', '.join(replaced)}"
