"""Files that are replaced in one step, and nested state stored in them without pickle."""

import json
import os
import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np
import torch
from torch import Tensor

FILE_VERSION = 1


@contextmanager
def replacing(path: str | os.PathLike[str], mode: int = 0o666) -> Iterator[Path]:
    """Give a file to write, which then replaces `path`. An error or a kill leaves the old file whole."""
    target = Path(path).resolve()  # write through a symbolic link, not over it
    if target.exists() and not target.is_file():
        raise ValueError(f"{path} is not a regular file, so it is not replaced")
    target.parent.mkdir(parents=True, exist_ok=True)
    partial = target.with_name(f".{target.name}.{secrets.token_hex(4)}.partial")
    partial.touch(mode, exist_ok=False)
    try:
        yield partial
        with partial.open("rb+") as file:
            os.fsync(file.fileno())
        os.replace(partial, target)
    finally:
        partial.unlink(missing_ok=True)


def save_state(path: str | os.PathLike[str], state: Any) -> None:
    """Write tensors, numbers, strings and None, nested in dicts, lists and tuples, as one .npz archive.

    Only its owner may read the file, since a rule's state holds the key to its noise.
    """
    arrays: dict[str, Any] = {}
    tree = json.dumps({"version": FILE_VERSION, "state": _encode(state, arrays)})
    with replacing(path, 0o600) as partial, partial.open("wb") as file:
        np.savez(file, tree=np.frombuffer(tree.encode(), np.uint8), **arrays)


def load_state(path: str | os.PathLike[str]) -> Any:
    """What `save_state` wrote, with tensors on the CPU. Any other content raises ValueError."""
    with open(path, "rb") as file:
        try:
            archive = np.lib.npyio.NpzFile(file, allow_pickle=False)
            tree = json.loads(archive["tree"].tobytes())
            if (version := tree["version"]) == FILE_VERSION:
                return _decode(tree["state"], archive)
        except Exception as error:  # zipfile, NumPy, json and torch each have their own
            raise ValueError(f"{path} is damaged, or is not a dimkrum state file ({error})") from None
    raise ValueError(f"{path} has format version {version!r}, and this dimkrum reads version {FILE_VERSION}")


def _encode(value: Any, arrays: dict[str, Any]) -> Any:
    if isinstance(value, Tensor):
        name = str(len(arrays))
        # As bytes, since NumPy has no bfloat16. A single value counts as contiguous whatever its stride.
        flat = value.detach().cpu().contiguous().as_strided((value.numel(),), (1,))
        arrays[name] = flat.view(torch.uint8).numpy()
        return {"tensor": name, "dtype": str(value.dtype).removeprefix("torch."), "shape": list(value.shape)}
    if isinstance(value, dict):  # as pairs, since JSON would turn int keys into strings
        return {"dict": [[_encode(key, arrays), _encode(item, arrays)] for key, item in value.items()]}
    if isinstance(value, (list, tuple)):
        items = [_encode(item, arrays) for item in value]
        return items if isinstance(value, list) else {"tuple": items}
    if isinstance(value, int) and value.bit_length() > 64:  # Python limits the digits of a decimal int
        return {"int": hex(value)}
    return value


def _decode(value: Any, archive: Any) -> Any:
    if isinstance(value, list):
        return [_decode(item, archive) for item in value]
    if not isinstance(value, dict):
        return value
    if "dict" in value:
        return dict(_decode(value["dict"], archive))
    if "int" in value:
        return int(value["int"], 16)
    if "tuple" in value:
        return tuple(_decode(value["tuple"], archive))
    raw, dtype = torch.from_numpy(archive[value["tensor"]]), getattr(torch, value["dtype"])
    return (raw.view(dtype) if len(raw) else raw.new_empty(0, dtype=dtype)).view(value["shape"])
