"""Reading a `Block` from Triton, and declaring and launching kernels that take plain addresses."""

import inspect
from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np
import torch
import triton
import triton.language as tl

from dimkrum.ops.backends import triton_is_interpreted

TRITON_TYPES = {
    torch.float32: tl.float32,
    torch.float16: tl.float16,
    torch.bfloat16: tl.bfloat16,
    torch.float64: tl.float64,
}


def kernel(function: Callable[..., None]) -> Any:
    """`triton.jit` that compiles once for each set of constants, whatever the sizes and addresses."""
    parameters = inspect.signature(function).parameters.values()
    return triton.jit(
        function, do_not_specialize=[p.name for p in parameters if p.annotation is not tl.constexpr]
    )


_HAS_GPU = torch.cuda.is_available() and not triton_is_interpreted()
_compiled: dict[tuple[Any, ...], Any] = {}


def run_kernel(
    function: Any, grid: tuple[int, int], warps: int, device: int, values: tuple, constants: tuple
) -> None:
    """Run a `kernel` on the current stream of GPU `device`, or in the interpreter.

    Only constants select a variant, so later calls go straight to the compiled kernel, past Triton's
    inspection of the arguments.
    """
    if _HAS_GPU and device != torch.cuda.current_device():
        with torch.cuda.device(device):
            return run_kernel(function, grid, warps, device, values, constants)
    key = function.fn, device, warps, constants
    if compiled := _compiled.get(key):
        compiled[*grid, 1](*values, *constants)
    else:
        # The interpreter returns None. Newer Tritons fuse products into sums only if asked to.
        _compiled[key] = function[grid](*values, *constants, num_warps=warps, enable_fp_fusion=True)


@cache
def count_multiprocessors(device: torch.device) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count


def resident_warps(device: torch.device) -> int:
    return 64 * count_multiprocessors(device) if device.type == "cuda" else 8  # or a few, in the interpreter


def address_of(memory: np.ndarray | torch.Tensor | None) -> int:
    if memory is None:
        return 0
    return memory.ctypes.data if isinstance(memory, np.ndarray) else memory.data_ptr()


@triton.constexpr_function
def count_halvings(size):
    """That take `size` items down to one."""
    return (size - 1).bit_length()


@triton.jit
def pointer_to(address, dtype: tl.constexpr):
    return address.to(tl.int64).to(tl.pointer_type(dtype))


@triton.jit
def find_segment(table, segments, column):
    """The segment that holds `column`, which may be a scalar or a vector."""
    segment, span = (column * 0).to(tl.int32), segments
    while span > 1:
        half = span // 2
        segment += tl.where(tl.load(table + segment + half) <= column, half, 0)
        span -= half
    return segment


@triton.jit
def origin_of(table, segments, n, segment, client, STORED: tl.constexpr):
    """Where a client's column 0 would be if the segment reached back that far."""
    address = tl.load(table + segments + 1 + tl.cast(segment, tl.int64) * n + client)
    return pointer_to(address, STORED) - tl.load(table + segment)
