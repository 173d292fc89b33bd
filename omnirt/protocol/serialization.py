"""Messages as bytes: MessagePack with an extension for tensors. Nothing here can run code from its input."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import msgspec
import torch
from torch import Tensor

T = TypeVar("T")

_TENSOR = 1
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_LARGE = 2**16  # bytes


def encode(message: object, large: list[memoryview] | None = None) -> bytes:
    """Given `large`, the memory of each large tensor is added to it, uncopied, and only its index is encoded."""

    def pack(value: object) -> msgspec.msgpack.Ext:
        if not isinstance(value, Tensor):
            raise TypeError(f"a message cannot carry a {type(value).__name__}")
        flat = value.detach().cpu().contiguous().as_strided((value.numel(),), (1,))
        raw = flat.view(torch.uint8).numpy().data if len(flat) else memoryview(b"")
        content: memoryview | int = raw
        if large is not None and len(raw) >= _LARGE:
            content = len(large)
            large.append(raw)
        return msgspec.msgpack.Ext(_TENSOR, msgspec.msgpack.encode((str(value.dtype), tuple(value.shape), content)))

    return msgspec.msgpack.encode(message, enc_hook=pack)


class Decoder(Generic[T]):
    """For one thread."""

    def __init__(self, message_type: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(message_type, ext_hook=self._unpack)
        self._large: Sequence[memoryview] = ()

    def decode(self, data: bytes | memoryview, large: Sequence[memoryview] = ()) -> T:
        self._large = large
        try:
            message: T = self._decoder.decode(data)
        finally:
            self._large = ()
        return message

    def _unpack(self, code: int, data: memoryview) -> Tensor:
        name, shape, content = msgspec.msgpack.decode(data, type=tuple[str, list[int], bytearray | int])
        if code != _TENSOR or name not in _DTYPES:
            raise ValueError(f"unknown extension {code} or dtype {name} in a message")
        raw, dtype = self._large[content] if isinstance(content, int) else content, _DTYPES[name]
        return (torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)).view(shape)
