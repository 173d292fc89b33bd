"""The CPU's runner."""

import numpy as np
import torch

from omnirt.kernels.operands import PagedBatch
from omnirt.runtime.runner import BatchLayout, ModelRunner


class CpuRunner(ModelRunner):
    def attention_metadata(self, layout: BatchLayout) -> PagedBatch:
        # NumPy reads lists several times faster than torch does, and here the arrays need no copy to a device.
        tables = np.zeros((len(layout.block_tables), max(map(len, layout.block_tables))), np.int32)
        for row, table in zip(tables, layout.block_tables, strict=True):
            row[: len(table)] = table
        parts = (layout.query_starts, layout.context_lengths, tables, layout.slots)
        return PagedBatch(*(torch.from_numpy(np.asarray(part, np.int32)) for part in parts))
