"""One tensor or NumPy array from a stranger: whether kernels can read it, and a tensor that shares it."""

import reprlib
from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dimkrum.ops.layout import FLOAT_DTYPES

# Exact types: a subclass may report one shape and hold another, or hold no memory at all.
TORCH_TYPES = frozenset((Tensor, torch.nn.Parameter))
NUMPY_TYPES = frozenset((np.ndarray, np.memmap))

_NUMPY_DTYPES = {
    (np.dtype(name).kind, np.dtype(name).itemsize): getattr(torch, name)
    for name in (
        "bool",
        "float16",
        "float32",
        "float64",
        *(f"{u}int{8 << b}" for u in ("", "u") for b in range(4)),
    )
}
READABLE_DTYPES = frozenset((*FLOAT_DTYPES, *_NUMPY_DTYPES.values()))
CPU = torch.device("cpu")

_shortener = reprlib.Repr()
_shortener.maxstring = 80
brief = _shortener.repr  # for a client's names and shapes: bounded, with control characters escaped


class Malformed(Exception):
    """Why something cannot be an update, as a short phrase that lacks its subject."""


def type_name(value: object) -> str:
    return brief(type(value).__name__)


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def describe_array(array: Any) -> tuple[torch.dtype, torch.device]:
    """The dtype and device of a dense tensor or array, whose values are not touched."""
    if type(array) in TORCH_TYPES:
        if array.layout is not torch.strided or array.is_nested:
            raise Malformed("is a sparse or nested tensor, not a dense one")
        if array.dtype not in READABLE_DTYPES:
            raise Malformed(f"has the unsupported dtype {dtype_name(array.dtype)}")
        if array.is_meta:
            raise Malformed("is on the meta device")
        if not array.data_ptr() and array.numel():
            raise Malformed("has no memory behind it")
        return array.dtype, array.device
    if type(array) in NUMPY_TYPES or isinstance(array, np.generic):  # arithmetic on 0-d arrays gives scalars
        if (dtype := _NUMPY_DTYPES.get((array.dtype.kind, array.dtype.itemsize))) is None:
            raise Malformed(f"has the unsupported dtype {array.dtype.name}")
        return dtype, CPU
    raise Malformed(f"is of type {type_name(array)}, not a plain tensor or array")


def as_tensor(array: Any) -> Tensor:
    """An array that `describe_array` accepted, as a tensor. Only what torch cannot view is copied."""
    if isinstance(array, Tensor):
        return array.resolve_neg() if array.is_neg() else array
    array = np.asarray(array)
    if not (array.flags.aligned and array.dtype.isnative) or min(array.strides, default=0) < 0:
        array = np.array(array, dtype=array.dtype.newbyteorder("="), order="C")
    return torch.from_dlpack(array)  # unlike from_numpy, this takes read-only memory without a warning


class AsTensors(Sequence[Tensor]):
    """NumPy arrays as tensors. Each costs microseconds and kernels need none, so it is made on demand."""

    __slots__ = ("arrays",)

    def __init__(self, arrays: Sequence[np.ndarray]):
        self.arrays = arrays

    def __len__(self) -> int:
        return len(self.arrays)

    def __getitem__(self, place: Any) -> Any:
        return as_tensor(self.arrays[place])
