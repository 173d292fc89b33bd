"""The reference ops against independent float64 NumPy versions, written as plain loops from the definitions."""

import numpy as np
import pytest
import torch

from omnirt.kernels import reference
from omnirt.kernels.operands import BatchLayout, Experts, KvLayer, Rotary

HEADS = pytest.mark.parametrize(("heads", "kv_heads"), [(4, 4), (6, 2)])
SCALE = 0.3


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def f64(*tensors):
    return [tensor.double().numpy() for tensor in tensors]


def assert_close(actual, expected, tolerance=2e-5):
    assert actual.shape == np.shape(expected)
    np.testing.assert_allclose(actual.double().numpy(), expected, atol=tolerance, rtol=tolerance)


def rms_norm(x, weight, eps):
    return np.array([weight * row / np.sqrt(row @ row / len(row) + eps) for row in x])


def swiglu(row):
    gate, up = np.split(row, 2)
    return gate / (1 + np.exp(-gate)) * up


def attend(query, keys, values):
    """One token's [heads, head_dim] over [context, kv_heads, head_dim]: the output and the log-sum-exp of each head."""
    outputs, sums = [], []
    for head, vector in enumerate(query):
        kv_head = head // (len(query) // keys.shape[1])
        weights = np.exp(keys[:, kv_head] @ vector * SCALE)
        outputs.append(weights @ values[:, kv_head] / weights.sum())
        sums.append(np.log(weights.sum()))
    return outputs, sums


def test_linear_multiplies_in_the_weights_dtype_and_answers_in_the_inputs():
    x, weight, bias = torch.randn(5, 7), torch.randn(3, 7), torch.randn(3)
    exact_x, exact_weight, exact_bias = f64(x, weight, bias)
    expected = np.array([[row @ output for output in exact_weight] for row in exact_x])
    assert_close(reference.linear(x, weight, bias), expected + exact_bias)
    narrow = reference.linear(x, weight.bfloat16())
    assert narrow.dtype is torch.float32 and narrow.equal(narrow.bfloat16().float())
    assert_close(narrow, expected, 0.05)


def test_int8_weights_are_the_nearest_levels_of_each_output():
    x, weight, bias = torch.randn(2, 9), torch.randn(1030, 9), torch.randn(1030)  # More outputs than one pass takes.
    weight[3] = 0
    levels, scales = reference.quantize(weight)
    exact_x, exact_weight, exact_bias = f64(x, weight, bias)
    steps = np.abs(exact_weight).max(1, keepdims=True) / 127
    restored = levels.numpy() * steps
    assert levels.dtype is torch.int8 and (np.abs(restored - exact_weight) <= 0.5001 * steps).all()
    assert_close(scales, steps[:, 0], 1e-7)
    assert_close(reference.int8_linear(x, levels, scales, bias, torch.float32), exact_x @ restored.T + exact_bias)


def test_rms_norm_with_and_without_a_residual():
    x, residual, weight = torch.randn(4, 10), torch.randn(4, 10), torch.randn(10)
    exact_x, exact_residual, exact_weight = f64(x, residual, weight)
    assert_close(reference.rms_norm(x, weight, 0.1), rms_norm(exact_x, exact_weight, 0.1))
    normalized, total = reference.add_rms_norm(x, residual, weight, 0.1)
    assert_close(total, exact_x + exact_residual)
    assert_close(normalized, rms_norm(exact_x + exact_residual, exact_weight, 0.1))


@pytest.mark.parametrize(
    ("axes", "scale"), [(None, 1.0), ([0, 2, 1, 2], 1.0), (None, 1.25)], ids=["rope", "m-rope", "yarn"]
)
def test_rope_is_a_complex_rotation_of_each_pair(axes, scale):
    x, frequencies, positions = torch.randn(5, 2, 8), 0.1 ** torch.arange(4.0), torch.randint(50, (3, 5))
    rotary = Rotary(frequencies, scale, torch.float32, axes and torch.tensor(axes))
    expected, exact_frequencies = f64(x, frequencies)
    for token, head, pair in np.ndindex(5, 2, 4):
        angle = int(positions[axes[pair] if axes else 0, token]) * exact_frequencies[pair]
        rotated = complex(*expected[token, head, [pair, pair + 4]]) * scale * np.exp(1j * angle)
        expected[token, head, [pair, pair + 4]] = rotated.real, rotated.imag
    assert_close(reference.rope(x, *reference.rope_table(positions if axes else positions[0], rotary)), expected)


def test_swiglu_gates_the_second_half_with_the_first():
    x = torch.randn(3, 12)
    assert_close(reference.swiglu(x), [swiglu(row) for row in f64(x)[0]])


@pytest.mark.parametrize("normalize", [False, True])
def test_moe_sums_each_tokens_best_experts(normalize):
    x, weights = torch.randn(9, 6), (torch.randn(5, 6), torch.randn(5, 8, 6) / 2, torch.randn(5, 6, 4) / 2)
    router, gate_up, down = f64(*weights)
    expected = []
    for token in f64(x)[0]:
        scores = np.exp(router @ token)
        best = np.argsort(scores)[-2:]
        total = scores[best].sum() if normalize else scores.sum()
        expected.append(sum(scores[e] / total * (down[e] @ swiglu(gate_up[e] @ token)) for e in best))
    assert_close(reference.moe(x, Experts(*weights, 2, normalize)), expected)


@HEADS
def test_paged_attention_is_causal_over_what_was_written_in_earlier_steps(heads, kv_heads):
    queries, (keys, values) = torch.randn(2, 11, heads, 8), torch.randn(2, 2, 11, kv_heads, 8)
    exact_queries, exact_keys, exact_values = f64(queries, keys, values)
    cache, tables = KvLayer(*torch.zeros(2, 6, 4, kv_heads, 8)), [[4, 0, 3], [5, 2, 1]]
    for starts, ends in [((0, 0), (5, 1)), ((5, 1), (10, 2)), ((10, 2), (11, 3))]:  # Prefills, a mix, decodes.
        batch = BatchLayout.of(zip(tables, starts, ends, strict=True), 4).to_device(torch.clone)
        new = [(sequence, position) for sequence in (0, 1) for position in range(starts[sequence], ends[sequence])]
        new_queries, new_keys, new_values = (torch.stack([t[at] for at in new]) for t in (queries, keys, values))
        reference.write_kv(new_keys, new_values, cache, batch)
        for sequence, position in new:
            slot = tables[sequence][position // 4], position % 4
            assert cache.keys[slot].equal(keys[sequence, position])
            assert cache.values[slot].equal(values[sequence, position])
        expected = [attend(exact_queries[s, p], exact_keys[s, : p + 1], exact_values[s, : p + 1])[0] for s, p in new]
        assert_close(reference.paged_attention(new_queries, cache, batch, SCALE), expected)


@HEADS
@pytest.mark.parametrize("max_scores", [2**24, 100], ids=["whole", "in parts"])
def test_dense_attention_and_its_log_sum_exp(heads, kv_heads, max_scores, monkeypatch):
    monkeypatch.setattr(reference, "_MAX_SCORES", max_scores)
    queries, (keys, values) = torch.randn(2, 3, heads, 8), torch.randn(2, 2, 7, kv_heads, 8)
    expected, expected_lse = np.empty(queries.shape), np.empty(queries.shape[:3])
    for batch, token in np.ndindex(2, 3):
        expected[batch, token], expected_lse[batch, token] = attend(
            *f64(queries[batch, token], keys[batch], values[batch])
        )
    assert_close(reference.dense_attention(queries, keys, values, SCALE), expected)
    output, lse = reference.dense_attention_with_lse(queries, keys, values, SCALE)
    assert_close(output, expected)
    assert_close(lse, expected_lse)
    output, lse = reference.dense_attention_with_lse(queries, keys[:, :0], values[:, :0], SCALE)
    assert not output.any() and lse.isneginf().all()


@pytest.mark.parametrize("top_k", [1, 7, 20])
@pytest.mark.parametrize("top_p", [0.05, 0.6, 1.0])
def test_least_kept_applies_top_k_and_then_top_p(top_k, top_p):
    weights, expected = torch.rand(6, 20), []
    for row in weights.tolist():
        candidates, kept = sorted(row, reverse=True)[:top_k], []
        while len(kept) < top_k and sum(kept) < top_p * sum(candidates):
            kept.append(candidates[len(kept)])
        expected.append([kept[-1]])
    assert reference.least_kept(weights, torch.full((6, 1), top_k), torch.full((6, 1), top_p)).tolist() == expected


def test_argmax_takes_the_first_of_equal_maxima():
    logits = torch.randint(4, (8, 30)).float()
    assert reference.argmax(logits).tolist() == [row.index(max(row)) for row in logits.tolist()]
