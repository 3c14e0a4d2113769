"""Updates in files. Safetensors, .npy and .pt are memory-mapped, so a rule streams them from the disk."""

import os
import stat
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path
from statistics import median_high
from typing import Any, NamedTuple

from dimkrum.errors import MissingExtraError
from dimkrum.files.limits import DEFAULT_MAX_BYTES, MAX_INDEX_BYTES
from dimkrum.files.npy import read_npy, write_npy
from dimkrum.files.npz import open_archive, read_npz, unpacked_bytes, write_npz
from dimkrum.files.pt import read_pt, write_pt
from dimkrum.files.safetensors import read_safetensors, write_safetensors
from dimkrum.storage import replacing
from dimkrum.updates import ClientId
from dimkrum.updates.arrays import Malformed, brief

__all__ = ["UnreadableFileError", "load", "load_clients", "save"]

PathLike = str | os.PathLike[str]


class _Format(NamedTuple):
    read: Callable[[Path, int], Any]
    write: Callable[[Path, Any], None]


FORMATS = {
    ".safetensors": _Format(read_safetensors, write_safetensors),
    ".npy": _Format(read_npy, write_npy),
    ".npz": _Format(read_npz, write_npz),
    **dict.fromkeys((".pt", ".pth", ".bin"), _Format(read_pt, write_pt)),
}


class UnreadableFileError(ValueError):
    """A file is damaged, too large, or no update at all. `reason` says which, without the file's name."""

    def __init__(self, path: PathLike, reason: str):
        super().__init__(path, reason)
        self.reason = reason

    def __str__(self) -> str:
        return f"{os.fspath(self.args[0])!r}: {self.reason}"


def load(path: PathLike, max_bytes: int | None = None) -> Any:
    """The tensor, list of tensors or state dict in a file, on the CPU, ready for any rule.

    The name's ending gives the format. The file must not change while its tensors are in use; changing the
    tensors never changes the file.

    Args:
        max_bytes: The most that the file may unpack to. By default its own size, or 1 GiB if that is more.

    Raises:
        UnreadableFileError: The content is at fault.
        OSError: The file is missing, or may not be read.
    """
    path = Path(path)
    with _blaming(path):
        size = _checked_size(path)
        limit = max(size, DEFAULT_MAX_BYTES) if max_bytes is None else max_bytes
        return FORMATS[path.suffix.lower()].read(path, limit)


def load_clients(
    paths: Mapping[ClientId, PathLike], like: PathLike | None = None
) -> tuple[dict[ClientId, Any], dict[ClientId, str]]:
    """The updates in one round's files, and the reasons for those that cannot be read, both by client id.

    A file may unpack to twice the size of `like`, such as the global model's file, or else of the median
    client's, plus 16 MiB. So no minority decides how much memory is used.
    """
    sizes = [size for path in ([like] if like else paths.values()) if (size := _declared_bytes(Path(path)))]
    max_bytes = 2 * median_high(sizes or [0]) + MAX_INDEX_BYTES
    updates, rejected = {}, {}
    for id_, path in paths.items():
        try:
            updates[id_] = load(path, max_bytes)
        except UnreadableFileError as error:
            rejected[id_] = error.reason
    return updates, rejected


def save(path: PathLike, update: Any) -> None:
    """Write an update in the format of the name's ending. An error or a kill leaves the old file whole."""
    write = writer_for(path)
    with replacing(path) as partial:
        write(partial, update)


def writer_for(path: PathLike) -> Callable[[Path, Any], None]:
    if (format_ := FORMATS.get(Path(path).suffix.lower())) is None:
        raise ValueError(f"{os.fspath(path)!r} must end in one of {', '.join(FORMATS)}")
    return format_.write


def _checked_size(path: Path) -> int:
    status = path.stat()
    if not stat.S_ISREG(status.st_mode):  # opening a pipe would wait for ever
        raise Malformed("is not a regular file")
    if path.suffix.lower() not in FORMATS:
        raise Malformed(f"does not end in one of {', '.join(FORMATS)}")
    if not status.st_size:
        raise Malformed("is empty")
    path.open("rb").close()  # the readers would report a lack of permission as damage
    return status.st_size


def _declared_bytes(path: Path) -> int | None:
    with suppress(UnreadableFileError), _blaming(path):
        size = _checked_size(path)
        if path.suffix.lower() != ".npz":
            return size
        with open_archive(path) as archive:
            return unpacked_bytes(archive)
    return None


@contextmanager
def _blaming(path: Path) -> Iterator[None]:
    """Turn whatever a file's content makes a parser raise into one error. The server's own faults pass."""
    try:
        yield
    except (FileNotFoundError, PermissionError, MissingExtraError):
        raise
    except Malformed as fault:
        raise UnreadableFileError(path, str(fault)) from None
    except Exception as error:
        raise UnreadableFileError(path, f"is truncated or damaged ({brief(str(error))})") from None
