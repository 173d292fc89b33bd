"""The Ascend ops against the reference, on a real NPU or the emulated one."""

from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from omnirt.kernels import reference
from omnirt.kernels.ascend import attention, moe, ops
from omnirt.kernels.operands import BatchLayout, Experts, KvLayer, Rotary
from omnirt.testing.emulation import npu

FIA = "npu_fused_infer_attention_score"
TOLERANCE = {torch.bfloat16: 3e-2, torch.float16: 4e-3, torch.float32: 2e-5}
# A first prefill, a decode that opens a block, a chunk across a block's edge, and a context longer than the mask.
RAGGED = [([3], 0, 5), ([7, 1], 128, 129), ([2, 5, 4], 250, 263), (list(range(8, 25)), 2100, 2103)]


@pytest.fixture(params=list(TOLERANCE), ids=str)
def dtype(request):
    return request.param


@pytest.fixture(autouse=True)
def _as_a_worker_runs():
    torch.manual_seed(0)
    with torch.inference_mode():
        yield


@contextmanager
def expect_vendor_calls(**calls):
    """Assert that exactly these vendor ops run inside the block, and that the host does not wait."""
    npu.calls.clear()
    npu.waits.clear()
    yield
    if npu.installed():
        assert dict(npu.calls) == {name: count for name, count in calls.items() if count}
        assert not npu.waits


def upload(tensor):
    return tensor.to("npu")


def strided(*shape, dtype):
    """The same values on the host and on the device, as views with gaps."""
    whole = torch.randn(*shape[:-1], 2, shape[-1]).to(dtype)
    return whole[..., 1, :], upload(whole)[..., 1, :]


def assert_close(actual, expected, dtype=None):
    tolerance = TOLERANCE[dtype or expected.dtype]
    assert actual.device.type == "npu"
    torch.testing.assert_close(actual.cpu(), expected, atol=tolerance, rtol=tolerance)


def caches(kv_heads, head_dim, dtype, block=attention.BLOCK):
    keys, values = torch.randn(2, 25, block, kv_heads, head_dim).to(dtype)
    return KvLayer(keys, values), KvLayer(upload(keys), upload(values))


@pytest.mark.parametrize(("shape", "fused"), [((7, 96), 1), ((5, 3, 64), 1), ((96,), 0), ((0, 96), 0)])
def test_norms(dtype, shape, fused):
    (x, x_npu), (residual, residual_npu) = strided(*shape, dtype=dtype), strided(*shape, dtype=dtype)
    weight, weight_npu = strided(shape[-1], dtype=dtype)
    with expect_vendor_calls(npu_rms_norm=fused, npu_add_rms_norm=fused):
        alone = ops.rms_norm(x_npu, weight_npu, 0.1)
        added = ops.add_rms_norm(x_npu, residual_npu, weight_npu, 0.1)
    assert_close(alone, reference.rms_norm(x, weight, 0.1))
    for actual, expected in zip(added, reference.add_rms_norm(x, residual, weight, 0.1), strict=True):
        assert_close(actual, expected)


def test_norms_of_mixed_dtypes_fall_back():
    (x, x_npu), (weight, weight_npu) = strided(3, 32, dtype=torch.float32), strided(32, dtype=torch.bfloat16)
    with expect_vendor_calls():
        alone = ops.rms_norm(x_npu, weight_npu, 1e-5)
        added, _ = ops.add_rms_norm(x_npu.bfloat16(), x_npu, weight_npu, 1e-5)
    assert_close(alone, reference.rms_norm(x, weight, 1e-5))
    assert_close(added, reference.add_rms_norm(x.bfloat16(), x, weight, 1e-5)[0])


def test_swiglu(dtype):
    x, x_npu = strided(7, 90, dtype=dtype)
    with expect_vendor_calls(npu_swiglu=1):
        actual = ops.swiglu(x_npu)
    assert_close(actual, reference.swiglu(x))


@pytest.mark.parametrize("axes", [0, 3])
@pytest.mark.parametrize(("head_dim", "scale", "fused"), [(64, 1.0, 1), (20, 0.9, 1), (64, 1.2, 0), (896, 1.0, 0)])
def test_rope(dtype, axes, head_dim, scale, fused):
    half = head_dim // 2
    rotary = Rotary(1e4 ** -(torch.arange(half) / half), scale, dtype, torch.arange(half) % 3)
    rotary_npu = replace(rotary, frequencies=upload(rotary.frequencies), axes=upload(rotary.axes))
    positions = torch.randint(5000, (axes, 9) if axes else (9,))
    (x, x_npu), positions_npu = strided(9, 3, head_dim, dtype=dtype), upload(positions)
    with expect_vendor_calls(npu_rotary_mul=fused):
        actual = ops.rope(x_npu, *ops.rope_table(positions_npu, rotary_npu))
    assert_close(actual, reference.rope(x, *reference.rope_table(positions, rotary)))


@pytest.mark.parametrize("wide_input", [False, True])
@pytest.mark.parametrize(
    ("count", "top_k", "normalize", "tokens"), [(8, 2, True, 13), (5, 3, False, 1), (1, 1, True, 4)]
)
def test_moe(dtype, count, top_k, normalize, tokens, wide_input):
    weights = [(torch.randn(count, *shape) / 6).to(dtype) for shape in ((32,), (48, 32), (32, 24))]
    x, x_npu = strided(tokens, 32, dtype=torch.float32 if wide_input else dtype)
    mixture = moe.moe(Experts(*map(upload, weights), top_k, normalize))
    grouped = {"npu_moe_init_routing_v2": 1, "npu_grouped_matmul": 2, "npu_moe_token_unpermute": 1}
    with expect_vendor_calls(npu_moe_gating_top_k_softmax=1, npu_swiglu=1, **(grouped if count > 1 else {})):
        actual = mixture(x_npu)
    assert_close(actual, reference.moe(x, Experts(*weights, top_k, normalize)), dtype)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "fits"),
    [(6, 2, 64, True), (2, 2, 128, True), (2, 1, 192, True), (4, 2, 80, False), (65, 1, 64, False)],
)
def test_paged_attention_reads_what_was_written(dtype, heads, kv_heads, head_dim, fits):
    layout = BatchLayout.of(RAGGED, attention.BLOCK)
    batch, batch_npu = layout.to_device(torch.clone), layout.to_device(upload)
    cache, cache_npu = caches(kv_heads, head_dim, dtype)
    qkv, qkv_npu = (
        part.split([heads, kv_heads, kv_heads], 1)
        for part in strided(len(layout.slots), heads + 2 * kv_heads, head_dim, dtype=dtype)
    )
    fused = fits and dtype != torch.float32
    assert attention.supports_fused_paging(dtype, heads, kv_heads, head_dim) == fused
    with expect_vendor_calls(npu_scatter_pa_kv_cache=1, **{FIA: fused}):
        attention.write_kv(*qkv_npu[1:], cache_npu, batch_npu)
        actual = attention.paged_attention(qkv_npu[0], cache_npu, batch_npu, 0.2)
    reference.write_kv(*qkv[1:], cache, batch)
    assert torch.equal(cache_npu.keys.cpu(), cache.keys) and torch.equal(cache_npu.values.cpu(), cache.values)
    assert_close(actual, reference.paged_attention(qkv[0], cache, batch, 0.2))


def test_paged_attention_over_other_blocks_falls_back_and_refuses_capture():
    layout = BatchLayout.of([([4, 2], 10, 20)], 16)
    batch_npu, (cache, cache_npu) = layout.to_device(upload), caches(2, 64, torch.float16, block=16)
    queries, queries_npu = strided(10, 2, 64, dtype=torch.float16)
    with expect_vendor_calls():
        actual = attention.paged_attention(queries_npu, cache_npu, batch_npu, 0.2)
    assert_close(actual, reference.paged_attention(queries, cache, layout.to_device(torch.clone), 0.2))
    with pytest.raises(RuntimeError, match="run it eagerly"), torch.npu.graph(torch.npu.NPUGraph()):
        attention.paged_attention(queries_npu, cache_npu, batch_npu, 0.2)


@pytest.mark.parametrize("by_head", [False, True])
@pytest.mark.parametrize(
    ("tokens", "context", "head_dim", "fits"),
    [(7, 19, 64, True), (1, 33, 80, True), (7, 19, 72, False), (2, 3, 528, False), (3, 0, 64, False)],
)
def test_dense_attention(dtype, tokens, context, head_dim, fits, by_head):
    pairs = [strided(2, *shape, head_dim, dtype=dtype) for shape in ((tokens, 6), (context, 2), (context, 2))]
    host, device = zip(*pairs, strict=True)
    if by_head:
        device = [part.transpose(1, 2).contiguous().transpose(1, 2) for part in device]
    with expect_vendor_calls(**{FIA: 2 * (fits and dtype != torch.float32)}):
        alone = attention.dense_attention(*device, 0.1)
        output, lse = attention.dense_attention_with_lse(*device, 0.1)
    expected, expected_lse = reference.dense_attention_with_lse(*host, 0.1)
    assert_close(alone, expected)
    assert_close(output, expected)
    assert_close(lse, expected_lse, dtype)


def test_a_captured_layer_follows_its_inputs_and_lengths(monkeypatch):
    monkeypatch.setattr(attention, "_masks", {})  # The capture is then the mask's first use.
    dtype, (_, cache) = torch.bfloat16, caches(2, 64, torch.bfloat16)
    weights = [upload((torch.randn(4, *shape) / 9).to(dtype)) for shape in ((128,), (32, 128), (128, 16))]
    mixture, gamma = moe.moe(Experts(*weights, 2, True)), upload(torch.randn(128).to(dtype))
    rotary = Rotary(upload(torch.rand(32)), 1.0, dtype)

    def layer(x, batch):
        heads = ops.rms_norm(x, gamma, 1e-5).unflatten(1, (2, 64))
        rotated = ops.rope(heads, *ops.rope_table(batch.context_lengths.long() - 1, rotary))
        attention.write_kv(rotated, heads, cache, batch)
        return mixture(
            ops.add_rms_norm(attention.paged_attention(rotated, cache, batch, 0.1).flatten(1), x, gamma, 0.1)[0]
        )

    def decode(*lengths):
        sequences = [([2 * at, 2 * at + 1], length - 1, length) for at, length in enumerate(lengths)]
        return BatchLayout.of(sequences, attention.BLOCK).to_device(upload)

    x, static, graph = upload(torch.zeros(2, 128, dtype=dtype)), decode(256, 256), torch.npu.NPUGraph()
    with torch.npu.graph(graph, auto_dispatch_capture=True):
        output = layer(x, static)
    for lengths in ([3, 128], [4, 129]):
        batch = decode(*lengths)
        x.copy_(torch.randn(2, 128))
        expected = layer(x, batch).cpu()
        static.slots.copy_(batch.slots)
        static.context_lengths.copy_(batch.context_lengths)
        graph.update(cpu_update_input=[{"actual_seq_lengths_kv": lengths}])
        graph.replay()
        assert_close(output, expected)
