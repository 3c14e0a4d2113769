"""What one kernel launch reads: a range of columns, of one dtype, through a table of pointers."""

import numpy as np
import torch

from dimkrum.ops.layout import FLOAT_DTYPES


class Block:
    """Columns `start` to `stop` of the whole model, for `n` clients, on `device`.

    The columns come in `segments`. The int64 table holds each segment's first column, then `stop`, then
    for each segment the address of its first value in each client. Addresses are aligned to the dtype only.
    """

    __slots__ = ("device", "dtype", "n", "segments", "start", "starts", "stop", "table")

    def __init__(self, starts: np.ndarray, pointers: np.ndarray, dtype: torch.dtype, device: torch.device):
        self.segments, self.n = pointers.shape
        self.start, self.stop = int(starts[0]), int(starts[-1])
        self.starts, self.dtype, self.device = starts, dtype, device
        table = torch.from_numpy(np.concatenate((starts, pointers.ravel())))
        self.table = table if device.type == "cpu" else table.to(device, non_blocking=True)

    @property
    def words(self) -> tuple[int, ...]:
        """The fields of `Block` in csrc/common/block.h."""
        code = FLOAT_DTYPES.index(self.dtype)
        return self.table.data_ptr(), self.segments, self.n, code, self.start, self.stop
