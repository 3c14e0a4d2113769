"""The headline: distances and a whole round at the paper's size, beside one read and every rival."""

import math

import pytest

from benchmarks import cases
from benchmarks.cases import Case
from benchmarks.harness import DEVICES, Target

SCRATCH = 0.05 * Case().bytes
TARGETS = {
    "cuda": Target(floor=1.3, rival=14, against="CUB", memory=SCRATCH),
    "triton": Target(floor=3, memory=SCRATCH),
    "cpu": Target(floor=1.5, rival=15, against="numpy", memory=SCRATCH),
}
ROUND_TARGETS = {"cuda": Target(floor=2.5, memory=SCRATCH), "cpu": Target(floor=2.5, memory=SCRATCH)}
ROWS = [
    pytest.param(device, case, row, id=f"{device}-{case.distribution}-{row}")
    for device in DEVICES
    for case in (Case(), Case(distribution="real"))
    for row in (
        "read",
        *cases.BACKENDS[device],
        "round",
        *cases.STRONGEST[device],
        "torch, per pair",
        "torch, batched",
    )
]


@pytest.mark.parametrize(("device", "case", "row"), ROWS)
def test_paper_size(bench, request, device, case, row):
    x, updates = cases.inputs(request, case, device)
    if row == "read":
        cases.time_read(bench, case, x, device)
    elif row == "round":
        cases.time_round(bench, case, x, updates, device, ROUND_TARGETS[device])
    elif row in cases.RIVALS:
        cases.time_rival(bench, case, x, row, device, gaps=(math.comb(case.n, 2) + 1) * case.d)
    else:
        cases.time_backend(bench, case, x, updates, row, device, TARGETS[row])
