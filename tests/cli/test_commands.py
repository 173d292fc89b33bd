import json
import os
import socket
import subprocess
import sys

import psutil
import pytest
from typer.testing import CliRunner

from omnirt.cli.main import app, main
from omnirt.cli.tiny import tiny
from omnirt.config.loader import load_deployment
from omnirt.errors import ConfigError
from tests.support.paths import SHARED
from tests.support.server import OMNIRT, PIPER, SMOLLM, WHISPER


def plan(*arguments):
    result = CliRunner().invoke(app, ["plan", *map(str, arguments)], catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return json.loads(result.stdout) if "--json" in arguments else result.stdout


def test_help_and_the_early_worker_start_import_no_torch():
    start = "from omnirt.engine.workers.process import prespawn_worker"
    code = f"import sys, omnirt.cli.main; {start}; print('torch' in sys.modules)"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "False\n"


def test_plan_resolves_a_sample_for_a_device_that_is_not_here():
    if not (samples := SHARED / "deploy-samples").is_dir():
        pytest.skip("../shared/deploy-samples is absent")
    overlay = plan("--deploy-config", samples / "minicpmo_4_5_3gpu_stage1_replicas.yaml", "--device", "cuda", "--json")
    assert (overlay["duplex_session"]["max_sessions"], overlay["stages"][1]["devices"]) == (4, "1,2")
    assert overlay["stages"][1]["kv_cache_memory_bytes"] is None and "memory_plan" not in overlay
    assert overlay["stages"][1]["num_replicas"] == 2
    assert overlay["unhonoured"] and not any("num_replicas" in line for line in overlay["unhonoured"])
    assert (
        plan("--deploy-config", samples / "qwen3_omni_moe.yaml", "--device", "npu", "--json")["stages"][0]["devices"]
        == "0,1"
    )


def test_plan_is_a_deploy_file_with_the_flags_applied(tiny_model, tmp_path):
    text = plan(tiny_model, "--max-num-seqs", 3, "--dtype", "fp32", "--no-enable-prefix-caching", "--device", "npu")
    assert "# memory plan: " in text
    (path := tmp_path / "deploy.yaml").write_text(text)
    stage = load_deployment(path).stage(0)
    assert (stage.max_num_seqs, stage.dtype, stage.enable_prefix_caching) == (3, "float32", False)


def test_plan_with_nothing_cached_reads_sizes_from_the_hub_and_downloads_no_weights(tmp_path):
    flags = ["--llm", SMOLLM, "--tts", PIPER, "--device", "npu", "--json"]
    cold = subprocess.check_output([*OMNIRT, "plan", *flags], env=os.environ | {"HF_HUB_CACHE": str(tmp_path)})
    assert json.loads(cold)["memory_plan"]["stages"][0]["weight_bytes"] == 2 * (134_515_008 + 49152 * 576)
    assert {path.suffix for path in tmp_path.glob("*/snapshots/*/**/*.*")} == {".json"}


def test_bare_plan_is_the_starter_cascade():
    stages = plan("--json", "--device", "cpu")["memory_plan"]["stages"]
    assert [(stage["name"], stage["max_num_seqs"]) for stage in stages] == [("asr", 8), ("llm", 8), ("tts", 8)]


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["./nowhere"], "the model folder ./nowhere does not exist"),
        (["--llm", WHISPER], "belongs under --asr"),
        ([SMOLLM, "--llm", SMOLLM], "leave one out"),
        ([SMOLLM, "--voice", "alloy"], "add --tts"),
        ([SMOLLM, "--stage-overrides", '{"2": {"max_num_seqs": 1}}'], "only stage 0"),
        ([SMOLLM, "--dtype", "int3"], "dtype"),
        ([SMOLLM, "--max-num-seqs", str(10**9)], "is free"),
        (["--device", "abacus"], "no platform named"),
    ],
)
def test_serve_refuses_in_one_line_before_loading(monkeypatch, arguments, cause):
    monkeypatch.setattr("sys.argv", ["omnirt", "serve", "--port", "0", *arguments])
    children = set(psutil.Process().children())
    with pytest.raises(SystemExit, match=f"^error: .*{cause}"):
        main()
    assert set(psutil.Process().children()) <= children


def test_port_in_use_is_refused_before_loading(monkeypatch):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        monkeypatch.setattr("sys.argv", ["omnirt", "serve", "--port", str(taken.getsockname()[1])])
        with pytest.raises(SystemExit, match="already in use; choose another"):
            main()


@pytest.mark.parametrize(
    ("workload", "figure"), [("text", "first_token"), ("voice", "first_audio"), ("speech", "underrun")]
)
def test_bench_measures_our_own_server(cascade, workload, figure):
    sizes = ["--requests", "2", "--prompt-tokens", "6", *([] if workload == "speech" else ["--max-tokens", "6"])]
    result = CliRunner().invoke(app, ["bench", "--url", cascade.url, "--workload", workload, "--json", *sizes])
    assert result.exit_code == 0, result.output
    assert [value for name, value in json.loads(result.stdout).items() if figure in name and value is not None]


@pytest.mark.parametrize("family", ["qwen3-omni", "cosyvoice3"])
def test_tiny_writes_a_checkpoint_by_its_seed_and_overwrites_nothing(family, tmp_path, request):
    tiny(family, tmp_path, seed=1)
    seeded_with_0 = request.getfixturevalue(f"tiny_{family.replace('-', '_')}")
    for path in (path for path in seeded_with_0.rglob("*") if path.is_file()):
        weights = path.suffix in (".safetensors", ".pt", ".onnx")
        assert ((tmp_path / path.relative_to(seeded_with_0)).read_bytes() != path.read_bytes()) == weights
    with pytest.raises(ConfigError, match="is not empty"):
        tiny(family, tmp_path)
    with pytest.raises(ConfigError, match=r"cannot write to .*: Not a directory"):
        tiny(family, next(tmp_path.glob("*.*")))
