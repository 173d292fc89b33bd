import weakref
from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from omnirt.kernels import reference
from omnirt.kernels.cpu.attention import paged_attention
from omnirt.kernels.cpu.decoder import fuse_layers
from omnirt.kernels.operands import DecoderLayer, Experts, Mlp, SharedExpert


def random_layer(hidden=64, inner=96, heads=4, kv_heads=2, head_dim=16, biased=False, normed=False):
    def matrix(outputs, inputs):
        return (torch.randn(outputs, inputs) * inputs**-0.5).bfloat16()

    def gain(width):
        return (torch.rand(width) + 0.5).bfloat16()

    qkv_width = (heads + 2 * kv_heads) * head_dim
    return DecoderLayer(
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        eps=0.05,
        attention_norm=gain(hidden),
        qkv=matrix(qkv_width, hidden),
        qkv_bias=torch.randn(qkv_width).bfloat16() if biased else None,
        query_norm=gain(head_dim) if normed else None,
        key_norm=gain(head_dim) if normed else None,
        output=matrix(hidden, heads * head_dim),
        mlp_norm=gain(hidden),
        mlp=Mlp(matrix(2 * inner, hidden), matrix(hidden, inner)),
    )


def sparse_layer(hidden=64, inner=40, experts=5, top_k=2, normalize=True, shared=0):
    each = [random_layer(hidden, inner).mlp for _ in range(experts)]
    router = (2 * torch.randn(experts + 1, hidden) * hidden**-0.5).bfloat16()
    weights = torch.stack([one.gate_up for one in each]), torch.stack([one.down for one in each])
    layer = replace(random_layer(hidden), mlp=Experts(router[1:], *weights, top_k, normalize))
    return replace(layer, shared=SharedExpert(random_layer(hidden, shared).mlp, router[:1])) if shared else layer


def random_step(tokens, hidden=64, head_dim=16):
    angles = torch.rand(tokens, head_dim // 2) * 6
    return torch.randn(tokens, hidden).bfloat16(), angles.cos(), angles.sin()


def run_in_float32(layers, x, cos, sin, caches, batch):
    x = x.float()
    for layer, cache in zip(layers, caches, strict=True):
        bias = None if layer.qkv_bias is None else layer.qkv_bias.float()
        qkv = reference.linear(reference.rms_norm(x, layer.attention_norm, layer.eps), layer.qkv.float(), bias)
        heads = [layer.heads, layer.kv_heads, layer.kv_heads]
        queries, keys, values = qkv.unflatten(1, (-1, layer.head_dim)).split(heads, dim=1)
        if layer.query_norm is not None:
            queries = reference.rms_norm(queries, layer.query_norm, layer.eps)
            keys = reference.rms_norm(keys, layer.key_norm, layer.eps)
        reference.write_kv(reference.rope(keys, cos, sin), values, cache, batch)
        attended = reference.paged_attention(reference.rope(queries, cos, sin), cache, batch, layer.head_dim**-0.5)
        x = x + reference.linear(attended.flatten(1), layer.output.float())
        gate_up = reference.linear(reference.rms_norm(x, layer.mlp_norm, layer.eps), layer.mlp.gate_up.float())
        x = x + reference.linear(reference.swiglu(gate_up), layer.mlp.down.float())
    return x


@pytest.mark.parametrize(
    ("hidden", "inner", "heads", "kv_heads", "head_dim", "biased", "normed"),
    [
        (64, 96, 4, 2, 16, False, False),
        (72, 100, 3, 1, 48, True, False),
        (45, 37, 2, 2, 64, False, True),
        (130, 23, 7, 1, 32, True, True),
    ],
)
def test_mixed_steps_match_the_reference(library, make_pages, hidden, inner, heads, kv_heads, head_dim, biased, normed):
    layers = [random_layer(hidden, inner, heads, kv_heads, head_dim, biased, normed) for _ in range(2)]
    stack, pages = fuse_layers(library, layers), make_pages([161, 34, 3])
    caches = [pages.poisoned_cache(kv_heads, head_dim) for _ in layers]
    wide_caches = [pages.poisoned_cache(kv_heads, head_dim, torch.float32) for _ in layers]
    for spans in [
        {0: (0, 130), 1: (0, 31), 2: (0, 1)},
        {1: (31, 32), 0: (130, 160), 2: (1, 2)},
        {0: (160, 161), 1: (32, 33), 2: (2, 3)},
        {1: (33, 34)},
    ]:
        batch = pages.batch(spans)
        step = random_step(len(batch.slots), hidden, head_dim)
        actual, expected = stack(*step, caches, batch), run_in_float32(layers, *step, wide_caches, batch)
        assert_close(actual, expected, atol=0.06, rtol=0)
        assert (actual - expected).norm() < 0.008 * expected.norm()

    queries = torch.randn(1, heads, head_dim).bfloat16()
    from_fused_cache = paged_attention(library, queries, caches[0], batch, 0.1).float()
    expected = reference.paged_attention(queries.float(), wide_caches[0], batch, 0.1)
    assert_close(from_fused_cache, expected, atol=0.02, rtol=0)


@pytest.mark.parametrize(
    ("hidden", "inner", "experts", "top_k", "normalize", "shared"),
    [(64, 40, 5, 2, True, 0), (45, 17, 37, 6, False, 70), (72, 48, 2, 2, True, 9), (64, 16, 1, 1, False, 0)],
)
@pytest.mark.parametrize("tokens", [1, 13, 400])
def test_experts_match_the_reference(library, make_pages, tokens, hidden, inner, experts, top_k, normalize, shared):
    layer = sparse_layer(hidden, inner, experts, top_k, normalize, shared)
    # Without attention or a gain, the tokens that the experts get are known exactly, and so are their choices.
    layer = replace(layer, output=layer.output * 0, mlp_norm=torch.ones(hidden).bfloat16(), eps=0.0)
    pages, (x, cos, sin) = make_pages([tokens]), random_step(tokens, hidden)
    x = x.sign().float()
    actual = (
        fuse_layers(library, [layer])(x, cos, sin, [pages.poisoned_cache(2, 16)], pages.batch({0: (0, tokens)})) - x
    )
    wide = {name: getattr(layer.mlp, name).float() for name in ("router", "gate_up", "down")}
    ordered = (x @ wide["router"].T).sort(descending=True).values
    untied = ordered[:, top_k - 1] > ordered[:, top_k] if experts > top_k else torch.ones(tokens, dtype=torch.bool)
    expected = reference.moe(x, replace(layer.mlp, **wide))
    if shared:
        output = reference.swiglu(x @ layer.shared.mlp.gate_up.float().T) @ layer.shared.mlp.down.float().T
        expected += output * (x @ layer.shared.gate.float().T).sigmoid()
    assert untied.float().mean() > 0.9
    assert_close(actual[untied], expected[untied], atol=0.01, rtol=0)


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("tokens", [1, 29])
def test_int8_layers_equal_those_whose_weights_lie_on_the_levels(library, make_pages, sparse, tokens):
    def on_levels(weight, nudge=0.0):
        levels = (weight.float() * 256).round().clamp(-60, 60) + nudge
        levels[..., 0] = 127
        return (levels * 2.0 ** -(8 + torch.arange(weight.shape[-2]) % 3)[:, None]).bfloat16()

    def run(int8, nudge):
        mlp = replace(layer.mlp, **{name: on_levels(getattr(layer.mlp, name), nudge) for name in ("gate_up", "down")})
        own = replace(layer, qkv=on_levels(layer.qkv, nudge), output=on_levels(layer.output, nudge), mlp=mlp, int8=int8)
        return fuse_layers(library, [own])(*step, [pages.poisoned_cache(2, 16)], pages.batch({0: (0, tokens)}))

    layer = sparse_layer(45, 37) if sparse else random_layer(45, 37, biased=True)
    pages, step = make_pages([tokens]), random_step(tokens, 45)
    assert torch.equal(run(True, 0.25), run(False, 0)) and not torch.equal(run(False, 0.25), run(False, 0))


def test_a_nan_token_affects_no_other_through_the_experts(library, make_pages):
    stack, pages, (x, cos, sin) = fuse_layers(library, [sparse_layer(shared=8)]), make_pages([1, 1]), random_step(2)
    batch = pages.batch({0: (0, 1), 1: (0, 1)})
    clean = stack(x, cos, sin, [pages.poisoned_cache(2, 16)], batch)
    x[0] = torch.nan
    spoilt = stack(x, cos, sin, [pages.poisoned_cache(2, 16)], batch)
    assert spoilt[0].isnan().all() and torch.equal(spoilt[1], clean[1])


@pytest.mark.parametrize("threads", [1, 2, 7])
@pytest.mark.parametrize("sparse", [False, True])
def test_a_token_does_not_depend_on_its_batch_its_chunk_or_the_threads(
    library, make_pages, set_threads, threads, sparse
):
    layers = [sparse_layer(shared=24) if sparse else random_layer(normed=True) for _ in range(3)]
    stack, pages = fuse_layers(library, layers), make_pages([41, 20])
    step = random_step(61)
    caches = [pages.poisoned_cache(2, 16) for _ in range(3)]
    alone = [
        stack(*(part[start:end] for part in step), caches, pages.batch({0: (start, end)}))
        for start, end in [(0, 17), (17, 40), (40, 41)]
    ]
    set_threads(threads)
    caches = [pages.poisoned_cache(2, 16) for _ in range(3)]
    assert torch.equal(stack(*step, caches, pages.batch({0: (0, 41), 1: (0, 20)}))[:41], torch.cat(alone))


def test_a_float32_input_is_left_unchanged(library, make_pages):
    pages, (x, cos, sin) = make_pages([3]), random_step(3)
    wide = x.float()
    fuse_layers(library, [random_layer()])(wide, cos, sin, [pages.poisoned_cache(2, 16)], pages.batch({0: (0, 3)}))
    assert torch.equal(wide, x.float())


def test_the_original_weights_are_not_kept(library):
    layer = random_layer()
    originals = [weakref.ref(part.untyped_storage()) for part in (layer.qkv, layer.mlp.down, layer.mlp_norm)]
    stack = fuse_layers(library, [layer])
    del layer
    assert stack is not None
    assert [original() for original in originals] == [None] * 3


def test_layers_that_cannot_be_fused_are_declined(library):
    layer = random_layer()
    experts = Experts(torch.ones(2, 64), torch.ones(2, 8, 64), torch.ones(2, 64, 4), top_k=1, normalize=True)
    assert fuse_layers(library, [layer, replace(layer, mlp=experts)]) is None
    assert fuse_layers(library, [replace(layer, qkv=layer.qkv.float())]) is None
    assert fuse_layers(library, [random_layer(head_dim=24)]) is None
    assert fuse_layers(library, [layer, random_layer(inner=32)]) is None
    assert fuse_layers(library, []) is None


def test_wrong_operands_are_refused_before_the_cache_is_written(library, make_pages):
    stack, pages, (x, cos, sin) = fuse_layers(library, [random_layer()]), make_pages([3]), random_step(3)
    cache, batch = pages.poisoned_cache(2, 16), pages.batch({0: (0, 3)})
    for message, operands in {
        "hidden must be": (x[:, :60], cos, sin, [cache], batch),
        "cos must be": (x, cos[:2], sin, [cache], batch),
        "as many caches": (x, cos, sin, [], batch),
        "cache must be": (x, cos, sin, [pages.poisoned_cache(1, 16)], batch),
        "slot lies outside": (x, cos, sin, [cache], replace(batch, slots=batch.slots + 31)),
        "block outside": (x, cos, sin, [cache], replace(batch, block_tables=batch.block_tables + 1)),
    }.items():
        with pytest.raises((ValueError, IndexError), match=message):
            stack(*operands)
    assert cache.keys.isnan().all()
    with pytest.raises(ValueError, match="output must be"):
        fuse_layers(library, [replace(random_layer(), output=torch.ones(64, 48).bfloat16())])
