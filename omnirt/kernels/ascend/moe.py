"""A mixture of experts whose routing stays on the device."""

from collections.abc import Callable
from functools import partial

import torch
import torch_npu
from torch import Tensor

from omnirt.kernels import reference
from omnirt.kernels.ascend.activation import swiglu
from omnirt.kernels.operands import Experts

_WIDTH_BELOW = 65536
_MOST_CHOSEN = 512


def moe(experts: Experts) -> Callable[[Tensor], Tensor]:
    count, *widths = experts.gate_up.shape
    if count > 1 and max(widths) < _WIDTH_BELOW and experts.top_k <= _MOST_CHOSEN:
        return _GroupedExperts(experts)
    return partial(_every_expert, experts=experts)


class _GroupedExperts:
    def __init__(self, experts: Experts) -> None:
        self._router, self._top_k, self._normalize = experts.router, experts.top_k, experts.normalize
        self._gate_up = experts.gate_up.mT.contiguous()  # [experts, hidden, 2 * inner]
        self._down = experts.down.mT.contiguous()  # [experts, inner, hidden]

    def __call__(self, x: Tensor) -> Tensor:
        shares, chosen = _route(x, self._router, self._top_k, self._normalize)
        rows, places, counts, _ = torch_npu.npu_moe_init_routing_v2(
            x.to(self._down.dtype).contiguous(),
            chosen,
            active_num=chosen.numel(),
            expert_num=len(self._router),
            expert_tokens_num_type=1,  # a count for each expert
            expert_tokens_num_flag=True,
            active_expert_range=[0, len(self._router)],
            quant_mode=-1,
        )
        rows = _grouped_matmul(swiglu(_grouped_matmul(rows, self._gate_up, counts)), self._down, counts)
        mixed: Tensor = torch_npu.npu_moe_token_unpermute(rows, places, shares.to(rows.dtype))
        return mixed.to(x.dtype)


def _route(x: Tensor, router: Tensor, top_k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    shares, chosen, _ = torch_npu.npu_moe_gating_top_k_softmax(reference.linear(x, router).float(), None, top_k)
    return (shares / shares.sum(-1, keepdim=True) if normalize else shares), chosen


def _grouped_matmul(rows: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    products: list[Tensor] = torch_npu.npu_grouped_matmul(
        [rows], [weights], split_item=2, group_type=0, group_list_type=1, group_list=counts
    )
    return products[0]


def _every_expert(x: Tensor, experts: Experts) -> Tensor:
    """Each expert takes every row, since picking its own would wait for the device."""
    shares, chosen = _route(x, experts.router, experts.top_k, experts.normalize)
    result = torch.zeros_like(x)
    for expert, (gate_up, down) in enumerate(zip(experts.gate_up, experts.down, strict=True)):
        share = (shares * (chosen == expert)).sum(1, keepdim=True).to(x.dtype)
        result += reference.linear(swiglu(reference.linear(x, gate_up)), down) * share
    return result
