"""Flags and deploy files take effect or are refused, and `plan` agrees with `serve`."""

import json
import shutil
from importlib.metadata import version

import pytest
from typer.testing import CliRunner

from omnirt.cli.main import app
from omnirt.config.loader import load_deployment
from omnirt.engine.planning.deployment import require_sources, resolve_deployment
from omnirt.engine.planning.memory import make_plan
from omnirt.engine.workers.executor import make_process_specs
from omnirt.errors import ConfigError
from omnirt.pipelines.builder import ModelSources, build_pipeline
from tests.support.paths import SHARED
from tests.support.server import LINDA, PIPER


def run(*arguments, **options):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False, **options)


def planned(tmp_path, text, *arguments):
    (file := tmp_path / "deploy.yaml").write_text(text)
    return json.loads(run("plan", "--device", "cuda", "--json", "--deploy-config", file, *arguments).stdout)


def test_version_flag_prints_the_package_version():
    assert run("--version").stdout == f"omnirt {version('omnirt')}\n"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["serve", "--llm", "./a", "--llm", "./b"], "--llm is given twice"),
        (["serve", "./a", "--api-key=sesame", "--api-key", "other"], "--api-key is given twice"),
        (["plan", "--deploy-config", "a", "--deploy-config", "b"], "--deploy-config is given twice"),
        (["plan", "--usp", "2", "--ulysses-degree", "4"], "--usp and --ulysses-degree set the same"),
        (["plan", "--async-chunk", "--no-async-chunk"], "--async-chunk and --no-async-chunk set the same"),
        (["bench", "--url", "a", "--url", "b"], "--url is given twice"),
        (["serve", "./a", "--api-key", ""], "--api-key is empty"),
        (["serve", "./a", "--host="], "--host is empty"),
        (["serve", "./a", "--allowed-local-media-path", ""], "--allowed-local-media-path is empty"),
        (["serve", "--max-session", "8"], "--max-sessions"),
    ],
)
def test_flag_that_would_be_dropped_is_refused(arguments, cause):
    result = run(*arguments)
    assert result.exit_code == 2 and cause in result.output and "sesame" not in result.output


def test_flag_may_be_repeated_with_the_same_value(tiny_model, tmp_path):
    resolved = planned(tmp_path, "", tiny_model, "--max-num-seqs", 3, "--max-num-seqs=3", "--json")
    assert resolved["stages"][0]["max_num_seqs"] == 3


def test_empty_key_in_the_environment_starts_no_open_server():
    with pytest.raises(ConfigError, match="OMNIRT_API_KEY is empty"):
        run("serve", "./a", "--allowed-host", "a", "--allowed-host", "b", env={"OMNIRT_API_KEY": ""})


@pytest.mark.parametrize(
    ("text", "flags", "cause"),
    [
        ("", ["--quantization", "fp8"], "flags: quantization: 'fp8' is not supported"),
        ("", ["--cfg-parallel-size", "2"], "the flag is for a model that generates images"),
        ("", ["--enable-cpu-offload", "--no-enable-layerwise-offload"], "are opposites"),
        ("", ["--stage-overrides", '{"0": {"max_num_seq": 1}}'], "--stage-overrides: .* did you mean max_num_seqs"),
        ("max_session: 8", ["--llm-engine", "vllm"], "did you mean max_sessions"),
        ("stages: [{stage_id: 0, kv_cache_dtype: fp8}]", [], "kv_cache_dtype: omnirt does not support"),
        ("pipeline: minicpmo_4_5", [], "is for minicpmo_4_5, and that is not how omnirt serves"),
    ],
)
def test_plan_refuses_unsupported_settings(tiny_model, tmp_path, text, flags, cause):
    with pytest.raises(ConfigError, match=cause):
        planned(tmp_path, text, tiny_model, *flags)


@pytest.mark.parametrize("base", ["base_config: starter.yaml", ""])
def test_plan_shows_the_models_that_serve_would_load(tmp_path, base):
    resolved = planned(tmp_path, f"{base}\ncascade: {{voice: {LINDA}}}")
    assert [stage["name"] for stage in resolved["memory_plan"]["stages"]] == ["asr", "llm", "tts"]
    assert (resolved["cascade"]["tts"], resolved["cascade"]["voice"]) == (PIPER, LINDA)


def test_printed_plan_loads_again(tiny_model, tmp_path):
    flags = ["--llm", tiny_model, "--tts", PIPER, "--quantization", "int8", "--tensor-parallel-size", 2]
    printed = run("plan", "--device", "cuda", *flags).stdout
    assert planned(tmp_path, printed)["memory_plan"] == planned(tmp_path, "", *flags)["memory_plan"]


@pytest.mark.parametrize("text", ["pipeline: other", "trust_remote_code: true", "connectors: {a: {}}"])
def test_file_for_another_model_is_shown_but_never_serves_the_starter(tmp_path, text):
    resolved = planned(tmp_path, f"{text}\nquantization: fp8")
    assert "memory_plan" not in resolved and resolved["refused"][0].startswith("quantization: 'fp8'")
    with pytest.raises(ConfigError, match="name the model to serve"):
        require_sources(*resolve_deployment(None, tmp_path / "deploy.yaml", "cpu", {}))


@pytest.mark.parametrize(("name", "model"), [("qwen3_omni_moe", "tiny_qwen3_omni"), ("cosyvoice3", "tiny_cosyvoice3")])
def test_sample_resolves_with_its_model(request, name, model):
    if not (file := SHARED / "deploy-samples" / f"{name}.yaml").exists():
        pytest.skip("../shared/deploy-samples is absent")
    deployment, sources = resolve_deployment(str(request.getfixturevalue(model)), file, "cuda", {})
    assert len(build_pipeline(sources).stages) == len(deployment.stages)


def test_qwen3_omni_without_a_talker_has_a_pipeline_of_its_own(tiny_qwen3_omni, tmp_path):
    config = shutil.copytree(tiny_qwen3_omni, tmp_path / "model") / "config.json"
    config.write_text(json.dumps(json.loads(config.read_text()) | {"enable_audio_output": False}))
    assert len(json.loads(run("plan", config.parent, "--device", "cuda", "--json").stdout)["stages"]) == 1
    text = "pipeline: qwen3_omni_moe_thinker_only"
    assert len(planned(tmp_path, text, config.parent)["stages"]) == 1
    with pytest.raises(ConfigError, match="that is not how omnirt serves"):
        planned(tmp_path, text, tiny_qwen3_omni)


def test_stages_that_share_a_process_cannot_differ_in_a_variable(tiny_model):
    def environments(second):
        overrides = {0: {"env": {"A": "1"}}, 1: second}
        deployment, sources = load_deployment(stage_overrides=overrides), ModelSources(llm=str(tiny_model), tts=PIPER)
        plan = make_plan(build_pipeline(sources), deployment, None)
        workers = [
            make_process_specs(worker, plan, deployment, sources, "cpu", None) for worker in plan.placement.workers
        ]
        return [spec.environment for (spec,) in workers]

    assert environments({"env": {"B": "2"}}) == [{"A": "1", "B": "2"}]
    assert environments({"env": {"A": "2"}, "devices": "1"}) == [{"A": "1"}, {"A": "2"}]
    with pytest.raises(ConfigError, match=r"stages\[1\].env.A: another stage on device 0"):
        environments({"env": {"A": "2"}})
