import json

import pytest

from omnirt.config.loader import load_deployment
from tests.support.paths import SHARED

SAMPLES = SHARED / "deploy-samples"
pytestmark = pytest.mark.skipif(not SAMPLES.is_dir(), reason="vLLM-Omni's files are not in ../shared/deploy-samples")


def sample(name, device="cuda"):
    return load_deployment(SAMPLES / f"{name}.yaml", device=device)


def each(deployment, key):
    return [getattr(stage, key) for stage in deployment.stages]


def test_minicpmo_shares_one_device_and_caps_a_cache_on_cuda_only():
    deployment = sample("minicpmo_4_5")
    assert (deployment.session_mode, deployment.duplex_session.max_sessions) == ("duplex", 4)
    assert each(deployment, "devices") == ["0", "0", "0"]
    assert each(deployment, "gpu_memory_utilization") == [0.55, 0.15, 0.18]
    assert each(deployment, "kv_cache_memory_bytes") == [None, 2 * 2**30, None]
    assert each(sample("minicpmo_4_5", "cpu"), "kv_cache_memory_bytes") == [None] * 3
    assert (deployment.limits.video_fps, deployment.limits.max_video_frames) == (1, 128)


def test_replica_overlay_inherits_sessions_and_removes_the_cap():
    deployment = sample("minicpmo_4_5_3gpu_stage1_replicas")
    assert (deployment.session_mode, deployment.duplex_session.max_sessions) == ("duplex", 4)
    talker = deployment.stage(1)
    assert (talker.devices, talker.num_replicas, talker.kv_cache_memory_bytes) == ("1,2", 2, None)
    assert (talker.max_model_len, talker.default_sampling_params.min_tokens) == (4096, 50)


def test_duplex_without_session_settings_has_one_session():
    deployment = sample("minicpmo_4_5_8x4090")
    assert (deployment.session_mode, deployment.max_sessions) == ("duplex", 1)
    assert (deployment.stage(0).devices, deployment.stage(0).tensor_parallel_size) == ("0,1,2,3", 4)


def test_qwen3_omni_is_placed_by_platform():
    assert sample("qwen3_omni_moe").pipeline is None
    assert each(sample("qwen3_omni_moe"), "devices") == ["0", "1", "1"]
    assert each(sample("qwen3_omni_moe", "npu"), "devices") == ["0,1", "2", "2"]


def test_cosyvoice_runs_eight_requests_on_one_device():
    deployment = sample("cosyvoice3")
    assert (each(deployment, "gpu_memory_utilization"), each(deployment, "max_num_seqs")) == ([0.4, 0.2], [8, 8])
    assert "stages[1].skip_mm_profiling: it only tunes vLLM-Omni's engine" in deployment.ignored_keys


@pytest.mark.parametrize("device", ["cpu", "cuda", "npu"])
def test_every_sample_resolves_to_a_file_with_the_same_meaning(load, device):
    for file in SAMPLES.glob("*.yaml"):
        deployment = load_deployment(file, device=device)
        assert load_deployment(file, device=device, refuse=("unknown", "unsupported")) == deployment
        assert load(json.dumps(deployment.resolved())) == deployment
