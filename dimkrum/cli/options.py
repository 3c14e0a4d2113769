"""Options that several commands share."""

from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

import typer

from dimkrum.assignments import parse_assignments
from dimkrum.simulation.many_runs.grid import Grid, Selection, load_grids, parse_filters
from dimkrum.simulation.one_run.scales import SCALES
from dimkrum.simulation.one_run.store import Store

DataSet = Annotated[
    str,
    typer.Option(help="sst2, imdb, amazon, agnews, mnist, generated, or a CSV, JSON Lines or Parquet file."),
]
TextColumn = Annotated[str, typer.Option(help="The column of texts in your own file.")]
LabelColumn = Annotated[str, typer.Option(help="The column of labels in your own file.")]
TestFile = Annotated[
    str | None, typer.Option(help="The test rows for your own file. Default: a tenth of it is held out.")
]
DataDir = Annotated[
    Path | None,
    typer.Option(
        help="A folder with NAME/train.parquet and NAME/test.parquet. Default: the Hugging Face Hub."
    ),
]
ParaphraseDir = Annotated[
    Path | None, typer.Option(help="The folder of HiddenKiller's paraphrases. Default: --data-dir.")
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda or cuda:N.")]
Scale = Annotated[str, typer.Option(help=f"The size of each run: {', '.join(SCALES)}. quick suits a CPU.")]
Assignments = Annotated[
    list[str] | None,
    typer.Option(
        "--set",
        metavar="KEY=VALUE",
        help="Change any setting, such as dirichlet=0.9 or rule_options.rho=1e-4. May be repeated.",
    ),
]
# Typer 0.20 under click 8.5 drops the help of arguments, so each command's own text describes them.
Grids = Annotated[list[Path], typer.Argument(metavar="GRID.toml...")]
Filters = Annotated[
    list[str] | None,
    typer.Option(
        "--only",
        metavar="KEY=VALUE,...",
        help="Keep the runs with one of these values, such as dataset=sst2,agnews. May be repeated.",
    ),
]
Seeds = Annotated[int | None, typer.Option(min=1, help="The number of seeds. Default: the grid's.")]
FirstSeed = Annotated[int | None, typer.Option(min=0, help="The first seed. Default: the grid's.")]
Results = Annotated[Path | None, typer.Option(help="The folder of run records. Default: runs/SCALE.")]


def open_grids(
    paths: Sequence[Path],
    results: Path | None,
    scale: str,
    assignments: list[str] | None,
    filters: list[str] | None,
    seeds: int | None,
    first_seed: int | None,
) -> tuple[list[Grid], Selection, Store]:
    selection = Selection(
        scale=scale,
        overrides=parse_assignments(assignments or []),
        only=parse_filters(filters or []),
        seeds=seeds,
        first_seed=first_seed,
    )
    return load_grids(paths, selection), selection, Store(results or Path("runs", scale))
