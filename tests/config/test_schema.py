import json
import re

import pytest
import yaml

from omnirt.compat import vllm_omni
from omnirt.config.schema import Deployment, Limits, StageSettings
from omnirt.errors import ConfigError
from tests.support.paths import ROOT

BOTH = ("unknown", "unsupported")
FULL = """\
dtype: half
x-when: 2020-01-02
duplex_session: {idle_ttl_s: null}
limits: {video_fps: 0.00001}
stages:
  - stage_id: 1
    engine_args: {compilation_config: {1: [a, null]}}
    default_sampling_params: {stop: "no", detokenize: true}
platforms:
  cpu: {model_runner: v1, stages: [{stage_id: 1, devices: [2, 3]}]}
"""


def documented(heading):
    page = (ROOT / "docs/reference/deploy.md").read_text()
    return re.findall(r"^\| (`.*?) \| (.*?) \|", page.split(f"## {heading}\n")[1].split("\n## ")[0], re.MULTILINE)


def test_documented_limits_equal_the_defaults():
    table = {
        key.strip("`"): float(value.removesuffix(" MiB").replace(",", "")) * (2**20 if "MiB" in value else 1)
        for key, value in documented("Limits")
    }
    assert table == Limits().model_dump()


def test_documented_ignored_keys_equal_the_table():
    keys = {key for cell, _ in documented("Keys without effect") for key in re.findall(r"`(\w+)`", cell)}
    accepted = {**vllm_omni.DEPLOYMENT_KEYS, **vllm_omni.STAGE_KEYS, **vllm_omni.SESSION_KEYS}
    assert keys == {name for name, key in accepted.items() if key.harmless}


def test_deployment_survives_json(load):
    deployment = load(FULL, every_stage={"max_num_seqs": 3})
    copy = Deployment.model_validate_json(deployment.model_dump_json())
    assert (copy, copy.ignored_keys) == (deployment, deployment.ignored_keys)
    assert (copy.stage(5).max_num_seqs, copy.stage(5).dtype, copy.duplex_session.idle_ttl_s) == (3, "float16", None)


@pytest.mark.parametrize("dump", [json.dumps, yaml.safe_dump])
def test_resolved_deployment_loads_again_to_the_same(load, dump):
    deployment = load(FULL, every_stage={"tensor_parallel_size": 2})
    assert load(dump(deployment.resolved())) == deployment
    again = load(dump(deployment.resolved(3)))
    assert (again.resolved(), again.ignored_keys) == (deployment.resolved(3), deployment.ignored_keys)


def test_resolved_shows_every_stage_and_the_ignored_keys(load):
    resolved = load(FULL).resolved(3)
    assert [(each["stage_id"], each["devices"]) for each in resolved["stages"]] == [(0, "0"), (1, "2,3"), (2, "0")]
    assert (resolved["x-when"], resolved["stages"][1]["compilation_config"]) == ("2020-01-02", {"1": ["a", None]})
    assert resolved["stages"][1]["default_sampling_params"] == {"stop": ["no"], "detokenize": True}


def test_deployment_built_in_python_inherits_like_a_file():
    deployment = Deployment(dtype="fp32", stages=[StageSettings(stage_id=0, max_num_seqs=2)])
    assert (deployment.stage(0).dtype, deployment.stage(0).max_num_seqs) == ("float32", 2)


@pytest.mark.parametrize(
    ("text", "paths"),
    [
        ("active_stream_window: -1", ["active_stream_window"]),
        ("trust_remote_code: maybe", ["trust_remote_code"]),
        ("duplex_session: {warmup_frames: many}", ["duplex_session.warmup_frames"]),
        ("connectors: 5", ["connectors"]),
        ("connectors: {a: {extra: {codec_chunk_frames: 0}}}", ["connectors"]),
        ("stages: [{stage_id: 1, input_connectors: {from_stage_0: undefined}}]", ["stages[1].input_connectors"]),
        (
            "connectors: {a: {}}\nstages: [{stage_id: 0, async_chunk: false, output_connectors: {to_stage_1: a}}]",
            ["connectors", "stages[0].output_connectors"],
        ),
        ("{trust_remote_code: no, active_stream_window: '0', connectors: {a: null}}", []),
    ],
)
def test_harmless_key_is_reported_but_never_refused_whatever_its_value(load, text, paths):
    assert [line.partition(":")[0] for line in load(text, refuse=BOTH).ignored_keys] == paths


def test_misspelt_session_mode_is_refused_since_it_sets_the_session_limit(load):
    with pytest.raises(ConfigError, match="session_mode: 'Duplex' is not supported; did you mean duplex"):
        load("session_mode: Duplex")


def test_accepted_vllm_omni_keys_are_not_passed_to_an_external_engine(load):
    deployment = load("{trust_remote_code: true, stages: [{stage_id: 0, engine: vllm, cfg_parallel_size: 1, a: 2}]}")
    assert deployment.stage(0).engine_arguments == {"a": 2}


def test_values_that_ask_for_nothing_are_not_named(load):
    text = """{pipeline: cascade, session_mode: turn, trust_remote_code: false, stages: [
        {stage_id: 0, devices: 0, num_replicas: 1, enforce_eager: true, gpu_memory_utilization: 0.5, env: {A: b}}]}"""
    assert load(text).ignored_keys == []


def test_each_harmless_key_is_named_once_where_it_is_set(load):
    text = """{trust_remote_code: true, stage_defaults: {async_scheduling: true}, stages: [
        {stage_id: 0, data_parallel_size: 1, kv_cache_dtype: auto}, {stage_id: 4, engine_args: {moe_backend: a}}]}"""
    assert load(text, refuse=BOTH).ignored_keys == [
        "trust_remote_code: a checkpoint's Python is never run",
        "stage_defaults.async_scheduling: it only tunes vLLM-Omni's engine",
        "stages[4].moe_backend: it only tunes vLLM-Omni's engine",
    ]


@pytest.mark.parametrize(
    ("text", "path", "hint"),
    [
        ("colour: red", "colour", ""),
        ("keys: [a]", "keys", ""),
        ("limits: {keys: 1}", "limits.keys", ""),
        ("stages: [{stage_id: 0, keys: 1}]", "stages[0].keys", ""),
        ("base-config: a", "base-config", "; did you mean base_config?"),
        ("max_num_seqs: 4", "max_num_seqs", "; it belongs under stages or stage_defaults"),
        ("max_session: 8", "max_session", "; did you mean max_sessions, under duplex_session?"),
        ("duplex_session: {max_session: 8}", "duplex_session.max_session", "; did you mean max_sessions?"),
        ("limits: {max_sessions: 8}", "limits.max_sessions", "; it belongs under duplex_session"),
        ("warmup_frames: 1", "warmup_frames", "; it belongs under duplex_session"),
        ("sesion_mode: turn", "sesion_mode", "; did you mean session_mode?"),
        ("api_key: sesame", "api_key", "; give it as the flag --api-key"),
        ("allowed_origins: [a]", "allowed_origins", "; give it as the flag --allowed-origin"),
        ("cascade: {LLM: a}", "cascade.LLM", "; did you mean llm?"),
        ("limit: {max_voices: 1}", "limit", "; did you mean limits?"),
        ("limits: {max_media_item: 1}", "limits.max_media_item", "; did you mean max_media_items?"),
        ("stage_defaults: {maxModelLen: 1}", "stage_defaults.maxModelLen", "; did you mean max_model_len?"),
        ("stages: [{stage_id: 1, max_num_seq: 1}]", "stages[1].max_num_seq", "; did you mean max_num_seqs?"),
        ("stages: [{stage_id: 1, engine_args: {dtyp: half}}]", "stages[1].dtyp", "; did you mean dtype?"),
        ("stages: [{stage_id: 1, engine_extras: {zzz: 1}}]", "stages[1].engine_extras.zzz", ""),
        (
            "stages: [{stage_id: 0, top_p: 1}]",
            "stages[0].top_p",
            "; it belongs under a stage's default_sampling_params",
        ),
        ("stages: [{stage_id: 0, limit_mm_per_prompt: {smell: 2}}]", "stages[0].limit_mm_per_prompt.smell", ""),
        ("platforms: {cpu: {stage: []}}", "platforms.cpu.stage", "; did you mean stages?"),
    ],
)
def test_unknown_key_is_refused_with_its_file_its_path_and_its_likely_spelling(load, text, path, hint):
    with pytest.raises(ConfigError) as refused:
        load("", base=text)
    source, _, cause = str(refused.value).partition(": ")
    assert "base.yaml" in source and cause == f"{path}: not a setting of omnirt{hint}"


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ("quantization: fp8", "quantization: 'fp8' is not supported; omnirt quantizes only to int8"),
        ("quantization: INT8", "quantization: 'INT8' is not supported; did you mean int8?"),
        ("cfg_parallel_size: 2", "cfg_parallel_size: 2 is not supported"),
        ("distributed_executor_backend: ray", "`executor: ray` spreads the stages"),
        (
            "data_parallel_size: 2",
            "data_parallel_size: omnirt does not support this vLLM-Omni setting; use num_replicas",
        ),
        ("kv_cache_dtype: fp8", "kv_cache_dtype: omnirt does not support"),
        ("lora_path: adapter", "lora_path: omnirt does not support"),
        ("engine_extras: {hf_overrides: {rope_theta: 1}}", "engine_extras.hf_overrides: omnirt does not support"),
        ("default_sampling_params: {num_inference_steps: 4}", "give it in each request"),
        ("media_io_kwargs: {video: {num_frames: -1}}", "takes only video.fps and video.num_frames"),
        ("media_io_kwargs: {video: {fps: 3}}", "must agree with limits"),
    ],
)
def test_setting_that_would_change_the_result_or_the_capacity_is_refused(load, settings, cause):
    with pytest.raises(ConfigError, match=rf"deploy.yaml: stages\[2\]\..*{re.escape(cause)}"):
        load(f"limits: {{video_fps: 2}}\nstages: [{{stage_id: 2, {settings}}}]", refuse=BOTH)
