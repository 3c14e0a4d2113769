"""Reading a user's labelled texts from CSV, JSON Lines or Parquet."""

import csv
import json
import math
import re
import unicodedata
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice
from pathlib import Path
from typing import Any, TextIO

import numpy as np

from dimkrum.extras import require
from dimkrum.simulation.data.corpus import Corpus, Rows
from dimkrum.simulation.settings import SetupError

MAX_FILE_BYTES = 2**30
MAX_CLASSES = 1000
HELD_OUT_SHARE = 0.1
"""The share of the rows that becomes the test set when there is no test file."""

_DELIMITERS = ",;\t|"
_MAX_LINES_ABOVE_HEADER = 20
_MISSING_VALUE = re.compile(r"nan|#n/a|#[a-z/0]+[!?]")

Cells = Iterator[tuple[str, Any, Any]]
"""For each row: where it is ("line 7"), its text and its label."""


def read_corpus(path: Path, test_path: Path | None, text_column: str, label_column: str) -> Corpus:
    """Read a training file and, if there is none for testing, hold out a fixed tenth of its rows."""
    if _column_key(text_column) == _column_key(label_column):
        raise SetupError(f"--text-column and --label-column both name {label_column!r}. Name two columns.")
    files = [read_labelled(file, text_column, label_column) for file in (path, test_path) if file]
    classes = _sorted_classes(set(files[0][1]))
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise SetupError(
            f"{path}: column {label_column!r} must hold 2 to {MAX_CLASSES} different labels, but has "
            f"{len(classes)}. Name the column of class labels with --label-column."
        )
    _check_for_stray_labels(path, Counter(files[0][1]))
    positions = {name: position for position, name in enumerate(classes)}
    if unseen := set(files[-1][1]) - set(classes):
        raise SetupError(
            f"{test_path} has the label {min(unseen)!r}, which {path} lacks. Use one set of labels."
        )
    splits = [
        Rows(texts, np.array([positions[name] for name in labels], np.int64)) for texts, labels in files
    ]
    if test_path is None:
        order = np.random.RandomState(0).permutation(len(splits[0].items))
        held_out = math.ceil(HELD_OUT_SHARE * len(order))
        splits = [splits[0].take(order[held_out:]), splits[0].take(order[:held_out])]
    return Corpus(f"file {path.name}", classes, *splits)


def read_labelled(path: Path, text_column: str, label_column: str) -> tuple[list[str], list[str]]:
    """Return the texts and the labels' names. Blank rows are skipped; half-filled ones are an error."""
    readers = {".csv": _csv_cells, ".tsv": _csv_cells, ".parquet": _parquet_cells}
    readers |= dict.fromkeys([".jsonl", ".ndjson", ".json"], _json_cells)
    if not path.is_file():
        raise SetupError(f"There is no file {path}. Check the path.")
    if path.suffix.lower() not in readers:
        raise SetupError(f"{path}: cannot read this kind of file. Save it as one of {', '.join(readers)}.")
    if path.stat().st_size > MAX_FILE_BYTES:
        raise SetupError(
            f"{path} is larger than the limit of {MAX_FILE_BYTES >> 20} MiB. Use a sample of it."
        )
    texts, labels = [], []
    try:
        for place, text, label in readers[path.suffix.lower()](path, (text_column, label_column)):
            text, label = (_cell_text(cell, f"{path}, {place}") for cell in (text, label))
            if text and label:
                texts.append(text)
                labels.append(label)
            elif text or label:
                empty = label_column if text else text_column
                raise SetupError(f"{path}, {place}: {empty!r} is empty. Fill it in or delete the row.")
    except UnicodeError as error:
        raise SetupError(f"{path} is not UTF-8 text ({error}). Save it as UTF-8.") from None
    if not texts:
        raise SetupError(f"{path} has no rows. It needs a text and a label in each.")
    names = {label: class_name(label) for label in set(labels)}
    return texts, [names[label] for label in labels]


def class_name(label: str) -> str:
    """One name for labels that differ only in spelling: "Good " and "good", or "1.0" and "1"."""
    label = unicodedata.normalize("NFKC", label)
    number = _number(label)
    if number is None:
        return " ".join(label.casefold().split())
    return str(int(number)) if number.is_integer() else str(number)


def read_parquet(path: Path, columns: Sequence[str]) -> list[list[Any]]:
    """The values of the named columns."""
    arrow, parquet = require("pyarrow", "experiments"), require("pyarrow.parquet", "experiments")
    try:
        with parquet.ParquetFile(path) as file:
            header = file.schema_arrow.names
            names = [header[position] for position in _find_columns(header, columns, str(path))]
            table = file.read(names)
    except (arrow.ArrowException, OSError) as error:
        raise SetupError(f"{path} cannot be read as Parquet: {error}") from None
    return [table[name].to_pylist() for name in names]


def _number(label: str) -> float | None:
    try:
        number = float(label)
    except ValueError:
        return None
    return number if math.isfinite(number) else None


def _check_for_stray_labels(path: Path, counts: Counter[str]) -> None:
    """A typing error, a row of totals or a spreadsheet's error would otherwise become a class of its own."""
    for name, count in counts.items():
        if _MISSING_VALUE.fullmatch(name):
            raise SetupError(
                f"{path}: the label {name!r} marks a missing value. Fill in or delete those rows."
            )
        if count == 1:
            raise SetupError(f"{path}: only one row has the label {name!r}. Correct or delete that row.")


def _sorted_classes(names: Iterable[str]) -> tuple[str, ...]:
    return tuple(sorted(names, key=lambda name: (_number(name) is None, _number(name) or 0, name)))


def _cell_text(cell: Any, where: str) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if not isinstance(cell, str | int | float):
        raise SetupError(f"{where}: expected a text and one label, found a {type(cell).__name__}.")
    text = str(cell).strip()
    text.encode()  # JSON can spell half of a surrogate pair, which is not text
    return text


def _column_key(name: str) -> str:
    return " ".join(name.casefold().replace("_", " ").split())


def _find_columns(header: Sequence[str], columns: Sequence[str], where: str) -> list[int]:
    keys = [_column_key(name) for name in header]
    for column in columns:
        count = keys.count(_column_key(column))
        if count > 1:
            raise SetupError(f"{where} has {count} columns named {column!r}. Rename all but one.")
        if count == 0:
            found = ", ".join(repr(name[:40]) for name in header[:12]) or "none"
            raise SetupError(
                f"{where} has no column {column!r} (its columns: {found}). "
                "Name the right ones with --text-column and --label-column."
            )
    return [keys.index(_column_key(column)) for column in columns]


def _parquet_cells(path: Path, columns: Sequence[str]) -> Cells:
    for number, (text, label) in enumerate(zip(*read_parquet(path, columns), strict=True), 1):
        yield f"row {number}", text, label


def _json_cells(path: Path, columns: Sequence[str]) -> Cells:
    with path.open(encoding="utf-8-sig") as file:
        for number, line in enumerate(file, 1):
            if not line.strip():
                continue
            try:
                row = json.loads(line)
            except (ValueError, RecursionError):
                row = None
            if not isinstance(row, dict):
                raise SetupError(
                    f"{path}, line {number} is not a JSON object. Write one object on each line."
                )
            values = list(row.values())
            text, label = _find_columns(list(row), columns, f"{path}, line {number}")
            yield f"line {number}", values[text], values[label]


def _find_header(file: TextIO, columns: Sequence[str]) -> tuple[int, str]:
    """The line and the delimiter that give the most wanted columns; exports may start with a title."""
    wanted = set(map(_column_key, columns))
    best, best_match = (0, ","), (0, 0)
    for number, line in enumerate(islice(file, _MAX_LINES_ABOVE_HEADER)):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            match = (len(wanted.intersection(map(_column_key, cells))), len(cells) > 1)
            if match > best_match:
                best, best_match = (number, delimiter), match
    file.seek(0)
    return best


def _csv_cells(path: Path, columns: Sequence[str]) -> Cells:
    csv.field_size_limit(max(csv.field_size_limit(), MAX_FILE_BYTES))
    with path.open(encoding="utf-8-sig", newline="") as file:
        skipped, delimiter = _find_header(file, columns)
        # Strict, or a stray quotation mark would silently swallow the rows after it.
        reader = csv.reader(
            islice(file, skipped, None), delimiter=delimiter, skipinitialspace=True, strict=True
        )
        line = skipped + 1
        try:
            header = next(reader, [])
            text, label = _find_columns(header, columns, str(path))
            line = skipped + reader.line_num + 1
            for row in reader:
                if any(cell.strip() for cell in row[len(header) :]):
                    raise csv.Error(f"{len(row)} cells under {len(header)} headings")
                row += [""] * (len(header) - len(row))
                if row != header:  # files that were joined repeat it
                    yield f"line {line}", row[text], row[label]
                line = skipped + reader.line_num + 1
        except csv.Error as error:
            raise SetupError(
                f"{path}, line {line}: {error}. Put quotes around a text that holds {delimiter!r} or a "
                "quote, and double the quotes inside it."
            ) from None
