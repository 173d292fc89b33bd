"""What one rank of a mesh does to show that the ranks together give one rank's result. Each fails by an assertion."""

import torch
import torch.nn.functional as F
from torch import Tensor

from omnirt.device.platform import Platform
from omnirt.parallel.group import Group
from omnirt.parallel.mesh import Mesh
from omnirt.parallel.sequence import share, shares, whole
from omnirt.parallel.tiles import spread
from omnirt.parallel.usp import usp_attention
from omnirt.testing.op_parity import Trial

_WIDTH, _HEAD_DIM = 24, 16


def try_collectives(mesh: Mesh, platform: Platform, trial: Trial) -> None:
    group, size, rank = mesh.whole, mesh.whole.size, mesh.whole.rank
    given = trial.random(size, 2 * size * size, 3)  # by rank
    # Uneven, and rank 0 sends the last rank nothing.
    runs = [[(1 + sender + to) if sender or to < size - 1 else 0 for to in range(size)] for sender in range(size)]
    sent = [rows[: sum(counts)].split(counts) for rows, counts in zip(given, runs, strict=True)]
    exchanged = group.all_to_all(trial.put(torch.cat(sent[rank])), runs[rank], [counts[rank] for counts in runs])
    with group.shifting(trial.put(given[rank]), shifted := trial.put(torch.zeros_like(given[0]))):
        pass
    results = {
        "all_reduce": (group.all_reduce(trial.put(given[rank])), given.sum(0)),
        "broadcast": (group.broadcast(trial.put(given[rank])), given[0]),
        "all_gather": (group.all_gather(trial.put(given[rank])), given),
        "all_to_all": (exchanged, torch.cat([parts[rank] for parts in sent])),
        "shift": (shifted, given[rank - 1]),
    }
    for name, (actual, expected) in results.items():
        try:
            trial.compare(actual, expected)
        except AssertionError as error:
            raise AssertionError(f"{name}: {error}") from None


def try_attention_layer(mesh: Mesh, platform: Platform, trial: Trial) -> None:
    """With an odd length and heads that Ulysses does not divide, then with a rank that has no rows."""
    ranks, ulysses, results = mesh.sequence.size, mesh.ulysses.size, []
    for batch, rows, own_heads in ((2, 4 * ranks + 1, ulysses + 1), (1, max(ranks - 1, 1), ulysses)):
        inner = own_heads * mesh.tensor.size * _HEAD_DIM
        x, qkv = trial.random(batch, rows, _WIDTH), trial.random(3, inner, _WIDTH, scale=_WIDTH**-0.5)
        inputs = [trial.put(each) for each in (x, qkv, trial.random(_WIDTH, inner, scale=inner**-0.5))]
        results.append([_attention_layer(each, platform, *inputs) for each in (mesh, Mesh())])
    for actual, expected in results:  # Only now, so that a rank that fails leaves none waiting.
        trial.compare(actual, expected.cpu().float())


def _attention_layer(mesh: Mesh, platform: Platform, x: Tensor, qkv: Tensor, out: Tensor) -> Tensor:
    own, length = share(x, 1, mesh.sequence), x.shape[1]
    q, k, v = (F.linear(own, weight).unflatten(2, (-1, _HEAD_DIM)) for weight in mesh.tensor.shard(qkv, 1))
    attended = usp_attention(q, k, v, 0.4, shares(length, mesh.sequence), mesh, platform)
    summed = mesh.tensor.all_reduce(F.linear(attended.flatten(2), mesh.tensor.shard(out, 1)))
    return whole(summed, 1, length, mesh.sequence)


def try_tiles(mesh: Mesh, platform: Platform, trial: Trial) -> None:
    """Of unequal shapes, with more of them than ranks and with fewer."""
    group, counts = mesh.vae, (2 * mesh.vae.size + 1, mesh.vae.size - 1)
    picture, kernel = trial.put(trial.random(1, 3, 7, 5 * counts[0])), trial.put(trial.random(2, 3, 3, 3))

    def decode(index: int) -> Tensor:
        return F.conv2d(picture[..., index % 2 :, 4 * index : 4 * index + 5 + index % 3], kernel)

    expected = spread(decode, counts[0], Group())
    results = [(spread(decode, count, group), count) for count in counts]
    results += [(spread(decode, count, group, everywhere=False), 0 if group.rank else count) for count in counts]
    for tiles, count in results:
        for actual, exact in zip(tiles, expected[:count], strict=True):
            trial.compare(actual, exact.cpu().float())
