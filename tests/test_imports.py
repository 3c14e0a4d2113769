"""Imports go one way."""

import ast
import subprocess
import sys
from collections import defaultdict
from graphlib import TopologicalSorter
from pathlib import Path

import torch

import dimkrum


def test_the_parts_of_the_runner_import_each_other_in_no_circle():
    folder, needs = Path(dimkrum.__file__).parent / "simulation", defaultdict(set)
    for path in folder.rglob("*.py"):
        part = path.relative_to(folder).parts[0].removesuffix(".py")
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.ImportFrom) and node.module.startswith("dimkrum.simulation."):
                needs[part] |= {node.module.split(".")[2]} - {part}
    order = list(TopologicalSorter(needs).static_order())
    assert sorted(layers := ["data", "attacks", "one_run", "many_runs", "report"], key=order.index) == layers


def test_aggregate_does_not_load_the_runner(tmp_path):
    for client in range(3):
        torch.save({"w": torch.ones(4)}, tmp_path / f"{client}.pt")
    script = "import atexit, sys, dimkrum.cli; atexit.register(lambda: print(*sys.modules))"
    script += "; dimkrum.cli.main()"
    arguments = ["aggregate", *tmp_path.iterdir(), "--output", tmp_path / "out.pt"]
    modules = subprocess.check_output([sys.executable, "-c", script, *arguments], text=True).split()
    assert "dimkrum.cli.aggregate" in modules and "dimkrum.simulation" not in modules
