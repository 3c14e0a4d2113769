"""Cross-device rounds on a CPU, in turns with one read, or with the rule that they should stay close to."""

from dataclasses import replace

import pytest
import torch

import dimkrum
from benchmarks import cases, rule_rivals
from benchmarks.cases import Case
from benchmarks.conftest import ROWS
from benchmarks.harness import Row, Target, in_turns, peak_memory
from dimkrum.ops.matrix import MAX_CLIENTS

READS = {  # the targets for the distances and for the median
    Case(n=30, d=4_000_000): (3.5, 2),
    Case(n=100, d=2_000_000): (8, 4),
    Case(n=300, d=300_000): (35, 7),
    Case(n=1000, d=100_000): (130, 9),
}
each_size = pytest.mark.parametrize("size", READS, ids=lambda case: f"n{case.n}")


@pytest.mark.parametrize("distribution", ["gaussian", "client-scales", "one-far-client", "real"])
@each_size
def test_distances(bench, request, size, distribution):
    case = replace(size, distribution=distribution)
    x, _ = cases.inputs(request, case, "cpu")
    cases.time_backend(bench, case, x, x, "cpu", "cpu", Target(reads=READS[size][0]))


@pytest.mark.parametrize("distribution", ["gaussian", "real"])
@each_size
def test_median(bench, request, size, distribution):
    case, rule = replace(size, distribution=distribution), dimkrum.Median()
    x, _ = cases.inputs(request, case, "cpu")
    torch.testing.assert_close(rule(x).update[-2000:], rule_rivals.median(x[:, -2000:]))
    target = Target(reads=READS[size][1])
    bench(
        f"{case}, Median",
        "dimkrum",
        lambda: rule(x),
        "cpu",
        target=target,
        output_bytes=4 * case.d,
        read=x.sum,
    )


@each_size
def test_bulyan(request, size, pytestconfig):
    x, _ = cases.inputs(request, size, "cpu")
    multi_krum, bulyan = dimkrum.MultiKrum(size.n // 5), dimkrum.Bulyan(size.n // 5)
    result = bulyan(x)
    assert min(result.scores, key=result.scores.get) in result.selected
    calls = x.sum, lambda: multi_krum(x), lambda: bulyan(x)
    read, floor, ours = in_turns(calls, pytestconfig.getoption("seconds"), least_turns=3)
    ROWS.append(Row(f"{size}, Bulyan", "cpu", "Multi-Krum", "floor", floor, None, None, read))
    ROWS.append(Row(f"{size}, Bulyan", "cpu", "Bulyan", "ours", ours, None, Target(floor=1.5), read))


@pytest.mark.parametrize(("name", "tables"), [("multi-krum", 1.5), ("bulyan", 1.5), ("dim-krum", 2.25)])
def test_the_most_clients(request, name, tables):
    """Memory beyond `max_memory` is a few (n, n) float64 tables."""
    case, budget = Case(n=MAX_CLIENTS, d=2000), 2**25
    x, _ = cases.inputs(request, case, "cpu")
    peak, seconds = peak_memory(lambda: dimkrum.make_rule(name)(x, max_memory=budget), "cpu")
    target = Target(memory=tables * 8 * case.n**2 + budget)
    ROWS.append(Row(str(case), "cpu", name, "ours", seconds, peak, target))
