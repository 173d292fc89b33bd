"""Each op of a platform against the reference in float32, on ragged shapes and strided views, in each of its dtypes."""

from collections.abc import Callable, Iterator
from functools import partial
from itertools import pairwise

import pytest
import torch
from torch import Tensor

from omnirt.core.scheduler import SchedulerConfig
from omnirt.device.platform import KvShape, Platform
from omnirt.kernels import reference
from omnirt.kernels.operands import BatchLayout, Experts, KvLayer, Rotary
from omnirt.testing.probes import Vocoder

BOUNDS = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""How far an op's result may be from the reference's, as a share of the largest value."""

_HEADS = [(6, 2, 64), (4, 4, 128), (2, 1, 40)]  # heads, KV heads, head_dim


class Trial:
    """Makes inputs that one dtype holds exactly, and compares results."""

    def __init__(self, platform: Platform, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.largest_error = 0.0
        self._platform = platform
        self._generator = torch.Generator().manual_seed(0)

    def random(self, *shape: int, scale: float = 1.0) -> Tensor:
        return (scale * torch.randn(shape, generator=self._generator)).to(self.dtype).float()

    def order(self, count: int) -> Tensor:
        return torch.randperm(count, generator=self._generator)

    def put(self, tensor: Tensor) -> Tensor:
        return self._platform.upload(tensor.to(self.dtype, copy=True))

    def compare(self, actual: Tensor, expected: Tensor, dtype: torch.dtype | None = None) -> None:
        assert (actual.shape, actual.dtype) == (expected.shape, dtype or self.dtype)
        error = float((actual.cpu().float() - expected).abs().max() / expected.abs().max())
        assert error <= BOUNDS[self.dtype], f"off by {error:.2g} of the largest value in {self.dtype}"
        self.largest_error = max(self.largest_error, error)


class OpParity:
    @pytest.fixture
    def trials(self, platform: Platform, request: pytest.FixtureRequest) -> Iterator[list[Trial]]:
        trials = [Trial(platform, dtype) for dtype in platform.dtypes()]
        with torch.inference_mode():
            yield trials
        request.node.user_properties.append(("largest_error", max(trial.largest_error for trial in trials)))

    def test_linear(self, platform: Platform, trials: list[Trial]) -> None:
        for trial in trials:
            x, weight, bias = trial.random(2, 19, 72), trial.random(45, 72), trial.random(45)
            layer = platform.linear(trial.put(weight), trial.put(bias))
            trial.compare(layer(trial.put(x)), reference.linear(x, weight, bias))
            trial.compare(layer(trial.put(x[0]).float()), reference.linear(x[0], weight, bias), torch.float32)

    def test_prefetch(self, platform: Platform, trials: list[Trial]) -> None:
        for trial in trials:
            weights = trial.random(3, 45, 72).to(trial.dtype)
            views = weights[0], weights[1, :, 8:40], weights[2, 5]
            arrivals = [platform.prefetch(*views[:2]), platform.prefetch(views[2])]
            for copy, view in zip((copy for arrival in arrivals for copy in arrival()), views, strict=True):
                assert copy.is_contiguous() and copy.device.type == platform.device.type
                trial.compare(copy, view.float())

    def test_int8_linear(self, platform: Platform, trials: list[Trial]) -> None:
        for trial in trials:
            x, weight, bias = trial.random(2, 19, 72), trial.random(45, 72), trial.random(45)
            expected = reference.int8_linear(x, *reference.quantize(weight), bias, torch.float32)
            trial.compare(platform.int8_linear(trial.put(weight), trial.put(bias))(trial.put(x)), expected)

    def test_rms_norm(self, platform: Platform, trials: list[Trial]) -> None:
        for trial in trials:
            x, weight = trial.random(13, 5, 80), trial.random(80)
            actual = platform.rms_norm(trial.put(x)[:, 1:4], trial.put(weight), 0.1)
            trial.compare(actual, reference.rms_norm(x[:, 1:4], weight, 0.1))

    def test_add_rms_norm(self, platform: Platform, trials: list[Trial]) -> None:
        for trial in trials:
            inputs = trial.random(13, 200), trial.random(13, 200), trial.random(200)
            x, residual, weight = map(trial.put, inputs)
            actual = *platform.add_rms_norm(x, residual, weight, 0.1), x, residual
            for pair in zip(actual, (*reference.add_rms_norm(*inputs, 0.1), *inputs[:2]), strict=True):
                trial.compare(*pair)

    @pytest.mark.parametrize(
        ("axes", "scale"), [(None, 1.0), (torch.arange(32) % 3, 1.0), (None, 1.25)], ids=["rope", "m-rope", "yarn"]
    )
    def test_rope(self, platform: Platform, trials: list[Trial], axes: Tensor | None, scale: float) -> None:
        frequencies = 1e-4 ** (torch.arange(32) / 32)
        for trial in trials:
            x, positions = trial.random(11, 5, 64), trial.order(33).view(3, 11) * 7
            positions = positions[0] if axes is None else positions
            rotary = Rotary(
                platform.upload(frequencies), scale, trial.dtype, axes if axes is None else platform.upload(axes)
            )
            actual = platform.rope(trial.put(x)[:, 2:], *platform.rope_table(platform.upload(positions), rotary))
            table = reference.rope_table(positions, Rotary(frequencies, scale, torch.float32, axes))
            trial.compare(actual, reference.rope(x[:, 2:], *table))

    def test_swiglu(self, platform: Platform, trials: list[Trial]) -> None:
        for trial in trials:
            x = trial.random(7, 2 * 168)
            trial.compare(platform.swiglu(trial.put(x)), reference.swiglu(x))

    @pytest.mark.parametrize(("rows", "normalize"), [(1, True), (37, False)])
    def test_moe(self, platform: Platform, trials: list[Trial], rows: int, normalize: bool) -> None:
        for trial in trials:
            # The router reads scores that are well apart from the input, so that rounding cannot change its choice.
            x = trial.random(rows, 96)
            x[:, :6] = torch.stack([trial.order(6) for _ in range(rows)]) / 2
            weights = torch.eye(6, 96), trial.random(6, 96, 96, scale=0.1), trial.random(6, 96, 48, scale=0.1)
            router, gate_up, down = map(trial.put, weights)
            actual = platform.moe(Experts(router, gate_up, down, 2, normalize))(trial.put(x))
            trial.compare(actual, reference.moe(x, Experts(*weights, 2, normalize)))

    @pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), _HEADS)
    def test_kv_write_and_paged_attention(
        self, platform: Platform, trials: list[Trial], heads: int, kv_heads: int, head_dim: int
    ) -> None:
        size = platform.block_size
        blocks = 3 * (3 + 10 // size)
        steps = [  # Each sequence's length after each step: prefills, then a mix with decodes, then decodes alone.
            [0, 0, 0],
            [size + 3, 2 * size - 1, 1],
            [2 * size + 9, 2 * size, 4],
            [2 * size + 10, 2 * size + 1, 5],
        ]
        for trial in trials:
            metadata = platform.runner_class()(
                Vocoder(), platform, SchedulerConfig(1, 1), trial.dtype
            ).attention_metadata
            (cache,) = platform.allocate_kv(KvShape(1, kv_heads, head_dim), blocks, trial.dtype)
            exact = KvLayer(*torch.zeros(2, blocks, size, kv_heads, head_dim))
            tables = trial.order(blocks).view(3, -1).tolist()
            for starts, ends in pairwise(steps):
                layout = BatchLayout.of(zip(tables, starts, ends, strict=True), size)
                qkv, parts = (
                    trial.random(len(layout.slots), heads + 2 * kv_heads, head_dim),
                    [heads, kv_heads, kv_heads],
                )
                (queries, keys, values), batch = trial.put(qkv).split(parts, 1), metadata(layout)
                platform.write_kv(keys, values, cache, batch)
                actual = platform.paged_attention(queries, cache, batch, 0.2)
                (queries, keys, values), batch = qkv.split(parts, 1), layout.to_device(torch.clone)
                reference.write_kv(keys, values, exact, batch)
                trial.compare(actual, reference.paged_attention(queries, exact, batch, 0.2))

    @pytest.mark.parametrize(("heads", "kv_heads", "head_dim"), _HEADS)
    def test_dense_attention_and_lse(
        self, platform: Platform, trials: list[Trial], heads: int, kv_heads: int, head_dim: int
    ) -> None:
        for trial in trials:
            context = trial.random(2, 2, 70, kv_heads, head_dim)
            inputs = trial.random(2, 5, heads, head_dim), context[0], context[1]
            queries, keys, values = map(trial.put, inputs)
            expected, expected_lse = reference.dense_attention_with_lse(*inputs, scale=0.2)
            trial.compare(platform.dense_attention(queries, keys, values, 0.2), expected)
            actual, lse = platform.dense_attention_with_lse(queries, keys, values, 0.2)
            trial.compare(actual, expected)
            trial.compare(lse, expected_lse, torch.float32)
            actual, lse = platform.dense_attention_with_lse(queries, keys[:, :0], values[:, :0], 0.2)
            assert not actual.cpu().any() and lse.cpu().isneginf().all()

    def test_argmax_top_k_and_top_p(self, platform: Platform) -> None:
        weights = torch.tensor([[1.0, 4, 2, 4, 9], [8, 8, 4, 2, 1], [1, 2, 3, 4, 5], [1, 2, 3, 4, 5]])
        top_k, top_p = torch.tensor([[2], [5], [3], [5]]), torch.tensor([[1.0], [0.8], [0.7], [1.0]])
        assert platform.argmax(platform.upload(weights)).tolist() == [4, 0, 4, 4]
        assert platform.least_kept(*map(platform.upload, (weights, top_k, top_p))).tolist() == [[4], [4], [4], [1]]

    def test_graphed_step(self, platform: Platform, trials: list[Trial]) -> None:
        for trial in trials:
            weight = trial.random(64, 32)
            step = platform.graphed(partial(_gated, platform, platform.linear(trial.put(weight))))
            inputs = [(trial.random(rows, width, 32), trial.random(rows, 1, 1)) for rows, width in _SHAPES]
            results = [step(*map(trial.put, each)) for each in inputs]  # A later call must leave them alone.
            for actual, (x, gain) in zip(results, inputs, strict=True):
                trial.compare(actual, reference.swiglu(reference.linear(x, weight)) * gain)

    def test_graphed_step_that_attends(self, platform: Platform, trials: list[Trial]) -> None:
        for trial in trials:
            step = platform.graphed(partial(platform.dense_attention, scale=0.2))
            for _ in range(2):
                queries, keys, values = trial.random(3, 2, 5, 2, 64)
                actual = step(*map(trial.put, (queries, keys, values)))
                trial.compare(actual, reference.dense_attention(queries, keys, values, 0.2))


_SHAPES = [(4, 2), (3, 2), (3, 5), (1, 2), (4, 2), (300, 1)]


def _gated(platform: Platform, layer: Callable[[Tensor], Tensor], x: Tensor, gain: Tensor) -> Tensor:
    return platform.swiglu(layer(x)) * gain
