"""How the devices of a group of ranks exchange tensors."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Protocol

import torch.distributed
from torch import Tensor

if TYPE_CHECKING:
    from torch.distributed.device_mesh import DeviceMesh


class Collectives(Protocol):
    """Tensors are contiguous, on the device and never empty. Where a peer is lost, a method raises `RuntimeError`."""

    def all_reduce(self, tensor: Tensor) -> None:
        """Sum in place."""

    def broadcast(self, tensor: Tensor) -> None:
        """In place, from rank 0."""

    def all_gather(self, gathered: Tensor, own: Tensor) -> None:
        """Both are flat, and `gathered` takes each rank's `own` in turn."""

    def all_to_all(self, received: Tensor, sent: Tensor, received_sizes: list[int], sent_sizes: list[int]) -> None:
        """Both are flat, with a run of each size for each rank. A run may be empty."""

    def shift(self, received: Tensor, sent: Tensor) -> Callable[[], None]:
        """Start to send to the next rank and to receive from the one before. Calling the result waits for both."""


class TorchCollectives:
    """`Collectives` by `torch.distributed`, over a mesh of one dimension."""

    def __init__(self, mesh: "DeviceMesh") -> None:
        self.mesh = mesh
        self._group, self._members, self._rank = mesh.get_group(), mesh.mesh.tolist(), mesh.get_local_rank()

    def all_reduce(self, tensor: Tensor) -> None:
        torch.distributed.all_reduce(tensor, group=self._group)

    def broadcast(self, tensor: Tensor) -> None:
        torch.distributed.broadcast(tensor, self._members[0], group=self._group)

    def all_gather(self, gathered: Tensor, own: Tensor) -> None:
        torch.distributed.all_gather(list(gathered.view(len(self._members), -1)), own, group=self._group)

    def all_to_all(self, received: Tensor, sent: Tensor, received_sizes: list[int], sent_sizes: list[int]) -> None:
        torch.distributed.all_to_all_single(received, sent, received_sizes, sent_sizes, group=self._group)

    def shift(self, received: Tensor, sent: Tensor) -> Callable[[], None]:
        after, before = (self._members[(self._rank + step) % len(self._members)] for step in (1, -1))
        # As one batch, since a device's send may wait for its receive, and every rank sends first.
        transfers = torch.distributed.batch_isend_irecv(
            [
                torch.distributed.P2POp(torch.distributed.isend, sent, after, self._group),
                torch.distributed.P2POp(torch.distributed.irecv, received, before, self._group),
            ]
        )

        def wait() -> None:
            for transfer in transfers:
                transfer.wait()

        return wait
