"""The newer rules at three shapes, beside plain torch and the traffic that they require."""

from collections.abc import Callable
from functools import lru_cache
from typing import NamedTuple

import numpy as np
import pytest
import torch

import dimkrum
from benchmarks import rule_rivals as plain
from benchmarks.harness import DEVICES, PAPER_D, PAPER_N, Target

SHAPES = {"paper": (PAPER_N, PAPER_D), "small": (20, 300_000), "many": (100, 1_000_000)}
GENERATOR = np.random.default_rng(0)


class Job(NamedTuple):
    rule: Callable  # of f
    reads: Callable  # of (n, clients selected): the vectors that each pass must read, before one is written
    torch: Callable  # of (x, w, f)
    inexact: Callable | None = None  # a faster rival, whose distances cancel on whole weights
    samples: int = 0  # of columns, which are read too


JOBS = {
    # The largest values are known only after a pass, so their signs take a second.
    "AlignIns": Job(
        lambda f: dimkrum.AlignIns(), lambda n, m: (n + 1, n, m), lambda x, w, f: plain.alignins(x, w)
    ),
    "Invariant": Job(
        lambda f: dimkrum.InvariantAggregator(), lambda n, m: (n,), lambda x, w, f: plain.invariant(x)
    ),
    "RLR": Job(lambda f: dimkrum.RLR(), lambda n, m: (n,), lambda x, w, f: plain.rlr(x, 4)),
    "MultiMetrics": Job(
        lambda f: dimkrum.MultiMetrics(), lambda n, m: (n + 1, m), lambda x, w, f: plain.multi_metrics(x, w)
    ),
    "FLTrust": Job(  # the server's training is not timed
        lambda f: dimkrum.FLTrust(lambda w: w), lambda n, m: (n + 1, m), lambda x, w, f: plain.fltrust(x, w)
    ),
    "DnC": Job(dimkrum.DnC, lambda n, m: (n,), lambda x, w, f: plain.dnc(x, f, 1, GENERATOR), samples=1),
    "DnC5": Job(
        lambda f: dimkrum.DnC(f, iterations=5),
        lambda n, m: (n,),
        lambda x, w, f: plain.dnc(x, f, 5, GENERATOR),
        samples=5,
    ),
    "CAF": Job(
        dimkrum.CAF,
        lambda n, m: (n, m),
        lambda x, w, f: plain.caf(x, f),
        lambda x, w, f: plain.caf(x, f, plain.squared_distances_by_product),
    ),
    "ARC": Job(
        lambda f: dimkrum.Compose(dimkrum.ARC(f), dimkrum.FedAvg()),
        lambda n, m: (n, n),
        lambda x, w, f: plain.arc_mean(x, f),
    ),
}
ROWS = [
    pytest.param(device, shape, name, row, id=f"{device}-{shape}-{name}-{row}")
    for device in DEVICES
    for shape in SHAPES
    for name, job in JOBS.items()
    for row in ("floor", "dimkrum", "torch", "inexact")
    if getattr(job, row, True)
]


@lru_cache(maxsize=1)
def inputs(device, shape):
    """Updates above the global weights. They share a direction, and the first tenth go against it.

    Their spreads differ, so that neither rounding nor a sample can change who is selected.
    """
    n, d = SHAPES[shape]
    rows = torch.randn(n + 1, d, device=device, generator=torch.Generator(device).manual_seed(0))
    for place, (row, spread) in enumerate(zip(rows, np.linspace(0.6, 1.5, n), strict=False)):
        row.mul_(spread).add_(rows[n], alpha=-2 if place < n // 10 else 0.5)
    return rows


@pytest.mark.parametrize(("device", "shape", "name", "row"), ROWS)
def test_rule(bench, device, shape, name, row):
    job, rows, (n, d) = JOBS[name], inputs(device, shape), SHAPES[shape]
    x, w, f, case = rows[:n], rows[n], n // 10, f"{name}, {n} x {d:,}"
    rule = job.rule(f)
    if row == "floor":
        reads, written = job.reads(n, len(rule(x, global_weights=w).selected)), torch.zeros_like(w)

        def read_and_write():
            samples = [plain.sampled_columns(x, GENERATOR) for _ in range(job.samples)]
            return samples, [rows[:count].sum() for count in reads], written.zero_()

        bench(case, "required reads and writes", read_and_write, device, "floor")
    elif row == "dimkrum":
        narrow = x[:, :50_000].contiguous(), w[:50_000]
        ours = rule(narrow[0], global_weights=narrow[1]).update
        assert (ours - job.torch(*narrow, f)).norm() <= 1e-3 * ours.norm()
        target = Target(floor=1.5, rival=4, either=True, memory=x.nbytes // 20 + 2**25)
        bench(case, row, lambda: rule(x, global_weights=w), device, target=target, output_bytes=w.nbytes)
    else:
        rival, role = getattr(job, row), "rival" if row == "torch" else "other"
        bench(case, row, lambda: rival(x, w, f), device, role, output_bytes=w.nbytes)
