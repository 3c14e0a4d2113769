"""Memory for results and scratch. On the host, faulting in fresh pages can take longer than filling them."""

import math
import weakref
from collections import deque

import numpy as np
import torch
from torch import Tensor

LARGE_BYTES = 2**25  # the C library recycles smaller results itself
MOST_SPARE_BYTES = 2**28
_ALIGNMENT = 64

# The last large result to be freed and the last scratch, which the next round is likely to fit.
_spare_result: deque[np.ndarray] = deque(maxlen=1)
_spare_scratch: deque[np.ndarray] = deque(maxlen=1)


def empty_result(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
    size = math.prod(shape) * dtype.itemsize
    if size < LARGE_BYTES or device.type != "cpu":
        return torch.empty(shape, dtype=dtype, device=device)
    memory = _take(_spare_result, size + _ALIGNMENT)
    if memory is None:
        memory = np.empty(size + _ALIGNMENT, np.uint8)  # NumPy asks for huge pages, and torch does not
    view = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
    if size <= MOST_SPARE_BYTES:
        weakref.finalize(view, _spare_result.append, memory)  # the tensor's storage keeps `view` alive
    return torch.from_numpy(view).view(dtype).view(shape)


def take_scratch(size: int, device: torch.device) -> Tensor:
    """`size` bytes, in small pages, since part of a scratch is never touched."""
    spare = _take(_spare_scratch, size) if device.type == "cpu" else None
    return torch.empty(size, dtype=torch.uint8, device=device) if spare is None else torch.from_numpy(spare)


def keep_scratch(memory: Tensor, most_bytes: int) -> None:
    """Offer memory that is no longer in use to the next `take_scratch`."""
    if memory.is_cpu and memory.nbytes <= min(most_bytes, MOST_SPARE_BYTES):
        _spare_scratch.append(memory.numpy())  # a tensor from inference mode would be read-only outside it


def release_spare() -> None:
    """Give back the memory that is kept for the next call."""
    _spare_result.clear()
    _spare_scratch.clear()


def _take(spare: deque[np.ndarray], size: int) -> np.ndarray | None:
    """Empties `spare`, and returns what it held if that has this size."""
    try:
        memory = spare.pop()  # atomic, so two threads cannot both get it
    except IndexError:
        return None
    return memory if memory.nbytes == size else None
