"""Finding the text and the label among a file's columns."""

from collections.abc import Iterator, Sequence
from typing import Any

from dimkrum.errors import SetupError

Cells = Iterator[tuple[str, Any, Any]]
"""For each row: where it is ("line 7"), its text and its label."""


def column_key(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


def find_columns(header: Sequence[str], columns: Sequence[str], where: str) -> list[int]:
    keys = [column_key(name) for name in header]
    for column in columns:
        count = keys.count(column_key(column))
        if count > 1:
            raise SetupError(f"{where} has {count} columns named {column!r}. Rename all but one.")
        if count == 0:
            found = ", ".join(repr(name[:40]) for name in header[:12]) or "none"
            raise SetupError(
                f"{where} has no column {column!r} (its columns: {found}). "
                "Name the right ones with --text-column and --label-column."
            )
    return [keys.index(column_key(column)) for column in columns]
