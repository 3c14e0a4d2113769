"""Safetensors files, memory-mapped. The library checks the header against the file."""

import json
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dimkrum.extras import require
from dimkrum.files.limits import (
    MAX_DIMENSIONS,
    TOO_MANY_DIMENSIONS,
    aligned,
    check_count,
    check_index,
    check_json,
)
from dimkrum.files.metadata import MODULE_VERSION, Metadata, with_metadata
from dimkrum.files.npy import mapped_bytes
from dimkrum.updates.arrays import Malformed, as_tensor

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
_USUAL_DTYPES = _FLOATS if sys.byteorder == "little" else {}


def read_safetensors(path: Path, max_bytes: int) -> dict[str, Tensor]:
    library = require("safetensors.torch", "files")
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if file.read(1) != b"{":
            raise Malformed("is not in the safetensors format")
        check_index(header_bytes)
        file.seek(8)
        check_json(header := file.read(header_bytes), max_bytes)
    with library.safe_open(path, "pt") as file:
        names, metadata = file.keys(), file.metadata() or {}
        check_count(len(names) + len(metadata), max_bytes)
        entries = json.loads(header)
        if any(len(entries[name]["shape"]) > MAX_DIMENSIONS for name in names):
            raise Malformed(TOO_MANY_DIMENSIONS)
        values = mapped_bytes(path)[8 + header_bytes :]
        views = (_view(values, entries[name]) for name in names)
        tensors = [
            file.get_tensor(name) if own is None else own for name, own in zip(names, views, strict=True)
        ]
    tensors = aligned(tensors, max_bytes)  # early writers did not pad
    return with_metadata(dict(zip(names, tensors, strict=True)), metadata)


def _view(values: np.ndarray, entry: dict[str, Any]) -> Tensor | None:
    """A usual tensor, in a fraction of the library's time, which tells for a model of many small ones."""
    (first, last), dtype = entry["data_offsets"], _USUAL_DTYPES.get(entry["dtype"])
    if dtype is None or first == last:
        return None
    flat = torch.frombuffer(values[first:last], dtype=dtype)
    return flat if len(entry["shape"]) == 1 else flat.view(entry["shape"])


def write_safetensors(path: Path, update: Any, metadata: Metadata) -> None:
    library = require("safetensors.torch", "files")
    if not isinstance(update, Mapping):
        raise ValueError("a .safetensors file holds named tensors, and this update has none: use .npy or .pt")
    tensors, addresses = {}, set()
    for name, array in update.items():
        tensor = as_tensor(array).contiguous()
        tensors[name] = tensor.clone() if tensor.data_ptr() in addresses else tensor  # the format has no ties
        addresses.add(tensor.data_ptr())
    entries = {key: value for key, value in metadata.items() if not key.startswith(MODULE_VERSION)}
    library.save_file(tensors, path, metadata={"format": "pt"} | entries)  # transformers asks for a format
