import pytest

from omnirt.config.loader import bundled, load_deployment
from omnirt.errors import ConfigError

CLEAN = """\
# café
async_chunk: false
stages:
  - stage_id: 0
    devices: "0,1"
    max_num_seqs: 10
    kv_cache_memory_bytes: 1000000000
    env: {MODE: "on", THREADS: "2"}
"""


@pytest.mark.parametrize(
    "saved",
    [
        *(CLEAN.encode(name) for name in ("utf-8-sig", "utf-16")),
        f"\ufeff{CLEAN}".encode("utf-16-be"),
        CLEAN.replace("\n", "\r\n"),
        f"---\n{CLEAN}---\n",
        CLEAN.replace("false", "no"),
        CLEAN.replace('"0,1"', "[0, 1]"),
        CLEAN.replace('"0,1"', "0, 1"),
        CLEAN.replace("1000000000", "1e9"),
        CLEAN.replace("1000000000", "1_000_000_000"),
        CLEAN.replace(": 10\n", ": 010\n"),
        CLEAN.replace(": 10\n", ': "10"\n'),
        CLEAN.replace('"', ""),
    ],
)
def test_file_reads_the_same_however_it_was_saved(load, saved):
    deployment = load(saved)
    assert deployment == load(CLEAN)
    first = deployment.stage(0)
    assert (first.devices, first.max_num_seqs, first.kv_cache_memory_bytes) == ("0,1", 10, 10**9)
    assert (first.async_chunk, first.env) == (False, {"MODE": "on", "THREADS": "2"})


@pytest.mark.parametrize(
    ("stop", "encoding"), [("用户：", "gbk"), ("ユーザー", "shift_jis"), ("Ответ", "cp1251"), ("Réponse", "cp1252")]
)
def test_other_encoding_is_refused_and_never_guessed(load, stop, encoding):
    text = f"stages: [{{stage_id: 0, default_sampling_params: {{stop: ['{stop}']}}}}]"
    with pytest.raises(ConfigError, match=r"deploy.yaml: is not UTF-8 \(byte 0x.. at offset \d+\); save it as UTF-8"):
        load(text.encode(encoding))
    assert load(text).stage(0).default_sampling_params.stop == [stop]


def test_text_stays_as_it_is_written(load):
    text = "stage_defaults: {default_sampling_params: {stop: [no, =, 2020-01-02T10:00:00Z, 12:30, 'a\xa0b']}}"
    assert load(text).stage(0).default_sampling_params.stop == ["no", "=", "2020-01-02T10:00:00Z", "12:30", "a\xa0b"]


def test_no_break_spaces_from_a_web_page_are_named_in_the_error(load):
    with pytest.raises(ConfigError, match="no-break space"):
        load(CLEAN.replace("  ", "\xa0\xa0"))


@pytest.mark.parametrize("text", ["", "# nothing\n", "---\n", "stages:\nlimits:\n"])
def test_empty_file_gives_the_defaults(load, text):
    assert load(text) == load_deployment()


def test_merge_key_may_be_overridden_without_being_a_duplicate(load):
    deployment = load("stages:\n- &first {stage_id: 0, devices: 1, max_num_seqs: 2}\n- {<<: *first, stage_id: 1}")
    assert (deployment.stage(1).devices, deployment.stage(1).max_num_seqs) == ("1", 2)


def test_platforms_may_share_one_anchored_section(load):
    text = "platforms:\n  cuda: &both {stages: [{stage_id: 0, max_num_seqs: 2}]}\n  cpu: *both"
    assert load(text).stage(0).max_num_seqs == 2


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("dtype: auto\nlimits: [1\n", "line 3: expected ',' or ']'"),
        ("limits:\n\tvideo_fps: 1", "line 2: YAML allows no tab here"),
        ("dtype: auto\n\ndtype: half", "line 3: duplicate key dtype, first set on line 1"),
        ("dtype: auto\n\x01", "holds the control character U+0001 at offset 12"),
        (CLEAN.encode("utf-16-be"), "is not UTF-8"),
        ("dtype: auto".encode("utf-16-le"), "holds the control character U+0000 at offset 1; remove it, or if"),
        ("limits:\n\xa0\xa0video_fps: 1", "line 2: holds a no-break space"),
        ("a: &a {b: 1}\nc: {<<: *a, d: 1, d: 2}", "line 2: duplicate key d"),
        ("platforms: {gpu: {stages: []}}", "platforms.gpu: no platform has this name; choose from: cpu, cuda"),
        ("platforms: {CUDA: {stages: []}}", "platforms.CUDA: no platform has this name; did you mean cuda?"),
        ("dtype: auto\n---\ndtype: half", "holds 2 YAML documents"),
        ("a: &a [*a]", "is not plain YAML data"),
        ("- dtype: auto", "should hold `key: value` lines"),
        ("stage_args: []", "stage_args: this schema is obsolete"),
        ("base_config: gone.yaml", "base_config: there is no file"),
        ("base_config: [a, b]", "base_config: should be the path of one file"),
        ("dtype: int8", "dtype: should be 'auto', 'float32', 'bfloat16' or 'float16', not 'int8'"),
        ("limits: 5", "limits: should be a mapping, not 5"),
        ("limits: {max_media_items: 0}", "limits.max_media_items: should be greater than 0, not 0"),
        ("limits: {max_media_items: true}", "limits.max_media_items: should be a number, not true"),
        ("limits: {video_fps: nan}", "limits.video_fps: should be a finite number"),
        ("limits: {video_fps: {}}", "limits.video_fps: should be a valid number"),
        ("duplex_session: {max_sessions: -1}", "duplex_session.max_sessions: should be greater than 0"),
        ("platforms: [cuda]", "platforms: should be a mapping"),
        ("stages: {stage_id: 0}", "stages: should be a list"),
        ("stages: [{devices: 0}]", "stages, entry 1: stage_id is missing"),
        ("stages: [{stage_id: 1}, {stage_id: 1}]", "stages, entry 2: duplicate stage_id 1"),
        ("stages: [{stage_id: 3, max_num_seqs: many}]", "stages[3].max_num_seqs: should be a valid integer"),
        ("stages: [{stage_id: 0, engine_args: {max_num_seqs: 1.5}}]", "stages[0].max_num_seqs: should be a valid int"),
        ("stages: [{stage_id: 0, engine_args: 1}]", "stages[0].engine_args: should be a mapping"),
        ("stages: [{stage_id: 0, dtype: half, engine_args: {dtype: bf16}}]", "stages[0].dtype: is 'half', but"),
        ("stages: [{stage_id: 0, devices: gpu}]", "stages[0].devices: should be device numbers"),
        ("stages: [{stage_id: 0, gpu_memory_utilization: 90}]", "stages[0].gpu_memory_utilization: should be less"),
        ("stages: [{stage_id: 0, devices: [0, 1, 2], num_replicas: 2}]", "stages[0]: num_replicas 2 does not divide"),
    ],
)
def test_bad_file_is_refused_with_its_name_the_key_and_the_cause(load, tmp_path, text, message):
    with pytest.raises(ConfigError) as refused:
        load(text)
    assert str(refused.value).startswith(f"{tmp_path / 'deploy.yaml'}: {message}")


@pytest.mark.parametrize(("name", "cause"), [("gone.yaml", "No such file"), (".", "is a directory")])
def test_path_that_is_no_file_is_refused(tmp_path, name, cause):
    with pytest.raises(ConfigError, match=f"{tmp_path / name}: .*{cause}"):
        load_deployment(tmp_path / name)


def test_cycle_is_refused_with_its_files(load):
    with pytest.raises(ConfigError, match=r"cycle: \S+deploy.yaml -> \S+base.yaml -> \S+deploy.yaml"):
        load("", base="base_config: deploy.yaml")


def test_error_names_the_file_that_set_the_value(load, tmp_path):
    with pytest.raises(ConfigError) as refused:
        load("stages: [{stage_id: 1, max_model_len: 9}]", base="stages: [{stage_id: 1, max_num_seqs: 0}]")
    assert str(refused.value) == f"{tmp_path / 'base.yaml'}: stages[1].max_num_seqs: should be greater than 0, not 0"


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"every_stage": {"max_num_seqs": 0}}, "flags: max_num_seqs: should be greater than 0, not 0$"),
        ({"overrides": {"dtype": "int8"}}, "flags: dtype: should be"),
        ({"stage_overrides": "{1: {}}"}, "--stage-overrides: is not JSON"),
        ({"stage_overrides": "[]"}, "--stage-overrides: should map stage ids"),
        ({"stage_overrides": '{"llm": {}}'}, "--stage-overrides: stage_id should be a whole number"),
        ({"stage_overrides": '{"0": {}, "0": {}}'}, "--stage-overrides: duplicate key 0"),
        ({"stage_overrides": {0: {"max_num_seqs": 0}}}, r"--stage-overrides: stages\[0\].max_num_seqs: should be"),
    ],
)
def test_error_names_the_bad_flag_and_not_the_file(load, flags, message):
    with pytest.raises(ConfigError, match=f"^{message}"):
        load("stages: [{stage_id: 0, max_num_seqs: 2}]", **flags)


def test_unknown_bundled_name_lists_the_known_ones():
    with pytest.raises(ConfigError, match="starter"):
        bundled("other")
