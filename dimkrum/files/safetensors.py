"""Safetensors files, memory-mapped. The library checks the header against the file."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from torch import Tensor

from dimkrum.extras import require
from dimkrum.files.limits import check_index, check_unpacked
from dimkrum.updates.arrays import Malformed, as_tensor


def read_safetensors(path: Path, max_bytes: int) -> dict[str, Tensor]:
    library = require("safetensors.torch", "files")
    with path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        if file.read(1) != b"{":
            raise Malformed("is not in the safetensors format")
    check_index(header_bytes)
    tensors: dict[str, Tensor] = library.load_file(path)
    # Early writers did not pad the header.
    unaligned = [name for name, tensor in tensors.items() if tensor.data_ptr() % tensor.element_size()]
    check_unpacked(sum(tensors[name].nbytes for name in unaligned), max_bytes)
    return tensors | {name: tensors[name].clone() for name in unaligned}


def write_safetensors(path: Path, update: Any) -> None:
    library = require("safetensors.torch", "files")
    if not isinstance(update, Mapping):
        raise ValueError("a .safetensors file holds named tensors, and this update has none: use .npy or .pt")
    tensors, addresses = {}, set()
    for name, array in update.items():
        tensor = as_tensor(array).contiguous()
        tensors[name] = tensor.clone() if tensor.data_ptr() in addresses else tensor  # the format has no ties
        addresses.add(tensor.data_ptr())
    mode = path.stat().st_mode
    library.save_file(tensors, path, metadata={"format": "pt"})  # transformers asks for this entry
    path.chmod(mode)  # the library swaps in a file that only its owner can read
