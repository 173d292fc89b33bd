import pytest
import torch

from omnirt.protocol import serialization
from omnirt.protocol.stage import Append, MultiModalItem, TokenInputs, Update


@pytest.mark.parametrize(
    "tensor",
    [
        torch.arange(12.0).view(3, 4).T,
        torch.arange(12).view(3, 4)[1:2, 2],
        torch.randn(2, 3).bfloat16(),
        torch.tensor(True),
        torch.empty(0, 5),
    ],
)
def test_tensors_arrive_unchanged_in_inputs_and_payloads(tensor):
    sent = Append(TokenInputs([1], [MultiModalItem(tensor, b"key", 0, 1)]), {"nested": [tensor]})
    received = serialization.MessageDecoder(Update).decode(serialization.encode(sent))
    torch.testing.assert_close(received.inputs.media[0].data, tensor, atol=0, rtol=0)
    torch.testing.assert_close(received.payload["nested"][0], tensor, atol=0, rtol=0)


def test_arbitrary_objects_are_refused_rather_than_pickled():
    with pytest.raises(TypeError, match="cannot carry a object"):
        serialization.encode(Append(payload={"thing": object()}))
