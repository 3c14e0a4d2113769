"""Reading a user's labelled texts from CSV, JSON Lines or Parquet."""

import json
import math
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
from charset_normalizer import from_path

from dimkrum.errors import SetupError
from dimkrum.extras import require
from dimkrum.simulation.data.columns import Cells, column_key, find_columns
from dimkrum.simulation.data.corpus import Corpus, Rows
from dimkrum.simulation.data.delimited import delimited_cells
from dimkrum.simulation.data.labels import check_for_stray_labels, class_name, sorted_classes

MAX_FILE_BYTES = 2**30
MAX_CLASSES = 1000
HELD_OUT_SHARE = 0.1
"""The share of the rows that becomes the test set when there is no test file."""

_LINE = re.compile(r"[^\r\n]*(?:\r\n?|\n)|[^\r\n]+")
_ENCODINGS = ["utf_8", "utf_16", "cp1252"]
"""What editors and spreadsheets write. With more to choose from, short files are guessed wrong."""


def read_corpus(path: Path, test_path: Path | None, text_column: str, label_column: str) -> Corpus:
    """Read a training file and, if there is none for testing, hold out a fixed tenth of its rows."""
    if column_key(text_column) == column_key(label_column):
        raise SetupError(f"--text-column and --label-column both name {label_column!r}. Name two columns.")
    files = [read_labelled(file, text_column, label_column) for file in (path, test_path) if file]
    classes = sorted_classes(set(files[0][1]))
    if not 2 <= len(classes) <= MAX_CLASSES:
        raise SetupError(
            f"{path}: column {label_column!r} must hold 2 to {MAX_CLASSES} different labels, but has "
            f"{len(classes)}. Name the column of class labels with --label-column."
        )
    check_for_stray_labels(path, Counter(files[0][1]))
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
    readers = dict.fromkeys([".csv", ".tsv", ".txt"], _delimited_cells) | {".parquet": _parquet_cells}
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


def read_parquet(path: Path, columns: Sequence[str]) -> list[list[Any]]:
    """The values of the named columns."""
    arrow, parquet = require("pyarrow", "experiments"), require("pyarrow.parquet", "experiments")
    try:
        with parquet.ParquetFile(path) as file:
            header = file.schema_arrow.names
            names = [header[position] for position in find_columns(header, columns, str(path))]
            table = file.read(names)
    except (arrow.ArrowException, OSError) as error:
        raise SetupError(f"{path} cannot be read as Parquet: {error}") from None
    return [table[name].to_pylist() for name in names]


def _cell_text(cell: Any, where: str) -> str:
    if cell is None or (isinstance(cell, float) and math.isnan(cell)):
        return ""
    if not isinstance(cell, str | int | float):
        raise SetupError(f"{where}: expected a text and one label, found a {type(cell).__name__}.")
    text = str(cell).strip()
    text.encode()  # JSON can spell half of a surrogate pair, which is not text
    return text


def _parquet_cells(path: Path, columns: Sequence[str]) -> Cells:
    for number, (text, label) in enumerate(zip(*read_parquet(path, columns), strict=True), 1):
        yield f"row {number}", text, label


def _json_cells(path: Path, columns: Sequence[str]) -> Cells:
    for number, line in enumerate(_read_lines(path), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line, parse_float=str)  # as written, since 1.10 is not the label 1.1
        except (ValueError, RecursionError):
            row = None
        if not isinstance(row, dict):
            raise SetupError(f"{path}, line {number} is not a JSON object. Write one object on each line.")
        values = list(row.values())
        text, label = find_columns(list(row), columns, f"{path}, line {number}")
        yield f"line {number}", values[text], values[label]


def _delimited_cells(path: Path, columns: Sequence[str]) -> Cells:
    return delimited_cells(_read_lines(path), columns, str(path))


def _read_lines(path: Path) -> list[str]:
    """With their endings. Only CR and LF end one, where `str.splitlines` knows more."""
    decoded = from_path(path, cp_isolation=_ENCODINGS, preemptive_behaviour=False).best()
    if decoded is None:
        raise SetupError(f"{path} is not text in UTF-8, UTF-16 or Windows-1252. Save it as UTF-8.")
    return _LINE.findall(str(decoded))
