"""The parts of a message that only models read: tensors and payloads."""

from typing import TYPE_CHECKING, Any

# Messages only carry tensors, so the name is torch's for the type checker alone. That lets `omnirt.core` use the
# messages without importing torch. On the wire, `serialization` builds the tensors.
if TYPE_CHECKING:
    from torch import Tensor as Tensor
else:
    Tensor = Any
