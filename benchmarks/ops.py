"""Times each op of a platform beside the reference's plain torch, on the same device, at the sizes of an 8B model.

python -m benchmarks.ops --device cuda

A call is timed as the host queues it, launch included. Under a graph the small ops cost less than this shows.
"""

import argparse
import time
from collections.abc import Callable, Iterator
from functools import partial
from statistics import median

import torch

from benchmarks.table import print_table
from omnirt import ConfigError
from omnirt.backend import BatchLayout, Experts, KvShape, Platform, Rotary
from omnirt.kernels import reference
from omnirt.platforms.discovery import load_platform

HIDDEN, INNER, HEADS, KV_HEADS, HEAD_DIM = 4096, 12288, 32, 8, 128
EXPERTS, EXPERT_HIDDEN, EXPERT_INNER, TOP_K = 128, 2048, 768, 8
STEPS = {  # sequences, and the new tokens and context of each
    "1 decode at 8k": (1, 1, 8192),
    "32 decodes at 1k": (32, 1, 1024),
    "prefill of 512 at 2k": (1, 512, 2048),
}
OpCall = Callable[[], object]


def cases(platform: Platform, dtype: torch.dtype) -> Iterator[tuple[str, OpCall, OpCall]]:
    """Yield each case's name, the platform's call and the reference's call."""

    def random(*shape: int) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=platform.device).mul_(0.05)

    def both(op: str, *arguments: object) -> tuple[OpCall, OpCall]:
        return partial(getattr(platform, op), *arguments), partial(getattr(reference, op), *arguments)

    weights = random(EXPERTS, 2 * EXPERT_INNER, EXPERT_HIDDEN), random(EXPERTS, EXPERT_HIDDEN, EXPERT_INNER)
    experts = Experts(random(EXPERTS, EXPERT_HIDDEN), *weights, TOP_K, normalize=True)
    moe, projection = platform.moe(experts), random(HIDDEN, HIDDEN)
    linear = platform.linear(projection)
    rotary = Rotary(platform.upload(1e-6 ** (torch.arange(HEAD_DIM // 2) * 2 / HEAD_DIM)), 1.0, dtype)
    for step, (sequences, new, context) in STEPS.items():
        tokens, blocks = sequences * new, context // platform.block_size
        hidden, queries, keys = (
            random(tokens, HIDDEN),
            random(tokens, HEADS, HEAD_DIM),
            random(tokens, KV_HEADS, HEAD_DIM),
        )
        tables = torch.randperm(sequences * blocks).view(sequences, -1).tolist()
        layout = BatchLayout.of([(table, context - new, context) for table in tables], platform.block_size)
        batch, positions = layout.to_device(platform.upload), platform.upload(torch.arange(tokens))
        (cache,) = platform.allocate_kv(KvShape(1, KV_HEADS, HEAD_DIM), sequences * blocks, dtype)
        for part in (cache.keys, cache.values):
            part.normal_()
        narrow = random(tokens, EXPERT_HIDDEN)
        ropes = (partial(side.rope, queries, *side.rope_table(positions, rotary)) for side in (platform, reference))
        yield f"linear, {step}", partial(linear, hidden), partial(reference.linear, hidden, projection)
        yield f"add + RMSNorm, {step}", *both("add_rms_norm", hidden, hidden, random(HIDDEN), 1e-6)
        yield f"RoPE, {step}", next(ropes), next(ropes)
        yield f"SwiGLU, {step}", *both("swiglu", random(tokens, 2 * INNER))
        yield f"KV write, {step}", *both("write_kv", keys, keys, cache, batch)
        yield f"paged attention, {step}", *both("paged_attention", queries, cache, batch, HEAD_DIM**-0.5)
        yield f"MoE, {step}", partial(moe, narrow), partial(reference.moe, narrow, experts)
    sequence = random(1, 2048, 8, HEAD_DIM)
    for op in ("dense_attention", "dense_attention_with_lse"):
        yield f"{op.replace('_', ' ')}, 2k", *both(op, sequence, sequence, sequence, HEAD_DIM**-0.5)


def microseconds(call: OpCall, platform: Platform, seconds: float) -> float:
    marker = platform.upload(torch.zeros(1))

    def timed(count: int) -> float:
        began = time.perf_counter()
        for _ in range(count):
            call()
        platform.download(marker)()
        return (time.perf_counter() - began) / count

    timed(1)
    count = max(1, int(seconds / 3 / timed(1)))
    return 1e6 * median(timed(count) for _ in range(3))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--device", default="auto")
    parser.add_argument("--seconds", type=float, default=0.3, help="for each figure")
    options = parser.parse_args()
    try:
        platform = load_platform(options.device)
    except ConfigError as error:
        parser.exit(1, f"error: {error}\n")
    dtype = platform.dtypes()[0]
    print(f"{platform.describe(dtype)}; {dtype}; microseconds a call\n")
    own, plain = {}, {}
    with torch.inference_mode():
        for name, ours, theirs in cases(platform, dtype):
            own[name] = microseconds(ours, platform, options.seconds)
            try:
                plain[name] = microseconds(theirs, platform, options.seconds)
            except RuntimeError as error:  # The reference uses ops that some devices lack.
                print(f"No reference for {name}: {error}\n")
    print_table({"reference": plain, platform.name: own})


if __name__ == "__main__":
    main()
