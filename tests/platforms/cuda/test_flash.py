"""The choice of vLLM's FlashAttention, and the call, against a mock with its documented limits."""

import sys
from types import SimpleNamespace

import pytest
import torch

from omnirt.kernels import reference
from omnirt.platforms.cuda.flash import FlashAttention
from omnirt.testing.contract.ops import OpChecker, OpChecks


def attend(*, q, k, v, max_seqlen_q, cu_seqlens_q, max_seqlen_k, seqused_k, block_table, **options):
    attend.dtypes.add(q.dtype)
    assert q.dtype == k.dtype == v.dtype != torch.float32 and q.shape[2] % 8 == 0 == k.shape[1] % 16
    assert all(part.dtype == torch.int32 and part.is_contiguous() for part in (cu_seqlens_q, seqused_k, block_table))
    assert cu_seqlens_q[0] == 0 and cu_seqlens_q.diff().max() <= max_seqlen_q and seqused_k.max() <= max_seqlen_k
    assert options["causal"] and options["fa_version"] == 2
    rows = []
    for start, end, length, blocks in zip(cu_seqlens_q, cu_seqlens_q[1:], seqused_k, block_table, strict=False):
        for row in range(start, end):
            keys, values = (part[blocks].flatten(0, 1)[None, : length - end + row + 1] for part in (k, v))
            rows.append(reference.dense_attention(q[None, row : row + 1], keys, values, options["softmax_scale"])[0])
    return torch.cat(rows)


def test_half_precision_goes_to_flash_attention_when_it_imports(platform, monkeypatch):
    attend.dtypes = set()
    monkeypatch.setitem(sys.modules, "vllm.vllm_flash_attn", SimpleNamespace(flash_attn_varlen_func=attend))
    monkeypatch.setitem(vars(platform), "_flash", FlashAttention.find())
    trials = [OpChecker(platform, dtype) for dtype in platform.dtypes()]
    OpChecks().test_kv_write_and_paged_attention(platform, trials, 6, 2, 64)
    assert attend.dtypes == {torch.bfloat16, torch.float16}
    assert ["FlashAttention" in platform.describe(dtype) for dtype in platform.dtypes()] == [True, True, False]
    monkeypatch.setenv("OMNIRT_CUDA_ATTENTION", "triton")
    assert FlashAttention.find() is None


@pytest.mark.parametrize(("source", "warnings"), [(None, 0), ("raise OSError('libcudart.so.13')", 1)])
def test_only_a_broken_vllm_is_worth_a_warning(tmp_path, monkeypatch, caplog, source, warnings):
    for name in [name for name in sys.modules if name.partition(".")[0] == "vllm"]:
        monkeypatch.delitem(sys.modules, name)
    monkeypatch.setattr(sys, "path", [str(tmp_path)])
    if source:
        (tmp_path / "vllm.py").write_text(source)
    assert (FlashAttention.find(), len(caplog.messages)) == (None, warnings)
