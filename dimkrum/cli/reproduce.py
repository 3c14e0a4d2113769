"""`dimkrum reproduce`: the runs of one or more grids."""

import re
import time
from collections import Counter
from contextlib import closing
from typing import Annotated

import torch
import typer

from dimkrum.cli import options
from dimkrum.cli.display import describe_outcome, describe_runs, round_progress
from dimkrum.cli.terminal import say
from dimkrum.simulation import DataLibrary, SetupError
from dimkrum.simulation.many_runs.estimate import estimate_seconds
from dimkrum.simulation.many_runs.pools import InlinePool, Pool, ProcessPool
from dimkrum.simulation.many_runs.ray_pool import RayPool
from dimkrum.simulation.many_runs.schedule import Scheduler, WorkList, check_data, make_plan
from dimkrum.simulation.one_run.jobs import OnRound, choose_device
from dimkrum.simulation.one_run.records import hardware_name
from dimkrum.simulation.one_run.store import Store

_SECONDS_IN = {"s": 1, "m": 60, "h": 3600}


def reproduce(
    grids: options.Grids,
    data_dir: options.DataDir = None,
    paraphrase_dir: options.ParaphraseDir = None,
    results: options.Results = None,
    scale: options.Scale = "paper",
    assignments: options.Assignments = None,
    filters: options.Filters = None,
    seeds: options.Seeds = None,
    first_seed: options.FirstSeed = None,
    budget: Annotated[str | None, typer.Option(help="Stop after this long, such as 90s, 10m or 2h.")] = None,
    by_grid: Annotated[
        bool, typer.Option("--by-grid", help="Finish every seed of a grid before the next grid.")
    ] = False,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="List the work and estimate its time.")] = False,
    device: options.Device = "auto",
    workers: Annotated[
        int, typer.Option(min=1, max=256, help="Runs at once on this machine, sharing its cores or GPUs.")
    ] = 1,
    ray: Annotated[
        str | None, typer.Option(metavar="ADDRESS", help="Run on the Ray cluster at this address.")
    ] = None,
) -> None:
    """Run the experiments behind tables and figures, skipping those that have a record.

    Each GRID.toml describes one table or figure, as experiments/table1.toml in a checkout does.

    It does one seed of each grid in turn, then the next. Stop it at any time: the same command goes on.
    """
    deadline = None if budget is None else time.time() + _parse_duration(budget)
    if ray and workers > 1:
        raise SetupError("With --ray, the cluster decides how many runs go at once. Leave out --workers.")
    if not ray:
        choose_device(device)  # refuse a wrong name before any download
    loaded, _, store = options.open_grids(grids, results, scale, assignments, filters, seeds, first_seed)
    data = DataLibrary(data_dir, paraphrase_dir)
    plan = make_plan(loaded, store, data, by_grid=by_grid)
    titles = describe_runs(plan.to_do)
    if dry_run:
        _list_work(plan, titles, store, choose_device(device))
    else:  # the finished runs too, which an edited file would make stale
        check_data([*plan.to_do, *plan.finished], store, data)
    _summarise(plan, store)
    if dry_run or not plan.to_do:
        return

    statuses: Counter[str] = Counter()
    with round_progress() as advance, closing(_open_pool(device, workers, ray, advance)) as pool:
        for config, record in Scheduler(store, data, pool, deadline).run(plan.to_do):
            statuses[record.status] += 1
            say(f"[{statuses.total()}/{len(plan.to_do)}] {titles[config.name]}: {describe_outcome(record)}")
    left = len(plan.to_do) - statuses.total()
    say(
        f"{statuses['done']} done, {statuses['diverged']} diverged, {statuses['failed']} failed, {left} left."
    )
    if left or statuses["failed"]:
        say("Run the same command to go on. It tries failed runs again.")
    if statuses["failed"]:
        raise typer.Exit(1)


def _open_pool(device: str, workers: int, ray: str | None, on_round: OnRound) -> Pool:
    if ray:
        return RayPool(ray, device)
    if workers > 1:
        return ProcessPool(choose_device(device), workers)
    return InlinePool(choose_device(device), on_round)


def _summarise(plan: WorkList, store: Store) -> None:
    say(f"{len(plan.to_do)} runs to do; {len(plan.finished)} already in {store.folder}.")
    if outdated := sum(map(store.is_outdated, plan.to_do)):
        say(f"{outdated} are done again, as their algorithm has changed since they were recorded.")
    if skipped := plan.without_paraphrases:
        names = ", ".join(dict.fromkeys(config.dataset for config in skipped))
        say(
            f"Skipping {len(skipped)} HiddenKiller runs: no paraphrases of {names}. See `dimkrum paraphrase`."
        )


def _list_work(plan: WorkList, titles: dict[str, str], store: Store, device: torch.device) -> None:
    estimates = estimate_seconds(plan.to_do, store.records(), device)
    for config, seconds in zip(plan.to_do, estimates, strict=True):
        say(f"{_format_duration(seconds):>9}  {titles[config.name]}")
    say(f"Roughly {_format_duration(sum(estimates))} on {hardware_name(device)}.")


def _parse_duration(text: str) -> float:
    if not (match := re.fullmatch(r"(\d+(?:\.\d+)?) ?([smh])", text.strip().lower())):
        raise SetupError(f"--budget needs a number and a unit, such as 90s, 10m or 2h, got {text!r}.")
    return float(match[1]) * _SECONDS_IN[match[2]]


def _format_duration(seconds: float) -> str:
    unit = "s" if seconds < 120 else "m" if seconds < 7200 else "h"
    return f"{seconds / _SECONDS_IN[unit]:.1f} {'min' if unit == 'm' else unit}"
