"""The rows of a CSV or TSV file."""

import csv
from collections.abc import Sequence

from dimkrum.errors import SetupError
from dimkrum.simulation.data.columns import Cells, column_key, find_columns

_DELIMITERS = ",;\t|"
_MAX_LINES_ABOVE_HEADER = 20


def delimited_cells(lines: list[str], columns: Sequence[str], where: str) -> Cells:
    csv.field_size_limit(max([csv.field_size_limit(), sum(map(len, lines))]))
    skipped, delimiter = _find_header(lines, columns)
    lines = lines[skipped:]
    # Strict, or a quotation mark that is never closed would swallow the rows after it.
    reader = csv.reader(
        lines,
        delimiter=delimiter,
        quoting=csv.QUOTE_NONE if delimiter == "\t" and _quotes_are_text(lines) else csv.QUOTE_MINIMAL,
        skipinitialspace=True,
        strict=True,
    )
    start, labels, long_rows = 0, set(), []
    try:
        header = next(reader, [])
        text, label = find_columns(header, columns, where)
        start = reader.line_num
        for row in reader:
            if any(cell.strip() for cell in row[len(header) :]):
                raise csv.Error(f"{len(row)} cells under {len(header)} headings")
            row += [""] * (len(header) - len(row))
            if row != header:  # files that were joined repeat it
                labels.add(row[label].strip())
                yield f"line {skipped + start + 1}", row[text], row[label]
            if reader.line_num > start + 1:
                long_rows.append((start, reader.line_num))
            start = reader.line_num

        # Two stray quotation marks join the rows between them into one valid row.
        labels.discard("")
        for start, stop in long_rows:
            split = [line.split(delimiter) for line in lines[start:stop] if line.strip()]
            labelled = sum(_has_label(cells, label, len(header), labels) for cells in split)
            if labelled > max(1, len(split) / 2):
                raise csv.Error(f"quotes join it to line {skipped + stop}, but those lines look like rows")
    except csv.Error as error:
        raise SetupError(
            f"{where}, line {skipped + start + 1}: {error}. Put quotes around a text that holds "
            f"{delimiter!r} or a quote, and double the quotes inside it, or save the file as JSON Lines."
        ) from None


def _has_label(cells: list[str], column: int, width: int, labels: set[str]) -> bool:
    """Counts from either end, since a delimiter in the text shifts the cells after it."""
    shifted = column + max(0, len(cells) - width)
    return len(cells) > max(1, column) and not labels.isdisjoint(cells[i].strip() for i in (column, shifted))


def _find_header(lines: list[str], columns: Sequence[str]) -> tuple[int, str]:
    """The line and the delimiter that give the most wanted columns; exports may start with a title."""
    wanted = set(map(column_key, columns))
    best, best_match = (0, ","), (0, 0)
    for number, line in enumerate(lines[:_MAX_LINES_ABOVE_HEADER]):
        for delimiter in _DELIMITERS:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            match = (len(wanted.intersection(map(column_key, cells))), len(cells) > 1)
            if match > best_match:
                best, best_match = (number, delimiter), match
    return best


def _quotes_are_text(lines: list[str]) -> bool:
    """Spreadsheets quote a TSV file's cells as in CSV. Most other programs write them as they are.

    A file is of the second kind if every line is a whole row, and some line's quotes are not CSV's.
    """
    if len({line.count("\t") for line in lines if line.strip()}) > 1:
        return False
    try:
        rows = sum(1 for _ in csv.reader(lines, delimiter="\t", skipinitialspace=True, strict=True))
    except csv.Error:
        return True
    return rows < len(lines)
