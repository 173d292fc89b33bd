"""The published deploy files name three stages. Here each is a tiny decoder with four KV heads."""

import json
from types import SimpleNamespace

import pytest

from omnirt.config.loader import load_deployment
from omnirt.engine.planning.memory import make_plan
from omnirt.engine.planning.placement import make_placement
from omnirt.errors import ConfigError
from omnirt.loader.checkpoint import Checkpoint
from omnirt.models.causal_lm.spec import CausalLMSpec
from omnirt.models.causal_lm.tiny import write_decoder
from omnirt.pipelines.builder import ModelSources, build_pipeline
from omnirt.testing.reference import ReferencePlatform
from tests.support.paths import SHARED
from tests.support.server import PIPER

SAMPLES = SHARED / "deploy-samples"


@pytest.fixture(scope="module")
def stages(tmp_path_factory):
    folder = write_decoder(tmp_path_factory.mktemp("wide"), num_key_value_heads=4, max_position_embeddings=2**17)
    return [CausalLMSpec(Checkpoint(str(folder)))] * 3


def deploy(**stages):
    return load_deployment(stage_overrides=json.dumps({name[1:]: settings for name, settings in stages.items()}))


def shape(placement):
    return [[(replica.stage, *replica.devices) for replica in worker.replicas] for worker in placement.workers]


@pytest.mark.skipif(not SAMPLES.is_dir(), reason="the published deploy files are not beside the checkout")
@pytest.mark.parametrize(
    ("name", "device", "workers"),
    [
        ("minicpmo_4_5", "cuda", [[(0, 0), (1, 0), (2, 0)]]),
        ("minicpmo_4_5_3gpu_stage1_replicas", "cuda", [[(0, 0), (2, 0)], [(1, 1)], [(1, 2)]]),
        ("minicpmo_4_5_8x4090", "cuda", [[(0, 0, 1, 2, 3)], [(1, 4)], [(2, 5)]]),
        ("qwen3_omni_moe", "cuda", [[(0, 0)], [(1, 1), (2, 1)]]),
        ("qwen3_omni_moe", "npu", [[(0, 0, 1)], [(1, 2), (2, 2)]]),
    ],
)
def test_published_deploy_files_place_their_stages(stages, name, device, workers):
    deployment = load_deployment(SAMPLES / f"{name}.yaml", device=device)
    placement = make_placement(stages, deployment)
    assert (shape(placement), placement.ignored_keys) == (workers, [])
    assert not [
        line for line in deployment.ignored_keys if "devices" in line or "replicas" in line or "tensor_" in line
    ]


def test_stage_that_the_pipeline_lacks_is_refused(stages):
    deployment = load_deployment(stage_overrides='{"2": {}}', every_stage={"max_num_seqs": 1})
    make_placement(stages, deployment)
    with pytest.raises(ConfigError, match=r"stage_id 2 .* stages 0 to 1"):
        make_placement(stages[:2], deployment)


def test_devices_left_out_are_as_many_as_needed_and_overlaps_make_one_worker(stages):
    deployment = deploy(s0={"tensor_parallel_size": 2, "num_replicas": 2}, s1={"devices": "3"}, s2={"devices": "7"})
    assert shape(make_placement(stages, deployment)) == [[(0, 0, 1)], [(0, 2, 3), (1, 3)], [(2, 7)]]


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"s1": {"devices": "0", "tensor_parallel_size": 2}}, r'stage 1 \(llm\) has devices "0".* needs 2'),
        ({"s0": {"tensor_parallel_size": 3}}, "4 heads cannot be split over 3 ranks"),
        ({"s0": {"devices": "1,1", "num_replicas": 2}}, "each device once"),
        ({"s0": {"num_replicas": 10**9}}, "less than or equal to 256"),
        ({"s0": {"tensor_parallel_size": 2}, "s2": {"devices": "1,2", "tensor_parallel_size": 2}}, "same lowest"),
    ],
)
def test_placement_that_cannot_work_is_refused(stages, settings, cause):
    with pytest.raises(ConfigError, match=cause):
        make_placement(stages, deploy(**settings))


@pytest.mark.parametrize(
    ("settings", "key"),
    [
        ({"s0": {"devices": "0,1"}}, r"stages\[0\].devices"),
        ({"s1": {"tensor_parallel_size": 2}}, r"stages\[1\].tensor_parallel_size"),
        ({"s1": {"quantization": "int8"}}, r"stages\[1\].quantization"),
        ({"s0": {"ulysses_degree": 2}}, r"stages\[0\].ulysses_degree"),
    ],
)
def test_setting_that_its_stage_cannot_use_is_refused(tiny_model, settings, key):
    with pytest.raises(ConfigError, match=f"{key}: .*; leave it out"):
        make_placement(build_pipeline(ModelSources(llm=str(tiny_model), tts=PIPER)).stages, deploy(**settings))


@pytest.mark.parametrize("setting", [{"tensor_parallel_size": 2}, {"quantization": "int8"}])
def test_setting_for_every_stage_must_reach_one(tiny_model, setting):
    stages, (key,) = build_pipeline(ModelSources(llm=str(tiny_model), tts=PIPER)).stages, setting
    deployment = load_deployment(every_stage=setting)
    assert [line.partition(":")[0] for line in make_placement(stages, deployment).ignored_keys] == [f"stages[1].{key}"]
    with pytest.raises(ConfigError, match=f"{key}: .*; leave it out"):
        make_placement(stages[1:], deployment)


def accelerators(*free):
    platform = ReferencePlatform()
    platform.dedicated_memory = True
    platform.visibility = lambda devices: {"DEVICES": str(devices)}
    platform.memory_from_outside = lambda device: (free[device], free[device])
    return platform


def test_each_device_has_its_own_budget_and_the_tightest_sizes_a_stages_replicas(stages):
    deployment = deploy(s0={"devices": "0,1", "num_replicas": 2}, s1={"devices": "2"}, s2={"devices": "3"})
    plan = make_plan(
        SimpleNamespace(stages=stages, natively_duplex=False, tasks={}),
        deployment,
        accelerators(2**32, 2**30, 2**30, 2**32),
    )
    replicated, tight, roomy = (stage.kv_bytes for stage in plan.stages)
    assert replicated == tight < roomy
    assert all(budget.total_bytes <= budget.free_bytes for budget in plan.budgets) and len(plan.budgets) == 4
    with pytest.raises(ConfigError, match=r"on reference:2 .*\(stage 1 \(llm\) [^,]*\)"):
        make_plan(
            SimpleNamespace(stages=stages, natively_duplex=False, tasks={}),
            deployment,
            accelerators(2**32, 2**30, 2**20, 2**32),
        )


def test_a_rank_is_planned_for_its_part_and_the_host_for_all_of_them(stages):
    def plan(**settings):
        return make_plan(
            SimpleNamespace(stages=stages[:1], natively_duplex=False, tasks={}),
            deploy(s0=settings),
            ReferencePlatform(),
        )

    whole, sharded, doubled = plan(), plan(tensor_parallel_size=2), plan(num_replicas=2)
    layers = 2 * 96 * (4 * 4 * 64 + 3 * 160) * 4
    assert sharded.stages[0].weight_bytes == whole.stages[0].weight_bytes - layers // 2
    assert sharded.stages[0].kv_bytes == whole.stages[0].kv_bytes // 2
    assert doubled.total_bytes == 2 * whole.total_bytes
