"""From the labels in a user's file to classes."""

import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable
from decimal import Decimal
from pathlib import Path

from dimkrum.errors import SetupError

_MISSING_VALUE = re.compile(r"nan|#n/a|#[a-z/0]+[!?]")
_WRITTEN_AS_FLOAT = re.compile(r"-?\d{1,18}(\.0+|(\.\d+)?e\+\d\d)")
"""How programs write a whole number that went through a float: 1.0 or 1.000e+00."""


def class_name(label: str) -> str:
    """One name for "Good " and "good", and for "1.0" and "1". Other numbers are text: "1.10" is not "1.1"."""
    name = " ".join(unicodedata.normalize("NFKC", label).casefold().split())
    if _WRITTEN_AS_FLOAT.fullmatch(name) and (number := Decimal(name)) == int(number):
        return str(int(number))
    return name


def as_number(label: str) -> float | None:
    try:
        number = float(label)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def sorted_classes(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(names, key=lambda name: (as_number(name) is None, as_number(name) or 0, name)))


def check_for_stray_labels(path: Path, counts: Counter[str]) -> None:
    """A typing error, a row of totals or a spreadsheet's error would otherwise become a class of its own."""
    for name, count in counts.items():
        if _MISSING_VALUE.fullmatch(name):
            raise SetupError(
                f"{path}: the label {name!r} marks a missing value. Fill in or delete those rows."
            )
        if count == 1:
            raise SetupError(f"{path}: only one row has the label {name!r}. Correct or delete that row.")
