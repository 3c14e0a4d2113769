"""Turning run records into a page of tables and figures."""

from collections import Counter
from collections.abc import Callable, Sequence
from pathlib import Path
from urllib.parse import quote

from dimkrum.errors import SetupError
from dimkrum.simulation.many_runs.grid import Grid, Selection
from dimkrum.simulation.one_run.records import Record
from dimkrum.simulation.one_run.store import Store
from dimkrum.simulation.report import figures, tables
from dimkrum.simulation.report.cells import CellResults, gather
from dimkrum.simulation.report.tables import escape_markdown

MAX_PANELS = 32


def write_report(grids: Sequence[Grid], selection: Selection, store: Store, folder: Path) -> Path:
    """Write `report.md`, a CSV file for each table and the pictures into `folder`. Return the page's path."""
    if len({grid.name for grid in grids}) < len(grids):
        raise SetupError(
            "Two grids have the same file name, and would overwrite each other's output. Rename one."
        )
    gathered = [gather(grid, store) for grid in grids]
    records = {
        config.name: record for cells in gathered for results in cells for config, record in results.runs
    }
    parts = [
        "# Results",
        _describe_selection(selection),
        tables.LEGEND,
        *_describe_sources(list(records.values())),
    ]
    folder.mkdir(parents=True, exist_ok=True)
    # One order for all the figures, so that a rule keeps its colour.
    lines = list(dict.fromkeys(cell.column for grid in grids if grid.kind == "curves" for cell in grid.cells))
    for grid, cells in zip(grids, gathered, strict=True):
        parts += _section(grid, cells, selection, lines, folder)
    page = folder / "report.md"
    page.write_text("\n\n".join(filter(None, parts)) + "\n", encoding="utf-8")
    return page


def _changes(selection: Selection) -> list[str]:
    """How the runs differ from those that the grids describe."""
    changes = [f"{key} = {value}" for key, value in selection.overrides.items()]
    return changes + [f"only {key} = {', '.join(map(str, kept))}" for key, kept in selection.only.items()]


def _describe_selection(selection: Selection) -> str:
    text = f"Written by `dimkrum report`. Scale: **{selection.scale}**."
    if changes := _changes(selection):
        text += f" With {escape_markdown('; '.join(changes))}."
    if selection.scale != "paper" or selection.overrides:
        text += " These are not the paper's settings, so its values are shown for orientation only."
    return text


def _describe_sources(records: Sequence[Record]) -> list[str]:
    """The data and the hardware behind the report."""
    finished = [record for record in records if record.status != "failed"]
    fingerprints: dict[tuple[str, str], str] = {}
    sources: Counter[tuple[str, ...]] = Counter()
    for record in finished:
        name, data = record.config["dataset"], record.data
        for part, fingerprint in data["fingerprints"].items():
            if fingerprints.setdefault((name, part), fingerprint) != fingerprint:
                raise SetupError(
                    f"The records come from different {name} data ({part}). Keep each in its own folder."
                )
        rows = f"{data['train_rows']:,} / {data['test_rows']:,}"
        sources[
            name, data["source"], rows, data["fingerprints"]["corpus"], record.environment["hardware"]
        ] += 1
    header = ("Data set", "Source", "Training / test rows", "Fingerprint", "Hardware", "Runs")
    return (
        [tables.markdown_rows(header, [(*key, str(n)) for key, n in sorted(sources.items())])]
        if sources
        else []
    )


def _section(
    grid: Grid, cells: list[CellResults], selection: Selection, lines: list[str], folder: Path
) -> list[str]:
    first, last = grid.seeds[0], grid.seeds[-1]
    seeds = f"Seed {first}." if first == last else f"Seeds {first} to {last}, where there are records."
    parts = [f"## {escape_markdown(grid.title)}", escape_markdown(f"{grid.note} {seeds}")]
    # A picture travels without its page, and its title may promise data sets that a filter left out.
    caveats = "; ".join([f"{selection.scale} scale"] * (selection.scale != "paper") + _changes(selection))
    subtitle = f"\n({caveats})" if caveats else ""
    title = grid.title + subtitle

    def picture(suffix: str, description: str) -> Path:
        parts.append(f"![{description}]({quote(grid.name + suffix)})")
        return folder / (grid.name + suffix)

    if not cells:
        parts.append("The filters leave no run of this grid.")
    elif grid.kind == "table":
        summaries = [tables.summarise(results) for results in cells]
        tables.write_csv(folder / f"{grid.name}.csv", summaries, selection.scale)
        parts.append(tables.markdown_table(summaries))
        for suffix, subject, draw, is_of_interest in _PICTURES_OF_RUNS:
            if runs := _samples(cells, is_of_interest):
                draw(picture(suffix, subject), f"{subject}, in single runs of {grid.name}{subtitle}", runs)
    elif not any(results.groups() for results in cells):
        parts.append("Missing: no run of this figure has completed.")
    elif grid.kind == "curves":
        figures.draw_curves(picture(".png", "ASR in each round"), title, cells, lines)
    else:
        figures.draw_indicators(picture(".png", "The two indicators"), title, cells)
    return parts


def _left_anyone_out(records: Sequence[Record]) -> bool:
    return any(len(result.admitted) < len(r.clients_in(result)) for r in records for result in r.rounds)


def _has_scores(records: Sequence[Record]) -> bool:
    """After bucketing, no client has a score of its own."""
    return any(score is not None for result in records[0].rounds for score in result.scores or ())


_PICTURES_OF_RUNS = (
    ("-admitted.png", "Who was admitted in each round", figures.draw_admissions, _left_anyone_out),
    ("-evidence.png", "The evidence against each client", figures.draw_evidence, _has_scores),
)


def _samples(
    cells: Sequence[CellResults], is_of_interest: Callable[[Sequence[Record]], bool]
) -> list[tuple[str, Record]]:
    """The first run of each cell that is of interest: chosen by position, and not by outcome."""
    samples: dict[str, tuple[str, Record]] = {}
    for results in cells:
        runs = [(config, record) for config, record in results.runs if record.status == "done"]
        if runs and is_of_interest([record for _, record in runs]):
            config, record = runs[0]
            run = f"{Path(config.dataset).name}, {config.name_of('attack')}, seed {config.seed}"
            samples.setdefault(config.name, (f"{results.cell.label}\n{run}", record))
    return list(samples.values())[:MAX_PANELS]
