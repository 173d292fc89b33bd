"""A run of dense decoder layers as one native call."""

from collections.abc import Sequence
from ctypes import addressof
from dataclasses import dataclass

import torch
from torch import Tensor

from omnirt.kernels.cpu import abi
from omnirt.kernels.cpu.attention import CheckedBatch, cache_struct, fits_panels
from omnirt.kernels.cpu.library import Library
from omnirt.kernels.cpu.linear import PackedMatrix, packed_size
from omnirt.kernels.cpu.tensors import checked, map_dense, require
from omnirt.kernels.operands import DecoderLayer, KvLayer, Mlp, PagedBatch


@dataclass(frozen=True, slots=True)
class _Shape:
    hidden: int
    inner: int
    heads: int
    kv_heads: int
    head_dim: int

    def matrices(self) -> list[tuple[int, int, bool]]:
        """Outputs, inputs and gating of qkv, output, gate_up and down."""
        return [
            ((self.heads + 2 * self.kv_heads) * self.head_dim, self.hidden, False),
            (self.hidden, self.heads * self.head_dim, False),
            (self.inner, self.hidden, True),
            (self.hidden, self.inner, False),
        ]


def _fusable_shape(layer: DecoderLayer) -> _Shape | None:
    if not isinstance(layer.mlp, Mlp) or not fits_panels(layer.qkv.dtype, layer.head_dim):
        return None
    norms = (layer.attention_norm, layer.mlp_norm, layer.query_norm, layer.key_norm)
    if layer.heads % layer.kv_heads or any(norm is not None and norm.dtype is not torch.bfloat16 for norm in norms):
        return None
    hidden, inner = layer.mlp.down.shape
    return _Shape(hidden, inner, layer.heads, layer.kv_heads, layer.head_dim)


def fuse_layers(library: Library, layers: Sequence[DecoderLayer]) -> "FusedLayers | None":
    """None unless the layers are dense, in bfloat16 and of one shape, with a head_dim that the cache can hold."""
    shapes = {_fusable_shape(layer) for layer in layers}
    shape = shapes.pop() if len(shapes) == 1 else None
    return None if shape is None else FusedLayers(library, layers, shape)


class FusedLayers:
    def __init__(self, library: Library, layers: Sequence[DecoderLayer], shape: _Shape) -> None:
        self._library = library
        self._shape = shape
        self._owned: list[PackedMatrix | Tensor] = []
        # One mapping in the order of use, so that a step reads it from end to end.
        size = sum(packed_size(*matrix) for matrix in shape.matrices())
        memory = map_dense(len(layers) * size, torch.bfloat16).split(size)
        self._layers = (abi.Layer * len(layers))(*map(self._pack, layers, memory))

    def __call__(self, hidden: Tensor, cos: Tensor, sin: Tensor, cache: Sequence[KvLayer], batch: PagedBatch) -> Tensor:
        """The residual stream after the last layer, in float32."""
        shape, rows, count = self._shape, hidden.shape[0], len(self._layers)
        if len(cache) != count:
            raise ValueError(f"{count} layers need as many caches, not {len(cache)}")
        require("hidden", hidden, hidden.dtype, rows, shape.hidden)
        cos = checked("cos", cos, torch.float32, rows, shape.head_dim // 2)
        sin = checked("sin", sin, torch.float32, rows, shape.head_dim // 2)
        blocks = cache[0].keys.shape[0]
        caches = (abi.Cache * count)(*[cache_struct(layer, blocks, shape.kv_heads, shape.head_dim) for layer in cache])
        places = CheckedBatch(batch, rows)
        residual = hidden.detach().to(torch.float32, copy=True).contiguous()
        if rows:
            tensors = (residual.data_ptr(), cos.data_ptr(), sin.data_ptr())
            self._library.call("layers", self._layers, caches, count, addressof(places.struct), *tensors)
        return residual

    def _pack(self, layer: DecoderLayer, memory: Tensor) -> abi.Layer:
        assert isinstance(layer.mlp, Mlp)
        shape = self._shape
        weights = {"qkv": layer.qkv, "output": layer.output, "gate_up": layer.mlp.gate_up, "down": layer.mlp.down}
        places = memory.split([packed_size(*matrix) for matrix in shape.matrices()])
        packed = abi.Layer(heads=layer.heads, eps=layer.eps)
        for name, (outputs, inputs, gated), panels in zip(weights, shape.matrices(), places, strict=True):
            require(name, weights[name], torch.bfloat16, 2 * outputs if gated else outputs, inputs)
            bias = layer.qkv_bias if name == "qkv" else None
            matrix = PackedMatrix(self._library, weights[name], bias, panels, gated)
            self._owned.append(matrix)
            setattr(packed, name, matrix.struct)
        packed.attention_norm = self._keep_norm("attention_norm", layer.attention_norm, shape.hidden)
        packed.mlp_norm = self._keep_norm("mlp_norm", layer.mlp_norm, shape.hidden)
        packed.query_norm = self._keep_norm("query_norm", layer.query_norm, shape.head_dim)
        packed.key_norm = self._keep_norm("key_norm", layer.key_norm, shape.head_dim)
        return packed

    def _keep_norm(self, name: str, weight: Tensor | None, width: int) -> int | None:
        if weight is None:
            return None
        # A copy, since a view would keep its whole checkpoint mapped.
        kept = checked(name, weight, torch.bfloat16, width).detach().clone()
        self._owned.append(kept)
        return kept.data_ptr()
