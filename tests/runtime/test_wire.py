import pytest
import torch

from omnirt.runtime import wire
from omnirt.runtime.messages import Append, Media, Rows, Update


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
def test_tensors_arrive_unchanged_in_rows_and_payloads(tensor):
    sent = Append(Rows([1], [Media(tensor, b"key", 0, 1)]), {"nested": [tensor]})
    received = wire.Decoder(Update).decode(wire.encode(sent))
    torch.testing.assert_close(received.rows.media[0].data, tensor, atol=0, rtol=0)
    torch.testing.assert_close(received.payload["nested"][0], tensor, atol=0, rtol=0)


def test_arbitrary_objects_are_refused_rather_than_pickled():
    with pytest.raises(TypeError, match="cannot carry a object"):
        wire.encode(Append(payload={"thing": object()}))
