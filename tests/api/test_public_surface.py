"""What the docs promise to keep is what the code does not call private."""

import dataclasses
import inspect
import re

import omnirt
from omnirt import AsyncOmni, Omni, backend
from tests.support.paths import DOCS

PYTHON, PLATFORMS = ((DOCS / f"reference/{page}.md").read_text() for page in ("python", "platforms"))


def named(text):
    return set(re.findall(r"`(\w+)[`(]", text))


def members(owner):
    return {name for name in (*vars(owner), *inspect.get_annotations(owner)) if not name.startswith("_")}


def parameters(function):
    return [name for name in inspect.signature(function).parameters if name != "self"]


def test_exported_names_are_the_documented_types():
    documented = {name for name in named(PYTHON) if re.fullmatch("([A-Z][a-z]+)+", name)} - {"None", "ValueError"}
    assert documented == set(omnirt.__all__)
    assert all(isinstance(getattr(module, name), type) for module in (omnirt, backend) for name in module.__all__)


def test_methods_and_their_parameters_are_the_documented_ones():
    calls = {
        name: re.findall(r"(?:^|, )\**(\w+)", given) for name, given in re.findall(r"\n\| `(\w+)\((.*?)\)`", PYTHON)
    }
    assert members(Omni) - {"close"} == members(AsyncOmni) == set(calls)
    for owner in (Omni, AsyncOmni):
        assert {name: parameters(getattr(owner, name)) for name in calls} == calls
        assert parameters(owner) == re.findall(r"(?:^|,\s)(\w+)", re.search(r"`Omni\((.*?)\)`", PYTHON, re.DOTALL)[1])


def test_every_field_of_a_result_is_documented():
    for result in filter(dataclasses.is_dataclass, (getattr(omnirt, name) for name in omnirt.__all__)):
        assert members(result) <= named(re.search(rf"\n\| `{result.__name__}` \|.*", PYTHON)[0])


def test_every_member_of_a_platform_is_documented_or_said_to_be_our_own():
    own = named(backend.Platform.__doc__) - {"ConfigError"}
    assert members(backend.Platform) - named(PLATFORMS) == own
    assert members(backend.TorchCollectives) <= named(PLATFORMS)
