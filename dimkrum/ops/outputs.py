"""Memory for results. On the host, faulting in fresh pages can take longer than computing what they hold."""

import math
import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

LARGE_BYTES = 2**25  # the C library recycles smaller allocations itself
MOST_SPARE_BYTES = 2**28
_ALIGNMENT = 64

# The memory of the last large result to be freed, which the next round is likely to fit.
_spare: deque[np.ndarray] = deque(maxlen=1)


def empty_result(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < LARGE_BYTES or device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    memory = _take_spare()
    if memory is None or len(memory) != size + _ALIGNMENT:
        memory = np.empty(size + _ALIGNMENT, np.uint8)  # NumPy asks for huge pages, and torch does not
    view = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
    if size <= MOST_SPARE_BYTES:
        weakref.finalize(view, _spare.append, memory)  # the tensor's storage keeps `view` alive
    return torch.from_numpy(view).view(dtype).view(shape)


def release_spare() -> None:
    """Give back the memory that is kept for the next result."""
    _spare.clear()


def _take_spare() -> np.ndarray | None:
    try:
        return _spare.pop()  # atomic, so two threads cannot both get it
    except IndexError:
        return None
