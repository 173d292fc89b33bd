"""The contract. Subclass it in a test file, and give it a `platform` fixture:

class TestMyDevice(Contract):
    @pytest.fixture
    def platform(self):
        return MyPlatform()
"""

import pytest

from omnirt.platforms.base import Platform
from omnirt.runtime.runner import ModelRunner
from omnirt.testing.batch_rules import BatchRules
from omnirt.testing.input_rules import InputRules
from omnirt.testing.resource_rules import ResourceRules
from omnirt.testing.rig import Rig


class Contract(InputRules, ResourceRules, BatchRules):
    @pytest.fixture
    def rig(self, platform: Platform) -> Rig:
        return Rig(platform)

    @pytest.mark.parametrize("rule", ["update", "abort", "start_step", "finish_step", "_consume", "_finish"])
    def test_runner_inherits_the_rules_and_cannot_override_them(self, platform: Platform, rule: str) -> None:
        runner = platform.runner_class()
        assert issubclass(runner, ModelRunner)
        with pytest.raises(TypeError, match=f"overrides ModelRunner.{rule}"):
            type("Faster", (runner,), {rule: lambda *arguments: None})
