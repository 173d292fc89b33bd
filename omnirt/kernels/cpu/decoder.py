"""Runs a stack of decoder layers in one native call."""

from collections.abc import Iterator, Sequence
from ctypes import addressof
from dataclasses import dataclass
from itertools import chain
from operator import is_

import torch
from torch import Tensor

from omnirt.kernels.cpu import abi
from omnirt.kernels.cpu.attention import CheckedBatch, cache_struct, fits_panels
from omnirt.kernels.cpu.library import Library
from omnirt.kernels.cpu.linear import PackedMatrix
from omnirt.kernels.cpu.tensors import checked, require
from omnirt.kernels.operands import DecoderLayer, Experts, KvLayer, Mlp, PagedBatch


@dataclass(frozen=True, slots=True)
class _LayerShape:
    hidden: int
    intermediate_sizes: tuple[int, ...]  # of each MLP
    experts: int
    top_k: int
    heads: int
    kv_heads: int
    head_dim: int
    int8: bool

    def matrices(self) -> list[tuple[str, int, int, bool, bool]]:
        """List each matrix as (name, outputs, inputs, gated, int8), in the order of `_weights`."""
        hidden = self.hidden
        matrices = [
            ("qkv", (self.heads + 2 * self.kv_heads) * self.head_dim, hidden, False),
            ("output", hidden, self.heads * self.head_dim, False),
            *([("router", len(self.intermediate_sizes), hidden, False)] if self.experts else []),
            *(
                each
                for n in self.intermediate_sizes
                for each in (("gate_up", n, hidden, True), ("down", hidden, n, False))
            ),
        ]
        return [(*matrix, self.int8 and matrix[0] != "router") for matrix in matrices]


def _mlps(layer: DecoderLayer) -> list[Mlp]:
    if isinstance(layer.mlp, Mlp):
        return [layer.mlp]
    return [*map(Mlp, layer.mlp.gate_up, layer.mlp.down), *([layer.shared.mlp] if layer.shared else [])]


def _weights(layer: DecoderLayer) -> list[Tensor]:
    routers = []
    if isinstance(layer.mlp, Experts):
        routers = [torch.cat([layer.mlp.router, layer.shared.gate]) if layer.shared else layer.mlp.router]
    return [layer.qkv, layer.output, *routers, *(each for mlp in _mlps(layer) for each in (mlp.gate_up, mlp.down))]


def _fusable_shape(layer: DecoderLayer) -> _LayerShape | None:
    if not fits_panels(layer.qkv.dtype, layer.head_dim) or layer.heads % layer.kv_heads:
        return None
    norms = (layer.attention_norm, layer.mlp_norm, layer.query_norm, layer.key_norm)
    if any(norm is not None and norm.dtype is not torch.bfloat16 for norm in norms):
        return None
    experts, top_k = (len(layer.mlp.down), layer.mlp.top_k) if isinstance(layer.mlp, Experts) else (0, 0)
    if (experts and not 0 < top_k <= experts) or (layer.shared and not experts):
        return None
    intermediate_sizes = tuple(mlp.down.shape[1] for mlp in _mlps(layer))
    return _LayerShape(
        len(layer.output), intermediate_sizes, experts, top_k, layer.heads, layer.kv_heads, layer.head_dim, layer.int8
    )


def fuse_layers(library: Library, layers: Sequence[DecoderLayer]) -> "FusedLayers | None":
    """Pack the layers. Return None unless they are bfloat16, of one shape, with a head_dim that the cache supports."""
    shapes = {_fusable_shape(layer) for layer in layers}
    shape = shapes.pop() if len(shapes) == 1 else None
    return None if shape is None else FusedLayers(library, layers, shape)


class FusedLayers:
    """Packed decoder layers. It owns all the memory that the C structs point to."""

    def __init__(self, library: Library, layers: Sequence[DecoderLayer], shape: _LayerShape) -> None:
        self._library = library
        self._shape = shape
        self._last_cache: tuple[list[KvLayer], object] = [], None
        matrices = [list(self._matrices(layer)) for layer in layers]
        PackedMatrix.pack(list(chain(*matrices)))
        self._owned: list[object] = [matrices]
        self._layers = (abi.Layer * len(layers))(*map(self._struct, layers, matrices))

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor, cache: Sequence[KvLayer], batch: PagedBatch) -> Tensor:
        """Return the residual stream after the last layer, in float32."""
        shape, tokens, count = self._shape, hidden.shape[0], len(self._layers)
        require("hidden", hidden, hidden.dtype, tokens, shape.hidden)
        cos = checked("cos", cos, torch.float32, tokens, shape.head_dim // 2)
        sin = checked("sin", sin, torch.float32, tokens, shape.head_dim // 2)
        caches, checked_batch = self._caches(cache), CheckedBatch(batch, tokens)
        residual = hidden.detach().to(torch.float32, copy=True).contiguous()
        if tokens:
            tensors = (residual.data_ptr(), cos.data_ptr(), sin.data_ptr())
            self._library.call("layers", self._layers, caches, count, addressof(checked_batch.struct), *tensors)
        return residual

    def _caches(self, cache: Sequence[KvLayer]) -> object:
        """Check the caches and reuse the result, since a stage passes the same ones at every step."""
        if len(cache) != (count := len(self._layers)):
            raise ValueError(f"{count} layers need as many caches, not {len(cache)}")
        last_layers, structs = self._last_cache
        if not (last_layers and all(map(is_, cache, last_layers))):
            blocks, shape = cache[0].keys.shape[0], self._shape
            structs = (abi.Cache * count)(
                *[cache_struct(each, blocks, shape.kv_heads, shape.head_dim) for each in cache]
            )
            self._last_cache = list(cache), structs
        return structs

    def _matrices(self, layer: DecoderLayer) -> Iterator[PackedMatrix]:
        for (name, outputs, inputs, gated, int8), weight in zip(self._shape.matrices(), _weights(layer), strict=True):
            require(name, weight, torch.bfloat16, 2 * outputs if gated else outputs, inputs)
            yield PackedMatrix(self._library, weight, layer.qkv_bias if name == "qkv" else None, gated, int8)

    def _struct(self, layer: DecoderLayer, matrices: list[PackedMatrix]) -> abi.Layer:
        shape, structs = self._shape, [matrix.struct for matrix in matrices]
        first = -2 * len(shape.intermediate_sizes)
        mlps = (abi.Mlp * len(shape.intermediate_sizes))(*map(abi.Mlp, structs[first::2], structs[first + 1 :: 2]))
        self._owned.append(mlps)
        packed = abi.Layer(*structs[:first], mlps=addressof(mlps), heads=layer.heads, eps=layer.eps)
        if isinstance(layer.mlp, Experts):
            packed.experts, packed.top_k, packed.normalize = shape.experts, shape.top_k, layer.mlp.normalize
        packed.attention_norm = self._keep_norm("attention_norm", layer.attention_norm, shape.hidden)
        packed.mlp_norm = self._keep_norm("mlp_norm", layer.mlp_norm, shape.hidden)
        packed.query_norm = self._keep_norm("query_norm", layer.query_norm, shape.head_dim)
        packed.key_norm = self._keep_norm("key_norm", layer.key_norm, shape.head_dim)
        return packed

    def _keep_norm(self, name: str, weight: Tensor | None, width: int) -> int | None:
        if weight is None:
            return None
        # A copy, since a view would keep its whole checkpoint mapped.
        copy = checked(name, weight, torch.bfloat16, width).detach().clone()
        self._owned.append(copy)
        return copy.data_ptr()
