"""Bounds on what reading a stranger's file may cost."""

from dimkrum.updates.arrays import Malformed

MAX_INDEX_BYTES = 2**24  # of names and shapes: room for over 100,000 tensors
DEFAULT_MAX_BYTES = 2**30


def check_index(size: int) -> None:
    if size > MAX_INDEX_BYTES:
        raise Malformed(f"declares {size:,} bytes of names and shapes; the limit is {MAX_INDEX_BYTES:,}")


def check_unpacked(size: int, max_bytes: int) -> None:
    if size > max_bytes:
        raise Malformed(f"unpacks to {size:,} bytes; the limit is {max_bytes:,}")
