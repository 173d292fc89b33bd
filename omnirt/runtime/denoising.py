"""The denoising kind of stage. Every rank runs the same steps of a painter, and rank 0's runner says when."""

from abc import ABC, abstractmethod
from collections.abc import Generator
from typing import Generic, TypeVar

from omnirt.runtime.messages import Item

OrderT = TypeVar("OrderT")
Strokes = Generator[list[Item], None, None]


class Painter(ABC, Generic[OrderT]):
    """One rank's part of a diffusion pipeline."""

    order_type: type[OrderT]

    @abstractmethod
    def paint(self, order: OrderT, seed: int) -> Strokes:
        """A request, as a generator that yields after each step: an encoder, a noise level, a piece of the result.

        Other requests' steps run between two of its own, and it may be closed at any yield; so all that is the
        request's, its scheduler included, lives in the generator. Ranks yield at the same points, except that one with
        no part in what is left may return. Only rank 0's items are sent: `Progress` after each noise level, then a
        `Soundtrack` if there is one, then `Frames` in order, [frames, height, width, 3] uint8 on the host.
        """
