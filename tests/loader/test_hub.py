"""Loading models from a hub that fails, gets new commits, or is unreachable."""

import json
import shutil
from types import SimpleNamespace

import pytest

from omnirt.engine.planning.deployment import resolve_deployment
from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.pipelines.builder import ModelSources, build_pipeline
from tests.support.mock_hub import MockHub
from tests.support.server import JOHN, LINDA, PIPER, Server, wait_until

MODEL, VOICES = "acme/chat", "acme/voices"


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock hub for this process and its children, with an empty cache and no pause between retries."""
    hub, cache = MockHub(), str(tmp_path / "cache")
    monkeypatch.setenv("HF_ENDPOINT", hub.url)
    monkeypatch.setenv("HF_HUB_CACHE", cache)
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    template = hub.url + "/{repo_id}/resolve/{revision}/{filename}"
    monkeypatch.setattr("huggingface_hub.constants.HUGGINGFACE_CO_URL_TEMPLATE", template)
    monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", hub.url)
    monkeypatch.setattr("huggingface_hub.hf_api.api.endpoint", hub.url)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", cache)
    monkeypatch.setattr("huggingface_hub.utils._http.time", SimpleNamespace(sleep=lambda seconds: None))
    monkeypatch.setattr("omnirt.loader.hub._unreachable", set())
    yield hub
    hub.stop()


@pytest.fixture
def push(hub, tiny_model, tmp_path):
    """Commits a chat model whose default temperature tells it from the others."""

    def push(temperature, ref="main"):
        folder = shutil.copytree(tiny_model, tmp_path / str(temperature))
        (folder / "generation_config.json").write_text(json.dumps({"temperature": temperature}))
        return hub.push(MODEL, folder, ref)

    return push


def start_model(source=MODEL, **options):
    """Read everything that start-up reads, and return the model's default temperature."""
    (stage,) = build_pipeline(resolve_deployment(source, None, "cpu", {}, **options)[1]).stages
    stage.download()
    return stage.default_sampling().get("temperature")


@pytest.mark.parametrize("fault", [503, 500, 429, 403, 401, "drop"])
@pytest.mark.parametrize(
    "file",
    ["config.json", "generation_config.json", "tokenizer_config.json", "chat_template.jinja", "model.safetensors"],
)
def test_fault_stops_the_start_and_leaves_no_trace(hub, push, file, fault):
    push(0.25)
    hub.faults[file] = fault
    with pytest.raises(ConfigError, match=f"cannot get {file} of {MODEL} from the hub: |needs HF_TOKEN"):
        start_model()
    hub.faults.clear()
    assert start_model() == 0.25


@pytest.mark.parametrize("fault", [503, "drop"])
def test_fault_is_not_taken_for_a_missing_file_even_when_the_weights_are_cached(hub, push, fault):
    push(0.25)
    Checkpoint(MODEL).weight_files()
    hub.faults["generation_config.json"] = fault
    with pytest.raises(ConfigError, match=r"cannot get generation_config\.json"):
        start_model()


@pytest.mark.parametrize("mirror", [False, True])
@pytest.mark.parametrize("outage", ["503", "gone", "offline"])
def test_model_that_has_started_once_needs_no_hub(hub, push, monkeypatch, caplog, mirror, outage):
    push(0.25)
    hub.mirror = mirror
    assert start_model() == 0.25
    hub.faults["*"] = 503
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", outage == "offline")
    if outage == "gone":
        hub.stop()
    assert start_model() == 0.25 and "as if there is none" not in caplog.text


def test_model_that_another_tool_cached_starts_without_a_connection(hub, push, tiny_model, caplog):
    push(0.25)
    for name in {"generation_config.json", *(path.name for path in tiny_model.iterdir())}:
        Checkpoint(MODEL).file(name)
    hub.stop()
    assert start_model() == 0.25
    assert f"special_tokens_map.json of {MODEL} is not cached and the hub cannot be reached" in caplog.text


def test_half_cached_model_does_not_start_without_a_connection(hub, push):
    push(0.25)
    Checkpoint(MODEL).file("config.json")
    hub.stop()
    with pytest.raises(ConfigError, match=r"cannot get generation_config\.json"):
        start_model()


def test_file_that_a_mirror_lacked_is_used_once_it_has_it(hub, push):
    commit, hub.mirror = push(0.25), True
    hub.faults["generation_config.json"] = 404
    assert start_model() is None
    hub.faults.clear()
    assert start_model(f"{MODEL}@{commit}") == 0.25


def test_revision_is_a_branch_a_tag_or_a_commit(push):
    first = push(0.25)
    push(0.5, "refs/pr/1")
    push(0.75)
    assert [start_model(revision=revision) for revision in (first, "refs/pr/1", None)] == [0.25, 0.5, 0.75]
    assert start_model(f"{MODEL}@refs/pr/1") == 0.5


def test_revision_that_is_invalid_or_unknown_is_refused(push, tiny_model):
    push(0.25)
    for source, revision, cause in [
        (MODEL, "v9", f"{MODEL} has no branch, tag or commit v9"),
        (MODEL, "", "should be a branch, tag or commit, not ''"),
        (MODEL, "a/../../b", "should be a branch, tag or commit"),
        (f"{MODEL}@main", "v1", "both give a revision"),
        (str(tiny_model), "v1", "is a folder, and only a model on the hub has revisions"),
    ]:
        with pytest.raises(ConfigError, match=cause):
            start_model(source, revision=revision)
    with pytest.raises(ConfigError, match="this cascade has 2; write each one's as --llm ID@REVISION"):
        resolve_deployment(None, None, "cpu", {"cascade": {"llm": MODEL, "tts": VOICES}}, revision="v1")


def test_vllm_is_given_the_folder_of_the_resolved_commit(hub, push, tmp_path):
    first = push(0.25)
    _, sources = resolve_deployment(None, None, "cpu", {"cascade": {"llm": MODEL}}, llm_engine="vllm", revision="main")
    (tmp_path / "cache/models--acme--chat/refs/main").write_text(push(0.5))
    (stage,) = build_pipeline(sources).stages
    assert (stage.engine, stage.checkpoint.file("config.json").parent.name) == ("vllm", first)


def test_minicpm_o_reads_one_commit_in_every_stage(hub, tiny_minicpm_o):
    commit = hub.push(MODEL, tiny_minicpm_o, "v1")
    assert [stage.checkpoint.commit for stage in build_pipeline(ModelSources(f"{MODEL}@v1")).stages] == [commit] * 3


@pytest.fixture(scope="module")
def voices(tmp_path_factory):
    folder, source, catalogue = tmp_path_factory.mktemp("voices"), Checkpoint(PIPER), {}
    for voice in (JOHN, LINDA):
        catalogue[voice] = source.json("voices.json")[voice]
        for name in (name for name in catalogue[voice]["files"] if ".onnx" in name):
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).symlink_to(source.file(name))
    (folder / "voices.json").write_text(json.dumps(catalogue))
    return folder


def test_new_worker_and_late_voice_keep_to_the_commits_of_the_start(voices, hub, push, tmp_path):
    commits = {push(0.25), hub.push(VOICES, voices)}
    with Server("--llm", MODEL, "--tts", VOICES, "--dtype", "float32") as server:
        assert all(f"is at commit {commit}" in server.log for commit in commits)
        (empty := tmp_path / "empty").mkdir()
        for repository in (MODEL, VOICES):  # as when another program updates the cache
            ref = tmp_path / "cache" / f"models--{repository.replace('/', '--')}" / "refs/main"
            ref.write_text(hub.push(repository, empty))
        hub.requests.clear()
        server.worker().kill()
        wait_until(lambda: "the worker is back" in server.log or "failed to load" in server.log, "the restart")
        reply = server.chat("Hi", max_tokens=1)
        assert (reply.model, reply.usage.completion_tokens) == (MODEL, 1)

        hub.faults["*"] = 403
        failed = server.http.post("/v1/audio/speech", json={"input": "Hi", "voice": LINDA})
        assert failed.status_code == 500 and "from the hub: 403" in failed.json()["error"]["message"]
        hub.faults.clear()
        assert server.say("Hi", LINDA).startswith(b"RIFF")
    assert hub.requests and {revision for revision, _ in hub.requests} <= commits
