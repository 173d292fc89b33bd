"""A mixture of experts whose routing stays on the device."""

from collections.abc import Callable
from functools import partial

import torch
import torch_npu
from torch import Tensor

from omnirt.kernels import reference
from omnirt.kernels.ascend.ops import swiglu
from omnirt.kernels.operands import Experts

_WIDTH_LIMIT = 65536
_MAX_TOP_K = 512


def moe(experts: Experts) -> Callable[[Tensor], Tensor]:
    count, *widths = experts.gate_up.shape
    if count > 1 and max(widths) < _WIDTH_LIMIT and experts.top_k <= _MAX_TOP_K:
        return _GroupedExperts(experts)
    return partial(_dense_moe, experts=experts)


class _GroupedExperts:
    def __init__(self, experts: Experts) -> None:
        self._router, self._top_k, self._normalize = experts.router, experts.top_k, experts.normalize
        self._gate_up = experts.gate_up.mT.contiguous()  # [experts, hidden, 2 * inner]
        self._down = experts.down.mT.contiguous()  # [experts, inner, hidden]

    def __call__(self, x: Tensor) -> Tensor:
        topk_weights, topk_ids = _route(x, self._router, self._top_k, self._normalize)
        tokens, sorted_indices, counts, _ = torch_npu.npu_moe_init_routing_v2(
            x.to(self._down.dtype).contiguous(),
            topk_ids,
            active_num=topk_ids.numel(),
            expert_num=len(self._router),
            expert_tokens_num_type=1,  # a count for each expert
            expert_tokens_num_flag=True,
            active_expert_range=[0, len(self._router)],
            quant_mode=-1,
        )
        tokens = _grouped_matmul(swiglu(_grouped_matmul(tokens, self._gate_up, counts)), self._down, counts)
        mixed: Tensor = torch_npu.npu_moe_token_unpermute(tokens, sorted_indices, topk_weights.to(tokens.dtype))
        return mixed.to(x.dtype)


def _route(x: Tensor, router: Tensor, top_k: int, normalize: bool) -> tuple[Tensor, Tensor]:
    topk_weights, topk_ids, _ = torch_npu.npu_moe_gating_top_k_softmax(reference.linear(x, router).float(), None, top_k)
    return (topk_weights / topk_weights.sum(-1, keepdim=True) if normalize else topk_weights), topk_ids


def _grouped_matmul(tokens: Tensor, weights: Tensor, counts: Tensor) -> Tensor:
    products: list[Tensor] = torch_npu.npu_grouped_matmul(
        [tokens], [weights], split_item=2, group_type=0, group_list_type=1, group_list=counts
    )
    return products[0]


def _dense_moe(x: Tensor, experts: Experts) -> Tensor:
    """Run every expert on every token, since selecting its tokens would make the host wait for the device."""
    topk_weights, topk_ids = _route(x, experts.router, experts.top_k, experts.normalize)
    result = torch.zeros_like(x)
    for expert, (gate_up, down) in enumerate(zip(experts.gate_up, experts.down, strict=True)):
        weight = (topk_weights * (topk_ids == expert)).sum(1, keepdim=True).to(x.dtype)
        result += reference.linear(swiglu(reference.linear(x, gate_up)), down) * weight
    return result
