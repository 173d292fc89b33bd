"""Messages as bytes: MessagePack with an extension for tensors. Nothing here can run code from its input."""

from typing import Any, Generic, TypeVar

import msgspec
import torch
from torch import Tensor

T = TypeVar("T")

_TENSOR = 1
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}


def _pack(value: object) -> msgspec.msgpack.Ext:
    if not isinstance(value, Tensor):
        raise TypeError(f"a message cannot carry a {type(value).__name__}")
    flat = value.detach().cpu().contiguous().as_strided((value.numel(),), (1,))
    raw = flat.view(torch.uint8).numpy().data if len(flat) else b""
    return msgspec.msgpack.Ext(_TENSOR, msgspec.msgpack.encode((str(value.dtype), tuple(value.shape), raw)))


def _unpack(code: int, data: memoryview) -> Tensor:
    name, shape, raw = msgspec.msgpack.decode(data, type=tuple[str, list[int], bytearray])
    if code != _TENSOR or name not in _DTYPES:
        raise ValueError(f"unknown extension {code} or dtype {name} in a message")
    return (torch.frombuffer(raw, dtype=_DTYPES[name]) if raw else torch.empty(0, dtype=_DTYPES[name])).view(shape)


def encode(message: object) -> bytes:
    return msgspec.msgpack.encode(message, enc_hook=_pack)


class Decoder(Generic[T]):
    def __init__(self, message_type: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(message_type, ext_hook=_unpack)

    def decode(self, data: bytes) -> T:
        message: T = self._decoder.decode(data)
        return message
