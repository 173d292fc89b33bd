"""Whatever a deploy file holds, it is loaded and can be planned, or it is refused with a `ConfigError`."""

import json
from random import Random

import pytest
import yaml

from omnirt.errors import ConfigError
from tests.support.fuzzing import SCALE, SEED, Mutator

TEXT = """\
base_config: base.yaml
dtype: bf16
cascade: {llm: some/model, voice: john}
limits: {max_request_bytes: 6.4e+7, video_fps: 0.5}
duplex_session: {max_sessions: 2, idle_ttl_s: null}
connectors:
  shm: {name: SharedMemoryConnector, extra: {codec_chunk_frames: 25}}
stage_defaults: &shared
  max_num_seqs: 4
  default_sampling_params: {seed: 1}
stages:
  - stage_id: 0
    <<: *shared
    devices: "0,1"
    num_replicas: 2
    env: {A: 1}
    output_connectors: {to_stage_1: shm}
    engine_args: {max_model_len: 2048, parallel_config: {tensor_parallel_size: 1}}
  - stage_id: 1
    engine: vllm
    engine_extras: {a: b}
    limit_mm_per_prompt: {image: 2}
    input_connectors: {from_stage_0: shm}
    default_sampling_params: {temperature: 0.3, stop: [x], stop_token_ids: 2}
platforms:
  cpu:
    stages:
      - {stage_id: 1, gpu_memory_utilization: 0.5}
"""
GOOD = yaml.safe_load(TEXT)
BASE = {key: value for key, value in GOOD.items() if key != "base_config"}
OVERRIDES = {"1": {"max_num_seqs": 4, "engine_args": {"dtype": "half"}}, "2": {"devices": [0]}}
SYNTAX = [
    *"\t\n\r\0:-?,[]{}#&*!|>'\"%@`\\~\x85\u2028\ufeff",
    *(f"!!{tag} " for tag in ("int", "float", "bool", "binary", "timestamp", "set", "omap", "pairs", "null", "merge")),
    *("*shared", "&shared ", "<<: ", "? ", "- ", "---\n", "%YAML 9", "0x", "1_", "1e999", '"\\U99999999"', "[" * 600),
]
NAMES = ["~nobody-at-all/a.yaml", "deploy.yaml", "starter", ".", "to_stage_" + "9" * 5000]


def is_loaded(load, text, **flags):
    try:
        deployment = load(text, **flags)
        printed = [yaml.safe_dump(deployment.resolved(3)), *deployment.ignored_keys]
        "".join(printed).encode()
    except ConfigError as error:
        assert any(source in str(error) for source in (".yaml", "--stage-overrides", "flags")), text
        return False
    except Exception as error:
        error.add_note(f"from {text!r:.3000} and {flags!r:.1000}")
        raise
    return True


def test_wrong_settings_in_a_file_its_base_and_the_overrides(load, tmp_path):
    random, loaded = Random(SEED), []
    mutate = Mutator(random, [GOOD, OVERRIDES], NAMES)
    for _ in range(100 * SCALE):
        layers = [BASE, GOOD, OVERRIDES]
        layers[at] = mutate(layers[at := random.randrange(3)])
        base, file, overrides = map(json.dumps, layers)
        (tmp_path / "base.yaml").write_text(base)
        flags = random.choice([{}, {"overrides": {"dtype": "half"}, "every_stage": {"max_num_seqs": 2}}])
        loaded.append(is_loaded(load, file, stage_overrides=overrides, **flags))
    assert 0.1 < sum(loaded) / len(loaded) < 0.9


def test_damaged_yaml(load, tmp_path):
    random, loaded = Random(SEED), []
    (tmp_path / "base.yaml").write_text("")
    words = [at + 1 for at, character in enumerate(TEXT) if character in " \n"]
    for _ in range(150 * SCALE):
        text = TEXT
        for _ in range(random.choice([1, 1, 2])):
            at = random.choice([random.choice(words), random.randrange(len(text))])
            text = text[:at] + random.choice(SYNTAX) + text[at + random.choice([0, 0, 1, 5]) :]
        loaded.append(is_loaded(load, text.encode(random.choice(["utf-8", "utf-8", "utf-16"]))))
    assert 0.1 < sum(loaded) / len(loaded) < 0.9


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [*a{n}, *a{n}]\n" for n in range(18))


@pytest.mark.parametrize(
    ("text", "overrides", "cause"),
    [
        ("dtype: auto\nasync_chunk: !!bool maybe", None, "line 2: 'maybe' is not a valid bool"),
        ("%YAML 1.9\n---\na: 1", None, "version"),
        ("a: !!float", None, "line 1: '' is not a valid float"),
        ('a: "\\U99999999"', None, "is not plain YAML data"),
        ('"\\ud800": 1', None, "is half of a character"),
        ("a: " + "[" * 101 + "]" * 101, None, "nests more than 100 deep"),
        (ALIASES, None, "line 16: holds over 100000 values"),
        ("base_config: ~nobody-at-all/a.yaml", None, "base_config: there is no file"),
        ("base_config: " + "a" * 300, None, "base_config: there is no file"),
        (f"stages: [{{stage_id: '{'9' * 5000}'}}]", None, "stage_id should be a whole number"),
        ("", "[" * 5000, "--stage-overrides: is not JSON"),
        ("", '{"0": {"seed": ' + "9" * 5000 + "}}", "--stage-overrides: is not JSON"),
    ],
    ids=lambda value: str(value)[:20],
)
def test_odd_input_is_refused_with_its_cause(load, text, overrides, cause):
    with pytest.raises(ConfigError, match=cause):
        load(text, stage_overrides=overrides)
