"""Prints Spotlight's false alarms by the size of the shard: `python -m experiments.false_alarms DATA`.

It reads the published runs with one BadSent attacker. Records hold no shards, so it needs their data folder.
"""

import argparse
from collections import defaultdict

import torch

from dimkrum.simulation import DataLibrary
from dimkrum.simulation.many_runs.grid import Selection, load_grid
from dimkrum.simulation.one_run.federation import share_out
from dimkrum.simulation.one_run.store import Store
from dimkrum.simulation.report.cells import gather
from dimkrum.simulation.report.tables import markdown_rows
from experiments.write_tables import FOLDER

GRIDS = {"spotlight": "SST-2, ", "spotlight_datasets": ""}  # and what their rows leave unsaid
SIZES = {"Under 1,000": 1000, "1,000 to 1,999": 2000, "2,000 or more": float("inf")}


def alarms_by_size(results, library):
    """For each range of sizes, the share of its rounds in which each honest client was a suspect."""
    shares = defaultdict(list)
    for config, record in results.runs:
        shards = share_out(config, library.load(config), torch.device("cpu"))
        for client, size in enumerate(shards.sizes.tolist()):
            if client not in record.attackers:
                alarms = sum(client in (result.suspects or ()) for result in record.rounds)
                label = next(label for label, limit in SIZES.items() if size < limit)
                shares[label].append(alarms / len(record.rounds))
    return shares


def describe(shares):
    return f"{sum(shares) / len(shares):.1%} ({len(shares)})" if shares else ""


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_dir")
    library, store = DataLibrary(parser.parse_args().data_dir), Store(FOLDER / "results" / "paper")
    rows = []
    for name in GRIDS:
        for results in gather(load_grid(FOLDER / f"{name}.toml", Selection()), store):
            if results.runs and results.cell.column == "Spotlight":
                shares = alarms_by_size(results, library)
                rows.append([GRIDS[name] + results.cell.row, *(describe(shares[label]) for label in SIZES)])
    print(markdown_rows(["Setting", *SIZES], rows))


if __name__ == "__main__":
    main()
