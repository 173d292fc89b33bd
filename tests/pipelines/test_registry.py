import json
import pkgutil
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

from omnirt.config.loader import bundled
from omnirt.loader.checkpoint import Checkpoint
from omnirt.pipelines.asr import ASRSpec
from omnirt.pipelines.chat import ChatSpec
from omnirt.pipelines.diffusion import DiffusionSpec
from omnirt.pipelines.omni import OmniPipeline
from omnirt.pipelines.registry import all_families, find_family
from omnirt.pipelines.tts import TTSPipeline
from tests.support.paths import ROOT
from tests.support.server import OMNIRT, Server

INTERFACES = {"asr": ASRSpec, "llm": ChatSpec, "tts": TTSPipeline, "omni": OmniPipeline, "diffusion": DiffusionSpec}


def modules_imported_by(code):
    output = subprocess.check_output([sys.executable, "-c", f"{code}\nimport sys; print(*sys.modules)"], text=True)
    return set(output.splitlines()[-1].split())


def test_new_family_is_served_once_its_folder_is_added(tmp_path, monkeypatch):
    shutil.copytree(ROOT / "omnirt", tmp_path / "omnirt")
    shutil.copytree(Path(__file__).with_name("beep_family"), tmp_path / "omnirt/models/beep")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(tmp_path))
    subprocess.run([*OMNIRT, "tiny", "beep", "checkpoint"], check=True)
    with Server("./checkpoint") as server:
        assert len(server.say("Hello", "beep", "pcm")) == 2 * 240 * len("Hello")
        assert "3 requests at once" in server.log  # from the family's deploy file


def test_command_line_lists_the_tiny_families_without_torch():
    code = """
from typer.testing import CliRunner
from omnirt.cli.main import app
assert "minimax-h3" in CliRunner().invoke(app, ["tiny", "--help"]).output
"""
    assert not {"torch", "numpy", "huggingface_hub"} & modules_imported_by(code)


def test_only_the_family_of_the_checkpoint_is_imported(tiny_model):
    arguments = ["plan", str(tiny_model), "--device", "cpu"]
    code = f"from omnirt.cli.main import app; app({arguments}, standalone_mode=False)"
    paths = [name.split(".") for name in modules_imported_by(code) if name.startswith("omnirt.models.")]
    assert {path[2] for path in paths if len(path) > 3} - {"common"} == {"causal_lm"}


@pytest.mark.parametrize("family", all_families(), ids=lambda family: family.name)
def test_declaration_names_code_that_fits_its_role(family):
    assert issubclass(pkgutil.resolve_name(family.target), INTERFACES[family.role])
    assert all(callable(pkgutil.resolve_name(writer)) for writer in family.tiny.values())


@pytest.mark.parametrize(
    ("file", "content", "name"),
    [
        ("config.json", {"model_type": "whisper"}, "Whisper"),
        ("config.json", {"model_type": "mamba"}, None),
        ("config.json", {"model_type": ["whisper"]}, None),
        ("cosyvoice3.yaml", {}, "CosyVoice3"),
        ("voice.onnx.json", {}, "Piper voices"),
        ("model_index.json", {"_class_name": "MiniMaxH3Pipeline"}, "MiniMax-H3"),
        ("model_index.json", {"_class_name": "OtherPipeline"}, "Qwen-Image, Flux, Wan"),
    ],
)
def test_family_is_found_from_one_small_file(tmp_path, file, content, name):
    (tmp_path / file).write_text(json.dumps(content))
    family = find_family(Checkpoint(str(tmp_path)))
    assert (family and family.name) == name


@pytest.mark.parametrize("name", ["cosyvoice3", "minicpmo_4_5", "qwen3_omni_moe", "qwen3_omni_moe_thinker_only.yaml"])
def test_deploy_file_in_a_familys_folder_is_found_by_name(name):
    assert bundled(name).parents[1] == ROOT / "omnirt/models"
