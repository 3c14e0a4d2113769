"""Where a kernel runs and how it is launched. No setting changes a result."""

import math
from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any, NamedTuple

import numpy as np
import torch


class LaunchSettings(NamedTuple):
    """What the sweep of `make gpu-check` varies. The defaults are estimates for an H100."""

    # CUDA; see `CudaSettings` in csrc/common/context.h.
    overlap_stages: bool = True  # a stage starts, and prefetches, before the last has ended
    early_chunks: int = 1  # what each warp of the scan prefetches meanwhile
    chunks_ahead: int = 0  # how far it prefetches from then on
    least_waves: int = 1  # thread blocks of the scan, in multiples of what the GPU holds at once
    few_keys: int = 4096  # pairs with no more get small thread blocks, so that many run at once
    sum_threads: int = 128  # in a block of the weighted sums

    # Triton
    triton_few_keys: int = 2048  # pairs with no more get one warp
    triton_pair_keys: int = 8192  # what a larger pair's program holds at once
    triton_pair_warps: int = 16
    triton_scan_warps: int = 64  # for each multiprocessor
    triton_scan_bytes: int = 16  # of each client in a lane, once widened


class Context(NamedTuple):
    """`Context` in csrc/common/context.h."""

    num_threads: int
    device: int  # 0 on the host
    stream: int
    settings: LaunchSettings


_settings = ContextVar("launch_settings", default=LaunchSettings())  # noqa: B039  It is immutable.


@contextmanager
def launch_settings(**changes: Any) -> Iterator[None]:
    """Change some settings, for tests and for the sweep."""
    token = _settings.set(_settings.get()._replace(**changes))
    try:
        yield
    finally:
        _settings.reset(token)


def context_of(device: torch.device) -> Context:
    if (index := device.index) is None:
        return Context(torch.get_num_threads(), 0, 0, _settings.get())
    # The public current_stream() builds an object, which takes longer than a kernel launch.
    return Context(0, index, torch._C._cuda_getCurrentRawStream(index), _settings.get())


def host_zeros(shape: tuple[int, ...], dtype: type, writer: torch.device) -> np.ndarray:
    """Memory for a kernel's small results. A GPU writes straight into it, which saves a copy."""
    if writer.index is None:
        return np.zeros(shape, dtype)
    size = math.prod(shape) * np.dtype(dtype).itemsize
    pinned = torch.empty(size, dtype=torch.uint8, device="cpu", pin_memory=True)
    values: np.ndarray = np.ndarray(shape, dtype, pinned.numpy())
    values.fill(0)
    return values


def wait_for(device: torch.device) -> None:
    """Return once the caller's stream has done all its work."""
    if device.index is not None:
        torch.accelerator.current_stream(device.index).synchronize()
