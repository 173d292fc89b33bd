"""Sends the attention of a DiT's own processors through the platform, and over the ranks that share its rows."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from omnirt.models.common.diffusion.modules import Forward, around
from omnirt.models.common.diffusion.rows import Rows
from omnirt.parallel.usp import usp_attention
from omnirt.pipelines.diffusion import LoadContext


class _Diverted(TorchFunctionMode):
    def __init__(self, attend: Forward) -> None:
        super().__init__()
        self._attend, self.attended = attend, False

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is F.scaled_dot_product_attention:
            self.attended = True
            return self._attend(*args, **kwargs or {})
        if func is Tensor.reshape and not args[0].numel() and -1 in args[1:]:
            # A short prompt leaves a rank no rows of text, and then torch cannot tell what -1 stands for.
            width = math.prod(filter(None, args[0].shape)) // -math.prod(filter(None, args[1:]))
            return args[0].reshape([width if size == -1 else size for size in args[1:]])
        return func(*args, **kwargs or {})


@dataclass(frozen=True, slots=True)
class _Unmasked:
    """Of one sample."""

    rows: Tensor  # this rank's keys that are no padding
    lengths: Sequence[int]  # how many each rank has


class Attention:
    def __init__(self, root: nn.Module, blocks: Sequence[nn.Module], rows: Rows, studio: LoadContext) -> None:
        """Only in `blocks` are rows shared out; and even there, every rank has all the keys of a cross-attention."""
        self._rows, self._mesh, self._platform = rows, studio.mesh, studio.platform
        self._unmasked: dict[tuple[bool, torch.Size], list[_Unmasked]] = {}
        inside = {module for block in blocks for module in block.modules()} if self._mesh.sequence.size > 1 else ()
        for module in root.modules():
            if hasattr(module, "processor"):
                shared = module in inside and not getattr(module, "is_cross_attention", False)
                around(module, partial(self._divert, shared))

    def forget(self) -> None:
        self._unmasked.clear()

    def _divert(self, shared: bool, forward: Forward, /, *args: Any, **kwargs: Any) -> Any:
        with _Diverted(partial(self._attend, shared)) as mode:
            output = forward(*args, **kwargs)
        if not mode.attended:
            raise NotImplementedError("this DiT attends by other means than scaled_dot_product_attention")
        return output

    def _attend(
        self,
        shared: bool,
        query: Tensor,  # [batch, heads, rows, head_dim]
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        padding = attn_mask is None or (attn_mask.dtype is torch.bool and attn_mask.shape[1:-1] == (1, 1))
        if is_causal or not padding:
            raise NotImplementedError("a DiT's attention may mask nothing but keys that are padding")
        scale = query.shape[-1] ** -0.5 if scale is None else scale
        q, k, v = (part.transpose(1, 2) for part in (query, key, value))
        lengths = self._rows.attending() if shared else [k.shape[1]]
        samples = [] if attn_mask is None else self._read_mask(attn_mask.flatten(1).expand(len(k), -1), shared)
        if any(sample.lengths != lengths for sample in samples):
            parts = zip(samples, q.split(1), k.split(1), v.split(1), strict=True)
            output = torch.cat([self._without_padding(shared, *part, scale) for part in parts])
        elif shared:
            output = usp_attention(q, k, v, scale, lengths, self._mesh, self._platform)
        else:
            output = self._platform.dense_attention(q, k, v, scale)
        return output.transpose(1, 2)

    def _without_padding(self, shared: bool, kept: _Unmasked, q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
        k, v = k.index_select(1, kept.rows), v.index_select(1, kept.rows)
        if not shared:
            return self._platform.dense_attention(q, k, v, scale)
        # No row reads those of the padding, so they need no result.
        output = usp_attention(q.index_select(1, kept.rows), k, v, scale, kept.lengths, self._mesh, self._platform)
        return torch.zeros_like(q).index_copy(1, kept.rows, output)

    def _read_mask(self, mask: Tensor, shared: bool) -> list[_Unmasked]:
        """Once a pass, since it waits for the device, and every block masks the same padding."""
        if (key := (shared, mask.shape)) not in self._unmasked:
            counts = mask.sum(1, dtype=torch.int32)
            mask, *by_rank = self._platform.download(
                mask, *(self._mesh.sequence.all_gather(counts) if shared else [counts])
            )()
            self._unmasked[key] = [
                _Unmasked(self._platform.upload(sample.nonzero().flatten()), lengths)
                for sample, lengths in zip(mask, torch.stack(by_rank, 1).tolist(), strict=True)
            ]
        return self._unmasked[key]
