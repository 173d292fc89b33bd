"""The vendor's norm, activation, RoPE and mixture-of-experts ops, written from their documentation."""

import torch
from torch import Tensor

from omnirt.testing.emulation.npu.hardware import FLOATS, require, require_dtype
from omnirt.testing.emulation.tape import poison


def npu_rms_norm(x: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor]:
    require_dtype(FLOATS, x, gamma)
    require(2 <= x.ndim <= 8, "x has 2 to 8 dimensions")
    require(gamma.shape == x.shape[-gamma.ndim :], "gamma has the shape of x's last dimensions")
    wide = x.double()
    rstd = wide.square().mean(tuple(range(-gamma.ndim, 0)), keepdim=True).add_(epsilon).rsqrt_()
    return (wide * rstd).mul_(gamma).to(x.dtype).contiguous(), rstd.float()


def npu_add_rms_norm(x1: Tensor, x2: Tensor, gamma: Tensor, epsilon: float) -> tuple[Tensor, Tensor, Tensor]:
    require_dtype(FLOATS, x1, x2)
    require(x1.shape == x2.shape, "x1 and x2 have one shape")
    total = (x1 + x2).contiguous()
    return *npu_rms_norm(total, gamma, epsilon), total


def npu_swiglu(x: Tensor, dim: int) -> Tensor:
    require_dtype(FLOATS, x)
    require(x.shape[dim] % 2 == 0, "the split dimension is even")
    a, b = x.double().tensor_split(2, dim)
    return (a * a.sigmoid() * b).to(x.dtype).contiguous()


def npu_rotary_mul(x: Tensor, r1: Tensor, r2: Tensor, rotary_mode: str) -> Tensor:
    require_dtype(FLOATS, x, r1, r2)
    require(rotary_mode == "half", "only the mode `half` is emulated")
    require(x.ndim == r1.ndim == 4 and r1.shape == r2.shape, "x, r1 and r2 have 4 dimensions")
    width = x.shape[3]
    require(width % 2 == 0 and width < 896 and r1.shape[3] == width, "D is even, below 896, and whole in r1 and r2")
    require(all(size in (1, whole) for size, whole in zip(r1.shape, x.shape, strict=True)), "r1 broadcasts to x")
    require(all(whole < 1000 for size, whole in zip(r1.shape, x.shape, strict=True) if size == 1), "B and N < 1000")
    require(not (torch.stack([r1, r2]).abs() > 1).any(), "r1 and r2 lie within [-1, 1]")
    wide = x.double()
    rotated = torch.cat([-wide[..., width // 2 :], wide[..., : width // 2]], dim=3)
    return (wide * r1 + rotated * r2).to(x.dtype).contiguous()


def npu_moe_gating_top_k_softmax(x: Tensor, finished: Tensor | None, k: int) -> tuple[Tensor, Tensor, Tensor]:
    require_dtype(FLOATS, x)
    require(x.ndim == 2 and finished is None, "only a matrix without `finished` is emulated")
    require(0 < k <= min(x.shape[1], 1024), "k is at most 1024 and the number of experts")
    weights, experts = x.double().softmax(1).sort(dim=1, descending=True, stable=True)
    indices = torch.arange(k * len(x), dtype=torch.int32).view(k, len(x)).T
    return weights[:, :k].to(x.dtype).contiguous(), experts[:, :k].int().contiguous(), indices.contiguous()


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
    indices = torch.full_like(experts, -1).index_put_((order,), torch.arange(len(order)))
    counts = experts.bincount(minlength=expert_num)[first:last]
    return expanded, indices.int(), counts, poison(torch.empty(len(experts)))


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
