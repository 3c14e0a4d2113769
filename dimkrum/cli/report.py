"""`dimkrum report`: tables and figures from the records of one or more grids."""

from pathlib import Path
from typing import Annotated

import typer

from dimkrum.cli import options
from dimkrum.cli.terminal import say
from dimkrum.errors import SetupError
from dimkrum.simulation.report import write_report
from dimkrum.simulation.report.cells import gather


def report(
    grids: options.Grids,
    results: options.Results = None,
    output: Annotated[
        Path | None, typer.Option(help="The folder to write to. Default: report/ in the folder of records.")
    ] = None,
    scale: options.Scale = "paper",
    assignments: options.Assignments = None,
    filters: options.Filters = None,
    seeds: options.Seeds = None,
    first_seed: options.FirstSeed = None,
) -> None:
    """Write the grids' tables (Markdown and CSV, beside the paper's values) and figures.

    Each GRID.toml describes one table or figure, as experiments/table1.toml in a checkout does.

    Give the same --scale, --set, --results and seeds as to `dimkrum reproduce`.
    """
    loaded, selection, store = options.open_grids(
        grids, results, scale, assignments, filters, seeds, first_seed
    )
    if not store.records():
        published = grids[0].parent / "results" / scale
        raise SetupError(
            f"No records in {store.folder}. Run `dimkrum reproduce`, or check --scale and --results."
            + f" For the published runs, pass --results {published}." * any(published.glob("*.json"))
        )
    say(f"Wrote {write_report(loaded, selection, store, output or store.folder / 'report')}")
    if not any(results.runs for grid in loaded for results in gather(grid, store)):
        say(
            f"Every cell is missing: no record in {store.folder} has a run's settings and seed. "
            "Give the same --scale, --set and --first-seed as to `dimkrum reproduce`."
        )
