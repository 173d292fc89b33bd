import pytest
import torch
from torch.profiler import ProfilerActivity, profile

from omnirt.kernels import reference
from omnirt.kernels.cpu import attention


@pytest.mark.parametrize("kernels", [attention, reference], ids=["flash", "reference"])
def test_long_context_never_has_all_its_scores_at_once(kernels, monkeypatch):
    monkeypatch.setattr(reference, "_MAX_SCORES", 2**18)
    queries, keys, values = torch.randn(3, 1, 1500, 8, 2, generator=torch.Generator().manual_seed(0)).mT
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as run:
        output, lse = kernels.dense_attention_with_lse(queries, keys, values, 0.3)
    scores = torch.einsum("bqhd,bkhd->bqhk", queries, keys) * 0.3
    assert 0 < max(event.self_cpu_memory_usage for event in run.events()) < scores.nbytes / 2
    torch.testing.assert_close(lse, scores.logsumexp(3))
    torch.testing.assert_close(output, reference.dense_attention(queries, keys, values, 0.3))
