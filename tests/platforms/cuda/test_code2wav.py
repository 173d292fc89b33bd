import pytest
import torch

from tests.support.qwen3_omni_code2wav import (
    Code2WavOracle,
    assert_a_mixed_batch_is_exact,
    assert_half_precision_is_as_close_as_transformers,
    build_stage,
)

pytestmark = pytest.mark.extended
needs_a_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="the emulation has no memory to measure")


@pytest.fixture(scope="module")
def reference(tmp_path_factory):
    return Code2WavOracle(tmp_path_factory.mktemp("code2wav"))


def test_a_mixed_batch_equals_a_one_shot_decode(reference, platform):
    assert_a_mixed_batch_is_exact(reference, platform, [170, 30, 21, 22, 7, 1])


def test_bfloat16_is_as_close_as_transformers(reference, platform):
    assert_half_precision_is_as_close_as_transformers(reference, platform)


@needs_a_gpu
def test_the_real_size_takes_no_more_memory_than_planned(tmp_path, platform):
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "decoder_dim": 1536, "num_hidden_layers": 8}
    spec = Code2WavOracle(tmp_path, num_attention_heads=16, num_key_value_heads=16, **sizes).spec
    peak = platform.peak_memory(lambda: build_stage(spec, platform, torch.bfloat16))
    assert peak < spec.weight_bytes(torch.bfloat16) + spec.working_bytes(torch.bfloat16, 0, 0), peak
