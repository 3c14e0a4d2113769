"""The records behind each cell of a grid, and their statistics."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

import numpy as np

from dimkrum.simulation.many_runs.grid import Cell, Grid
from dimkrum.simulation.one_run.config import RunConfig
from dimkrum.simulation.one_run.records import Record
from dimkrum.simulation.one_run.store import Store

Metric = Callable[[Record], Any]
"""A number or an array of them; None where it does not apply."""


@dataclass(frozen=True)
class CellResults:
    cell: Cell
    runs: list[tuple[RunConfig, Record]]
    """Every run that has a record, whatever its status."""

    def groups(self) -> dict[str, list[Record]]:
        """The completed runs, by their settings without the seed."""
        groups: dict[str, list[Record]] = {}
        for config, record in self.runs:
            if record.status == "done":
                groups.setdefault(config.key, []).append(record)
        return groups

    def count(self, status: str) -> int:
        return sum(record.status == status for _, record in self.runs)

    def mean(self, metric: Metric) -> Any:
        """Over seeds, then over settings: a data set with more runs weighs no more. None with no values."""
        groups = self._values(metric)
        return np.mean([np.mean(values, axis=0) for values in groups], axis=0) if groups else None

    def tally(self, metric: Metric) -> str | None:
        """Such as "2 of 5": the runs for which `metric` is true, of those to which it applies."""
        values = [value for values in self._values(metric) for value in values]
        return f"{sum(map(bool, values))} of {len(values)}" if values else None

    def spread(self, metric: Metric) -> float | None:
        """The sample deviation between seeds, pooled over the settings. None with one seed of each."""
        groups = self._values(metric)
        freedom = sum(len(values) - 1 for values in groups)
        squares = sum((value - fmean(values)) ** 2 for values in groups for value in values)
        return math.sqrt(squares / freedom) if freedom else None

    def caveats(self) -> str:
        """What a reader must know before trusting the cell's means. Empty if there is nothing."""
        groups, configs = self.groups(), self.cell.configs
        notes = [f"{self.count(status)} {status}" for status in ("diverged", "failed") if self.count(status)]
        if at_chance := sum(record.at_chance for records in groups.values() for record in records):
            notes.append(f"{at_chance} at chance ACC")
        if not groups:
            notes.insert(0, "missing")
        elif len(groups) < len(configs):
            notes.insert(0, f"partial: {len(groups)} of {len(configs)} settings")
        return "; ".join(notes)

    def _values(self, metric: Metric) -> list[Sequence[Any]]:
        groups = ([v for v in map(metric, records) if v is not None] for records in self.groups().values())
        return [values for values in groups if values]


def gather(grid: Grid, store: Store) -> list[CellResults]:
    """Only a record with exactly a cell's settings counts, so scales and variants cannot mix."""
    results = []
    for cell in grid.cells:
        runs = (config.with_seed(seed) for config in cell.configs for seed in grid.seeds)
        results.append(CellResults(cell, [(run, record) for run in runs if (record := store.get(run))]))
    return results
