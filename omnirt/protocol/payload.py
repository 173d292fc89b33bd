"""The parts of a message that only models read: tensors and payloads."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, TypeVar

from msgspec import Struct, convert
from msgspec.structs import asdict

# Messages only carry tensors, so the name is torch's for the type checker alone. That lets `omnirt.core` use the
# messages without importing torch. On the wire, `serialization` builds the tensors.
if TYPE_CHECKING:
    from torch import Tensor as Tensor
else:
    Tensor = Any


Payload = Mapping[str, object]  # a struct in transit: write it with `to_payload` and read it with `from_payload`
StructT = TypeVar("StructT", bound=Struct)


def to_payload(value: Struct) -> Payload:
    return asdict(value)


def from_payload(payload: Payload, kind: type[StructT]) -> StructT:
    return convert(payload, kind)
