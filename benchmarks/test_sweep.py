"""Distances and whole rounds at many shapes. The table puts the worst gap to the floor first."""

import timeit
from dataclasses import replace
from functools import partial
from statistics import median

import pytest
import torch

import dimkrum
from benchmarks import cases, conftest, rule_rivals
from benchmarks.cases import BERT_D, Case
from benchmarks.harness import DEVICES, ONE_READ, PAPER_D, Row, Target
from tests.distributions import make_updates

BASE, BERT, SMALL = Case(), Case(d=BERT_D), Case(d=10_000)
SWEEP = [
    *(Case(d=d) for d in (10_000, 100_000, PAPER_D // 10, PAPER_D, 10 * PAPER_D, BERT_D)),
    *(Case(n=n) for n in (3, 17, 20, 32, 100)),
    *(Case(n=n, d=d) for n, d in ((100, 10_000), (500, 100_000), (500, 1_000_000), (3, 1_000_000_000))),
    *(Case(rho=rho) for rho in (1e-5, 1e-4, 1e-2, 0.1, 0.5, 1.0)),
    *(Case(dtype=dtype) for dtype in (torch.bfloat16, torch.float16, torch.float64)),
    *(
        Case(distribution=name)
        for name in ("real", "sparse", "8-bit", "sign", "duplicated", "one-run", "hostile")
    ),
    Case(layout="vectors"),
    replace(BERT, layout="bert"),
    replace(BERT, dtype=torch.bfloat16),
    # Combinations, at sizes that nothing was tuned to.
    Case(n=7, d=2_345_677, rho=0.03, dtype=torch.float16, distribution="heavy-tailed"),
    Case(n=23, d=1_300_021, rho=4e-3, dtype=torch.bfloat16, layout="vectors"),
    Case(n=61, d=3_000_017, rho=0.2, distribution="8-bit"),
    Case(rho=1.0, distribution="many-magnitudes"),
]
CPU_SWEEP = [case for case in SWEEP if case.d < 10**9]  # the rivals would need over 24 GB
RIVAL_GAPS = {"cpu": 6 * PAPER_D, "cuda": 200 * PAPER_D}
TORCH_GAPS = {"cpu": 2 * PAPER_D, "cuda": 46 * PAPER_D}


def target_for(case, backend):
    target = Target(floor=1.5, rival=4, either=True) if case.d >= 1_000_000 else Target(rival=1)
    if backend == "cuda" and case == BERT:
        target = Target(floor=1.3)
    if backend == "cuda" and case in (Case(n=32), Case(n=100)):
        target = Target(rival=20)
    relative = {
        replace(BERT, layout="bert"): (BERT, 1.3),
        replace(BERT, dtype=torch.bfloat16): (BERT, 0.75),
        Case(dtype=torch.bfloat16): (BASE, 0.75),
        **{Case(distribution=name): (BASE, 5) for name in ("sign", "one-run", "hostile")},
    }.get(case)
    against = "numpy" if backend == "cpu" else "CUB"
    return replace(target, against=against, relative=relative and (str(relative[0]), relative[1]))


def case_id(case):
    return str(case).replace(" ", "_").replace(",", "")


ROWS = [
    pytest.param(device, case, row, id=f"{device}-{case_id(case)}-{row}")
    for device in DEVICES
    for case in (SWEEP if device == "cuda" else CPU_SWEEP)
    for row in ("read", *cases.BACKENDS[device], "round", *cases.STRONGEST[device], "torch, batched")
]


@pytest.mark.parametrize(("device", "case", "row"), ROWS)
def test_sweep(bench, request, device, case, row):
    x, updates = cases.inputs(request, case, device)
    if row == "read":
        cases.time_read(bench, case, x, device)
        cases.add_arithmetic_floor(bench, case, device, str(case))
    elif row == "round":
        cases.time_round(bench, case, x, updates, device, Target(seconds=3e-4) if case == SMALL else None)
    elif row in cases.RIVALS:
        cases.time_rival(bench, case, x, row, device, (TORCH_GAPS if "torch" in row else RIVAL_GAPS)[device])
    else:
        cases.time_backend(bench, case, x, updates, row, device, target_for(case, row))


@pytest.mark.parametrize("device", DEVICES)
def test_ten_times_the_d(device):
    """The sizes take turns, since a machine's speed drifts by more than the target allows."""
    sizes = [Case(d=d) for d in (PAPER_D // 10, PAPER_D, 10 * PAPER_D)]
    inputs = {case: make_updates("gaussian", case.n, case.d, case.dtype, device) for case in sizes}
    times = {case: [] for case in sizes}
    for _ in range(20):
        for case, x in inputs.items():
            # The first call warms the caches. Each returns once its device has finished.
            times[case] += timeit.repeat(partial(dimkrum.topk_distances, x), number=1, repeat=4)[1:]
    target = None
    for case in sizes:
        label = f"{case}, in turns"
        conftest.ROWS.append(Row(label, device, "distances", "ours", median(times[case]), None, target))
        target = Target(relative=(label, 11))


RULES = {
    "Median": (lambda n: dimkrum.Median(), rule_rivals.median),
    "MultiKrum": (
        lambda n: dimkrum.MultiKrum(n // 4),
        lambda x: rule_rivals.multi_krum(x, len(x) // 4, len(x) - len(x) // 4),
    ),
}
RULE_SWEEP = [
    Case(n=5, d=100_000),
    Case(n=17),
    Case(n=32, dtype=torch.bfloat16),
    Case(n=100, d=2_000_003, layout="vectors"),
    Case(n=500, d=1_000_000),
]


@pytest.mark.parametrize("row", ["read", "dimkrum", "torch"])
@pytest.mark.parametrize("name", RULES)
@pytest.mark.parametrize("case", RULE_SWEEP, ids=lambda case: f"n{case.n}")
@pytest.mark.parametrize("device", DEVICES)
def test_whole_rules(bench, request, device, case, name, row):
    (x, updates), (make, plain), label = cases.inputs(request, case, device), RULES[name], f"{case}, {name}"
    narrow = x[:, : TORCH_GAPS[device] // case.n].float().contiguous()  # torch's time goes by the column
    if row == "read":
        bench(label, ONE_READ, x.sum, device, "floor")
        if name == "MultiKrum":
            cases.add_arithmetic_floor(bench, case, device, label)
    elif row == "dimkrum":
        rule, check = make(case.n), narrow[:, :2000]
        torch.testing.assert_close(rule(check).update, plain(check))
        target = Target(floor=1.5, rival=4, either=True) if case.d >= 1_000_000 else Target(rival=1)
        bench(
            label,
            "dimkrum",
            lambda: rule(updates),
            device,
            target=target,
            output_bytes=case.bytes // case.n,
            read=x.sum,
        )
    else:
        scale = case.d / narrow.shape[1]
        bench(label, "torch" + " (scaled)" * (scale > 1), lambda: plain(narrow), device, "rival", scale=scale)
