"""Grid files: a table or a figure, described as rows and columns of settings.

A cell's settings are the file's `[settings]`, then its column's, then its row's. A setting that is given
as a list is averaged over, and so are the seeds.
"""

import itertools
import math
import tomllib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from dimkrum.assignments import merge, parse_value
from dimkrum.errors import SetupError
from dimkrum.options import check_name, complete_options, typed
from dimkrum.simulation.one_run.catalog import full_model_name
from dimkrum.simulation.one_run.config import RunConfig, check_setting_name
from dimkrum.simulation.one_run.scales import SCALES, make_config

GRID_VERSION = 1
MAX_RUNS = 100_000

Kind = Literal["table", "curves", "indicators"]


@dataclass(frozen=True, kw_only=True)
class Selection:
    """Which of a grid's runs to do or to report on, and at what size."""

    scale: str = "paper"
    overrides: Mapping[str, Any] = field(default_factory=dict)
    """Settings that replace the grid's and the scale's."""
    only: Mapping[str, Sequence[Any]] = field(default_factory=dict)
    """For some settings, the values to keep."""
    seeds: int | None = None
    """The number of seeds, in place of the grid's."""
    first_seed: int | None = None

    def __post_init__(self) -> None:
        check_name(self.scale, SCALES, "scale")
        for key in [*self.overrides, *(name.partition(".")[0] for name in self.only)]:
            check_setting_name(key)
        if "seed" in {*self.overrides, *self.only}:
            raise SetupError("Choose seeds with --seeds and --first-seed.")

    def keeps(self, config: RunConfig) -> bool:
        return all(_setting(config, name) in values for name, values in self.only.items())

    def may_keep(self, settings: Mapping[str, Any]) -> bool:
        """Judges by names alone, so that overrides need only suit the rules, attacks and models that stay."""
        parts = {"model", "attack", "rule"} & self.only.keys() & settings.keys()
        return all(_as_recorded(part, settings[part]) in self.only[part] for part in parts)


def _as_recorded(name: str, value: Any) -> Any:
    return full_model_name(value) if name == "model" else value


def _setting(config: RunConfig, name: str) -> Any:
    key, *options = name.split(".")
    value = getattr(config, key)
    for option in options:  # a step's lie two levels down
        value = value.get(option) if isinstance(value, Mapping) else value
    return value


def parse_filters(filters: Sequence[str]) -> dict[str, list[Any]]:
    """Turn `["dataset=sst2,agnews", "attackers=2"]` into a `Selection.only`."""
    only: dict[str, list[Any]] = {}
    for text in filters:
        key, equals, values = text.partition("=")
        if not equals:
            raise SetupError(f"Expected KEY=VALUE[,VALUE...], such as dataset=sst2,agnews, got {text!r}.")
        name = key.strip().replace("-", "_")
        only.setdefault(name, []).extend(
            _as_recorded(name, parse_value(v.strip())) for v in values.split(",")
        )
    return only


@dataclass(frozen=True)
class Cell:
    row: str
    column: str
    configs: list[RunConfig]
    """One for each combination of settings that the cell averages over, without regard to the seed."""
    paper_acc: float | None
    paper_asr: float | None

    @property
    def label(self) -> str:
        return ", ".join(filter(None, (self.row, self.column)))


@dataclass(frozen=True)
class Grid:
    name: str
    title: str
    kind: Kind
    note: str
    seeds: range
    cells: list[Cell]

    def configs(self) -> list[RunConfig]:
        """Each combination of settings once."""
        return list({config.key: config for cell in self.cells for config in cell.configs}.values())


@dataclass(frozen=True, kw_only=True)
class _GridFile:
    version: int
    title: str
    kind: Kind = "table"
    note: str = ""
    seeds: int = 1
    first_seed: int = 0
    settings: dict[str, Any] | None = None
    rows: tuple[dict[str, Any], ...]
    columns: tuple[dict[str, Any], ...] = ({"label": ""},)


def load_grid(path: Path, selection: Selection | None = None) -> Grid:
    try:
        content = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        return _expand(
            path.stem, _GridFile(**complete_options(_GridFile, content, "grid")), selection or Selection()
        )
    except OSError as error:
        raise SetupError(
            f"Cannot read the grid {path}: {error.strerror}. Give the path of a .toml file."
        ) from None
    except (tomllib.TOMLDecodeError, UnicodeError) as error:
        raise SetupError(f"{path} is not TOML in UTF-8: {error}.") from None
    except SetupError as error:
        raise SetupError(f"{path}: {error}") from None


def load_grids(paths: Sequence[Path], selection: Selection) -> list[Grid]:
    """As `load_grid`, but filters that match nothing are taken for a mistake."""
    grids = [load_grid(path, selection) for path in paths]
    kept = [config for grid in grids for config in grid.configs()]
    for name, values in selection.only.items():
        for value in values:
            if value not in (_setting(config, name) for config in kept):
                _check_filter(paths, selection.scale, name, value)
    if selection.only and not kept:
        raise SetupError("No run passes all the --only filters, with any --set applied. Leave one out.")
    return grids


def _check_filter(paths: Sequence[Path], scale: str, name: str, value: Any) -> None:
    grids = (load_grid(path, Selection(scale=scale)) for path in paths)
    present = [_setting(config, name) for grid in grids for config in grid.configs()]
    if value not in present:
        choices = ", ".join(dict.fromkeys(str(each) for each in present if each is not None)) or "none"
        raise SetupError(f"No run has the {name} {value!r}. These grids have: {choices}.")


def _expand(name: str, file: _GridFile, selection: Selection) -> Grid:
    if file.version != GRID_VERSION:
        raise SetupError(f"it has version {file.version}, and this dimkrum reads version {GRID_VERSION}.")
    count = file.seeds if selection.seeds is None else selection.seeds
    first = file.first_seed if selection.first_seed is None else selection.first_seed
    if count < 1 or first < 0:
        raise SetupError(f"seeds must be at least 1 and first_seed at least 0, got {count} and {first}.")
    cells, runs = [], 0
    for row, (position, column) in itertools.product(file.rows, enumerate(file.columns)):
        settings = merge(file.settings or {}, column, row, selection.overrides)
        labels = [str(part.get("label", "")) for part in (row, column)]
        paper = [
            _paper_value(row, metric, position, len(file.columns)) for metric in ("paper_acc", "paper_asr")
        ]
        for key in ("label", "paper_acc", "paper_asr"):
            settings.pop(key, None)
        if "seed" in settings:
            raise SetupError("choose seeds with `seeds` and `first_seed`, at the top of the file.")
        lists = _lists_in(settings)
        if (runs := runs + count * math.prod(map(len, lists.values()))) > MAX_RUNS:
            raise SetupError(f"it describes over {MAX_RUNS:,} runs. Use fewer seeds or shorter lists.")
        combinations = [
            settings | dict(zip(lists, values, strict=True)) for values in itertools.product(*lists.values())
        ]
        configs = []
        for combination in filter(selection.may_keep, combinations):
            overrides = {key: combination[key] for key in selection.overrides if not key.endswith("_options")}
            configs.append(make_config(combination, selection.scale, merge(selection.overrides, overrides)))
        if kept := list({config.key: config for config in configs if selection.keeps(config)}.values()):
            # The paper's value is an average over all of the cell's settings.
            comparable = len(configs) == len(combinations) and all(map(selection.keeps, configs))
            cells.append(Cell(labels[0], labels[1], kept, *(paper if comparable else [None, None])))
    _check_drawable(file.kind, cells)
    return Grid(name, file.title, file.kind, file.note, range(first, first + count), cells)


def _check_drawable(kind: Kind, cells: Sequence[Cell]) -> None:
    """Refuse, before its runs are done, a figure that could not be drawn from them."""
    for cell in cells:
        if kind == "curves" and len({config.rounds for config in cell.configs}) > 1:
            raise SetupError("a curve cannot average runs of different lengths. Give each `rounds` a column.")
        if kind == "indicators" and any(config.measure != "indicators" for config in cell.configs):
            raise SetupError('this kind of figure needs measure = "indicators" in its [settings].')


def _paper_value(row: Mapping[str, Any], metric: str, position: int, columns: int) -> float | None:
    if metric not in row:
        return None
    values = typed(row[metric], tuple[float | Literal["-"], ...], metric)
    if len(values) != columns:
        raise SetupError(
            f'{metric} of the row {row.get("label")!r} needs a number or "-" for each of {columns} columns.'
        )
    return None if values[position] == "-" else values[position]


def _lists_in(settings: Mapping[str, Any]) -> dict[str, list[Any]]:
    """The settings to average over."""
    lists = {
        key: value for key, value in settings.items() if isinstance(value, list) and key != "attacker_ids"
    }
    for key, choices in lists.items():
        if not choices:
            raise SetupError(f"{key} is an empty list. Give at least one value.")
    return lists
