import pytest
import torch

from omnirt.kernels.operands import BatchLayout, KvLayer

_TOLERANCES = {torch.float32: 2e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}


@pytest.fixture(autouse=True)
def device():
    """Where a test's tensors are made: on the GPU, or without one on the CPU for Triton's interpreter."""
    torch.manual_seed(0)
    with torch.device("cuda" if torch.cuda.is_available() else "cpu") as device:
        yield device


@pytest.fixture(params=_TOLERANCES, ids=lambda dtype: str(dtype).removeprefix("torch."))
def dtype(request):
    return request.param


@pytest.fixture
def assert_close():
    def check(actual, expected):
        tolerance = _TOLERANCES[expected.dtype]
        torch.testing.assert_close(actual, expected, atol=tolerance, rtol=tolerance)

    return check


class Pages:
    """A cache of NaN, with scattered blocks for contexts of the given lengths. Block 0 pads tables and is unused."""

    def __init__(self, lengths, kv_heads, head_dim, dtype, block_size=16):
        counts = [-(-length // block_size) for length in lengths]
        self.lengths, self.block_size = lengths, block_size
        self.tables = [table.tolist() for table in (torch.randperm(sum(counts)) + 1).split(counts)]
        shape = (sum(counts) + 1, block_size, kv_heads, head_dim)
        self.cache = KvLayer(*(torch.full(shape, torch.nan, dtype=dtype) for _ in "kv"))

    def batch(self, new_tokens):
        """The step that adds the last `new_tokens` of each context."""
        spans = zip(self.tables, new_tokens, self.lengths, strict=True)
        layout = BatchLayout.of([(table, end - new, end) for table, new, end in spans], self.block_size)
        return layout.to_device(lambda words: words.to(self.cache.keys.device))

    def fill(self):
        slots = self.batch(self.lengths).slots.long()
        for part in (self.cache.keys, self.cache.values):
            part.flatten(0, 1)[slots] = torch.randn(len(slots), *part.shape[2:], dtype=part.dtype)
        return self


@pytest.fixture
def make_pages():
    return Pages


@pytest.fixture
def make_huge(device):
    """Makes a float16 tensor of over 2**31 entries. On a CPU only the pages that a test touches take memory."""

    def make(*shape):
        if device.type == "cuda" and torch.cuda.mem_get_info()[0] < 8 << 30:
            pytest.skip("needs 8 GiB free on the GPU")
        huge = torch.empty(shape, dtype=torch.float16)
        assert huge[:-1].numel() >= 2**31
        return huge

    return make
