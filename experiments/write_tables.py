"""Writes the tables of docs/results.md from the published records: `python -m experiments.write_tables`.

A table lies between `<!-- GRID COLUMN... -->` and `<!-- end -->`. A column is a key of the report's CSV
files, and a word such as `dataset=sst2` is a filter, as for `--only`. Cells without a run are left out.
"""

import re
from pathlib import Path

from dimkrum.simulation.many_runs.grid import Selection, load_grid, parse_filters
from dimkrum.simulation.one_run.store import Store
from dimkrum.simulation.report.cells import gather
from dimkrum.simulation.report.tables import markdown_table, summarise

FOLDER = Path(__file__).parent
PAGE = FOLDER.parent / "docs" / "results.md"
_TABLE = re.compile(r"(<!-- (\w+) ([^>\n]+) -->\n).*?(<!-- end -->)", re.DOTALL)
_ALWAYS = {"row", "column", "runs", "notes"}


def with_tables(page):
    store = Store(FOLDER / "results" / "paper")

    def rewritten(match):
        opening, name, words, closing = match.groups()
        filters = parse_filters([word for word in words.split() if "=" in word])
        grid, shown = load_grid(FOLDER / f"{name}.toml", Selection(only=filters)), {*words.split(), *_ALWAYS}
        summaries = [summarise(cell) for cell in gather(grid, store) if cell.runs]
        cells = [{key: value if key in shown else None for key, value in own.items()} for own in summaries]
        return f"{opening}{markdown_table(cells)}\n{closing}"

    return _TABLE.sub(rewritten, page)


if __name__ == "__main__":
    PAGE.write_text(with_tables(PAGE.read_text(encoding="utf-8")), encoding="utf-8")
