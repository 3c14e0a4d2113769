"""Memory for results and scratch. On the host, faulting in fresh pages can take longer than filling them."""

import math
import threading
import weakref
from collections import deque
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

LARGE_BYTES = 2**25  # the C library recycles smaller results itself
MOST_SPARE_BYTES = 2**28
_ALIGNMENT = 64


class Memory(NamedTuple):
    """Bytes on a device. torch's allocator ties them to the `stream` that they were made on."""

    tensor: Tensor
    address: int
    size: int
    device: torch.device
    stream: int


class _Lease(np.ndarray):
    """A result's memory. The tensor's storage keeps it alive, and it then goes back to its workspace."""

    __slots__ = ("owner",)
    owner: "weakref.ref[Workspace] | None"

    def __del__(self) -> None:
        if self.owner and (workspace := self.owner()):
            workspace.spare_result.append(np.asarray(self.base))


class Workspace:
    """The last large result to be freed and the last scratch, which the next round is likely to fit.

    Each rule owns one, and each thread has one for the calls that are not a rule's. A copy starts empty.
    """

    def __init__(self) -> None:
        # Popping from a deque is atomic, so two threads cannot both get the memory.
        self.spare_result: deque[np.ndarray] = deque(maxlen=1)
        self.spare_scratch: deque[Memory] = deque(maxlen=1)
        with _registry_lock:
            _workspaces.add(self)

    def __reduce__(self) -> tuple[Any, ...]:
        return Workspace, ()

    def empty_result(self, shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Tensor:
        size = math.prod(shape) * dtype.itemsize
        if size < LARGE_BYTES or device.index is not None:  # `device.type` takes microseconds
            return torch.empty(*shape, dtype=dtype, device=device)
        memory = _take(self.spare_result)
        if memory is None or len(memory) != size:
            memory = _in_huge_pages(size)
        lease = memory.view(_Lease)
        lease.owner = weakref.ref(self) if size <= MOST_SPARE_BYTES else None
        flat = torch.frombuffer(lease, dtype=dtype)
        return flat if len(shape) == 1 else flat.view(shape)

    def take_scratch(self, size: int, device: torch.device, stream: int, filled: bool = False) -> Memory:
        """On the host it has small pages, since part of it is never touched, unless it will be `filled`."""
        memory = _take(self.spare_scratch)
        if memory is not None and memory[2:] == (size, device, stream):
            return memory
        del memory  # before its successor is allocated
        with torch.inference_mode(False):  # or it would be read-only in a later call outside that mode
            if filled and device.index is None:
                tensor = torch.from_numpy(_in_huge_pages(size))
            else:
                tensor = torch.empty(size, dtype=torch.uint8, device=device)
        return Memory(tensor, tensor.data_ptr(), size, device, stream)

    def keep_scratch(self, memory: Memory, most_bytes: int) -> None:
        """Offer memory to the next `take_scratch`. Kernels that are queued on its stream may still use it."""
        if memory.size <= most_bytes and memory.size <= MOST_SPARE_BYTES:
            self.spare_scratch.append(memory)


_workspaces: "weakref.WeakSet[Workspace]" = weakref.WeakSet()
_registry_lock = threading.Lock()


class _ThisThread(threading.local):
    def __init__(self) -> None:
        self.workspace = Workspace()


this_thread = _ThisThread()


def release_spare() -> None:
    """Give back the memory that rules and threads keep for their next call."""
    with _registry_lock:
        for workspace in _workspaces:
            workspace.spare_result.clear()
            workspace.spare_scratch.clear()


def _in_huge_pages(size: int) -> np.ndarray:
    padded = np.empty(size + _ALIGNMENT, np.uint8)  # NumPy asks for huge pages, and torch does not
    return padded[-padded.ctypes.data % _ALIGNMENT :][:size]


def _take(spare: deque[Any]) -> Any:
    try:
        return spare.pop()
    except IndexError:
        return None
