import json
import re
from pathlib import Path

import pytest
import yaml

from omnirt.config.loader import load_deployment
from omnirt.config.schema import Deployment, Limits, StageSettings
from omnirt.config.unhonoured import NO_EFFECT
from omnirt.errors import ConfigError

FULL = """\
dtype: half
when: 2020-01-02
duplex_session: {idle_ttl_s: null}
limits: {video_fps: 0.00001}
stages:
  - stage_id: 1
    engine_args: {odd: {1: [a, null]}}
    default_sampling_params: {stop: "no", detokenize: true}
platforms:
  cpu: {stray: 1, stages: [{stage_id: 1, devices: [2, 3]}]}
"""


def documented(heading):
    page = (Path(__file__).parents[2] / "docs/deploy.md").read_text()
    return re.findall(r"^\| (`.*?) \| (.*?) \|", page.split(f"## {heading}\n")[1].split("\n## ")[0], re.MULTILINE)


def test_documented_limits_equal_the_defaults():
    table = {
        key.strip("`"): float(value.removesuffix(" MiB").replace(",", "")) * (2**20 if "MiB" in value else 1)
        for key, value in documented("Limits")
    }
    assert table == Limits().model_dump()


def test_documented_keys_without_effect_equal_the_table():
    keys = {key for cell, _ in documented("What is not honoured") for key in re.findall(r"`(\w+)`", cell)}
    assert keys == set(NO_EFFECT)


def test_deployment_survives_json(load):
    deployment = load(FULL, every_stage={"max_num_seqs": 3})
    copy = Deployment.model_validate_json(deployment.model_dump_json())
    assert (copy, copy.unhonoured) == (deployment, deployment.unhonoured)
    assert (copy.stage(5).max_num_seqs, copy.stage(5).dtype, copy.duplex_session.idle_ttl_s) == (3, "float16", None)


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
def test_resolved_deployment_loads_again_to_the_same(load, dump):
    deployment = load(FULL, every_stage={"tensor_parallel_size": 2})
    assert load(dump(deployment.resolved())) == deployment
    again = load(dump(deployment.resolved(3)))
    assert (again.resolved(), again.unhonoured) == (deployment.resolved(3), deployment.unhonoured)


def test_resolved_shows_every_stage_and_the_keys_without_effect(load):
    resolved = load(FULL).resolved(3)
    assert [(each["stage_id"], each["devices"]) for each in resolved["stages"]] == [(0, "0"), (1, "2,3"), (2, "0")]
    assert (resolved["when"], resolved["stages"][1]["odd"]) == ("2020-01-02", {"1": ["a", None]})
    assert resolved["stages"][1]["default_sampling_params"] == {"stop": ["no"], "detokenize": True}


def test_deployment_built_in_python_inherits_like_a_file():
    deployment = Deployment(dtype="fp32", stages=[StageSettings(stage_id=0, max_num_seqs=2)])
    assert (deployment.stage(0).dtype, deployment.stage(0).max_num_seqs) == ("float32", 2)


def test_stage_that_the_pipeline_lacks_is_refused():
    deployment = load_deployment(stage_overrides='{"2": {}}', every_stage={"max_num_seqs": 1})
    deployment.check_stages(3)
    with pytest.raises(ConfigError, match=r"stage_id 2 .* stages 0 to 1"):
        deployment.check_stages(2)


def test_values_that_ask_for_nothing_are_not_named(load):
    text = """{pipeline: cascade, session_mode: turn, trust_remote_code: false, stages: [
        {stage_id: 0, devices: 0, num_replicas: 1, enforce_eager: true, gpu_memory_utilization: 0.5, env: {A: b}}]}"""
    assert load(text).unhonoured == []


def test_each_key_without_effect_is_named_once_where_it_is_set(load):
    text = "trust_remote_code: true\nstages: [{stage_id: 0}, {stage_id: 4, enforce_eager: false, quantization: fp8}]"
    assert load(text, every_stage={"cfg_parallel_size": 2}).unhonoured == [
        "trust_remote_code: a checkpoint's Python is never run",
        "stage_defaults.cfg_parallel_size: guidance branches run in turn; ulysses_degree spreads each over ranks",
        "stages[4].quantization: weights are quantized only to int8",
    ]


@pytest.mark.parametrize(
    ("text", "path", "hint"),
    [
        ("colour: red", "colour", ""),
        ("base-config: a", "base-config", "; did you mean base_config?"),
        ("max_num_seqs: 4", "max_num_seqs", "; it belongs under stages or stage_defaults"),
        ("limits: {max_media_item: 1}", "limits.max_media_item", "; did you mean max_media_items?"),
        ("stages: [{stage_id: 1, max_num_seq: 1}]", "stages[1].max_num_seq", "; did you mean max_num_seqs?"),
        ("stages: [{stage_id: 1, engine_args: {skip_mm_profiling: true}}]", "stages[1].skip_mm_profiling", ""),
        ("stages: [{stage_id: 0, default_sampling_params: {n: 2}}]", "stages[0].default_sampling_params.n", ""),
        ("stages: [{stage_id: 0, limit_mm_per_prompt: {smell: 2}}]", "stages[0].limit_mm_per_prompt.smell", ""),
        ("platforms: {cpu: {stage: []}}", "platforms.cpu.stage", "; did you mean stages?"),
    ],
)
def test_unknown_key_is_named_with_its_path(load, text, path, hint):
    assert load(text).unhonoured == [f"{path}: not a setting of omnirt{hint}"]
