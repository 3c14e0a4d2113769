"""The .npy format, in files, in .npz archives and in Flower's messages, read without a copy."""

import io
import math
from functools import lru_cache
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from numpy.lib import format as npy_format
from torch import Tensor

from dimkrum.files.limits import check_unpacked
from dimkrum.files.metadata import Metadata
from dimkrum.updates.arrays import Malformed, as_tensor, brief, describe_array

MAX_HEADER_BYTES = 2048  # 64 dimensions fit
_USUAL_BYTES = 128  # NumPy pads nearly every header to this
_USUAL_START = npy_format.magic(1, 0) + (_USUAL_BYTES - 10).to_bytes(2, "little")
_HEADER_READERS = {(1, 0): npy_format.read_array_header_1_0, (2, 0): npy_format.read_array_header_2_0}


def view_npy(buffer: Any) -> np.ndarray:
    """The array in these bytes. Unlike `np.load`, this allocates nothing, whatever the header claims."""
    header, start = buffer[:_USUAL_BYTES], _USUAL_BYTES
    if type(header) is not bytes or not header.startswith(_USUAL_START):
        start = _header_bytes(bytes(buffer[:12]))
        header = bytes(buffer[: min(start, MAX_HEADER_BYTES)])
    shape, order, dtype, size = _parse_header(header)
    if (held := len(buffer) - start) != size:
        fault = "is truncated" if held < size else "is too long"
        raise Malformed(f"{fault}: it has {held:,} bytes of values for the shape {brief(shape)}")
    return np.ndarray(shape, dtype, buffer, start, None, order)


def _header_bytes(head: bytes) -> int:
    if not head.startswith(npy_format.MAGIC_PREFIX):
        raise Malformed("is not in the .npy format")
    length_ends = 10 if head[6:7] == b"\x01" else 12
    return length_ends + int.from_bytes(head[8:length_ends], "little")


@lru_cache(maxsize=1024)  # NumPy takes 20 microseconds for each, and every client sends the same ones
def _parse_header(header: bytes) -> tuple[tuple[int, ...], Any, np.dtype, int]:
    if sum(map(header.count, b"([{")) > 16:  # Python's parser reports a deep nest as a lack of memory
        raise Malformed("has a damaged .npy header")
    stream = io.BytesIO(header)
    try:
        shape, is_fortran, dtype = _HEADER_READERS[npy_format.read_magic(stream)](stream)
        np.broadcast_to(np.float64(), shape)  # raises for a shape that no array can have
    except MemoryError:
        raise
    except Exception:  # the header is a Python literal, whose parser has many ways to fail
        raise Malformed("has a damaged .npy header") from None
    if dtype.hasobject:
        raise Malformed("holds Python objects, which are never unpickled; save named arrays with np.savez")
    describe_array(np.empty(0, dtype))
    return shape, "F" if is_fortran else "C", dtype, math.prod(shape) * dtype.itemsize


def npy_bytes(array: np.ndarray) -> bytes:
    """What `np.save` writes for a contiguous array, in one copy where it makes two."""
    header = io.BytesIO()
    npy_format.write_array_header_1_0(header, npy_format.header_data_from_array_1_0(array))
    return b"".join((header.getvalue(), array.ravel("K").data))


def mapped_bytes(path: Path) -> np.ndarray:
    """Writing to them does not change the file. Python's own mmap would hold a descriptor for each client."""
    return torch.from_file(str(path), shared=False, size=path.stat().st_size, dtype=torch.uint8).numpy()


def read_npy(path: Path, max_bytes: int) -> Tensor:
    array = view_npy(mapped_bytes(path))
    if not (array.flags.aligned and array.dtype.isnative):  # torch needs a copy of these
        check_unpacked(array.nbytes, max_bytes)
    return as_tensor(array)


def write_npy(path: Path, update: Any, metadata: Metadata) -> None:
    if not isinstance(update, (Tensor, np.ndarray)):
        raise ValueError("a .npy file holds one array, and this update has several: use .npz or .pt")
    with path.open("wb") as file:
        # Given the file itself, NumPy would write through C's buffer, and could miss that the disk is full.
        np.save(SimpleNamespace(write=file.write), as_numpy(update), allow_pickle=False)


def as_numpy(array: Tensor | np.ndarray) -> np.ndarray:
    tensor = as_tensor(array)
    if tensor.dtype is torch.bfloat16:
        raise ValueError("NumPy's formats cannot hold bfloat16: use .safetensors or .pt")
    return tensor.numpy(force=True)
