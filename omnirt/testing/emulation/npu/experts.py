"""The vendor's ops for a mixture of experts, from their documentation."""

import torch
from torch import Tensor

from omnirt.testing.emulation.npu.limits import FLOATS, require, require_dtype
from omnirt.testing.emulation.tape import poison


def npu_moe_gating_top_k_softmax(x: Tensor, finished: Tensor | None, k: int) -> tuple[Tensor, Tensor, Tensor]:
    require_dtype(FLOATS, x)
    require(x.ndim == 2 and finished is None, "only a matrix without `finished` is emulated")
    require(0 < k <= min(x.shape[1], 1024), "k is at most 1024 and the number of experts")
    shares, experts = x.double().softmax(1).sort(dim=1, descending=True, stable=True)
    places = torch.arange(k * len(x), dtype=torch.int32).view(k, len(x)).T
    return shares[:, :k].to(x.dtype).contiguous(), experts[:, :k].int().contiguous(), places.contiguous()


def npu_moe_init_routing_v2(
    x: Tensor,
    expert_idx: Tensor,
    active_num: int,
    expert_num: int,
    expert_tokens_num_type: int,
    expert_tokens_num_flag: bool,
    quant_mode: int,
    active_expert_range: list[int],
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    require_dtype(FLOATS, x)
    require_dtype((torch.int32,), expert_idx)
    require(x.ndim == expert_idx.ndim == 2 and len(x) == len(expert_idx), "x is [rows, H] and expert_idx [rows, K]")
    require(0 < expert_num <= 10240, "expert_num is from 1 to 10240")
    require(expert_tokens_num_flag and expert_tokens_num_type == 1, "the tokens of each expert must be counted")
    require(quant_mode == -1 and active_num in (-1, 0, expert_idx.numel()), "quantising and dropping are not emulated")
    first, last = active_expert_range or (0, expert_num)
    require(0 <= first < last <= expert_num, "active_expert_range lies within expert_num")
    experts = expert_idx.flatten().long()
    require(((experts >= 0) & (experts < expert_num)).all(), "expert_idx lies within expert_num")
    active = ((experts >= first) & (experts < last)).nonzero()[:, 0]
    order = active[experts[active].argsort(stable=True)]
    expanded = poison(x.new_empty(len(experts), x.shape[1]))
    expanded[: len(order)] = x[order // expert_idx.shape[1]]
    places = torch.full_like(experts, -1).index_put_((order,), torch.arange(len(order)))
    counts = experts.bincount(minlength=expert_num)[first:last]
    return expanded, places.int(), counts, poison(torch.empty(len(experts)))


def npu_grouped_matmul(
    x: list[Tensor],
    weight: list[Tensor],
    group_list: Tensor | None,
    split_item: int,
    group_type: int | None,
    group_list_type: int,
) -> list[Tensor]:
    require(len(x) == len(weight) == 1 and split_item in (2, 3), "only one tensor in and out is emulated")
    require(group_type == 0 and group_list_type in (0, 1), "the groups are rows, given by ends (0) or counts (1)")
    rows, weights = x[0], weight[0]
    require_dtype(FLOATS, rows, weights)
    require(rows.ndim == 2 and weights.ndim == 3 and weights.shape[1] == rows.shape[1], "weight is [groups, in, out]")
    require(max(weights.shape[1:]) < 65536, "a last dimension is below 65536")
    require(group_list is not None and group_list.shape == weights.shape[:1], "group_list has an entry for each group")
    assert group_list is not None
    require_dtype((torch.int64,), group_list)
    require(group_list_type == 0 or len(group_list) > 1, "counts need more than one group")
    ends = (group_list.cumsum(0) if group_list_type else group_list).tolist()
    require([0, *ends, len(rows)] == sorted([0, *ends, len(rows)]), "the groups lie in order within x")
    output = poison(rows.new_empty(len(rows), weights.shape[2]))
    for start, end, matrix in zip([0, *ends], ends, weights, strict=False):
        if end > start:
            output[start:end] = rows[start:end].double() @ matrix.double()
    return [output]


def npu_moe_token_unpermute(permuted_tokens: Tensor, sorted_indices: Tensor, probs: Tensor | None) -> Tensor:
    require_dtype(FLOATS, permuted_tokens)
    require_dtype((torch.int32,), sorted_indices)
    require(permuted_tokens.ndim == 2, "permuted_tokens is a matrix")
    require(sorted_indices.sort().values.tolist() == [*range(len(permuted_tokens))], "sorted_indices is a permutation")
    rows = permuted_tokens[sorted_indices]
    if probs is None:
        return rows
    require_dtype(FLOATS, probs)
    require(probs.ndim == 2 and probs.numel() == len(rows) and probs.shape[1] <= 512, "probs is [tokens, K <= 512]")
    return (rows.double().view(*probs.shape, -1) * probs[..., None]).sum(1).to(rows.dtype)
