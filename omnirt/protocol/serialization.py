"""Encodes messages as MessagePack, with an extension for tensors. Decoding never runs code from its input."""

from collections.abc import Sequence
from typing import Any, Generic, TypeVar

import msgspec
import torch
from torch import Tensor

T = TypeVar("T")

_TENSOR_EXT = 1
_DTYPES = {str(dtype): dtype for dtype in vars(torch).values() if isinstance(dtype, torch.dtype)}
_OUT_OF_BAND_BYTES = 2**16


def encode(message: object, buffers: list[memoryview] | None = None) -> bytes:
    """Encode a message. If `buffers` is given, large tensors go there uncopied, and only their index is encoded."""

    def pack(value: object) -> msgspec.msgpack.Ext:
        if not isinstance(value, Tensor):
            raise TypeError(f"a message cannot carry a {type(value).__name__}")
        flat = value.detach().cpu().contiguous().as_strided((value.numel(),), (1,))
        raw = flat.view(torch.uint8).numpy().data if len(flat) else memoryview(b"")
        content: memoryview | int = raw
        if buffers is not None and len(raw) >= _OUT_OF_BAND_BYTES:
            content = len(buffers)
            buffers.append(raw)
        return msgspec.msgpack.Ext(_TENSOR_EXT, msgspec.msgpack.encode((str(value.dtype), tuple(value.shape), content)))

    return msgspec.msgpack.encode(message, enc_hook=pack)


class MessageDecoder(Generic[T]):
    """Decodes messages of one type. It is not thread-safe."""

    def __init__(self, message_type: Any) -> None:
        self._decoder = msgspec.msgpack.Decoder(message_type, ext_hook=self._unpack)
        self._buffers: Sequence[memoryview] = ()

    def decode(self, data: bytes | memoryview, buffers: Sequence[memoryview] = ()) -> T:
        self._buffers = buffers
        try:
            message: T = self._decoder.decode(data)
        finally:
            self._buffers = ()
        return message

    def _unpack(self, code: int, data: memoryview) -> Tensor:
        name, shape, content = msgspec.msgpack.decode(data, type=tuple[str, list[int], bytearray | int])
        if code != _TENSOR_EXT or name not in _DTYPES:
            raise ValueError(f"unknown extension {code} or dtype {name} in a message")
        raw = self._buffers[content] if isinstance(content, int) else content
        dtype = _DTYPES[name]
        return (torch.frombuffer(raw, dtype=dtype) if raw else torch.empty(0, dtype=dtype)).view(shape)
