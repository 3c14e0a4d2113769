"""What keeps a round of thousands of clients in bounds."""

import tracemalloc

import numpy as np
import pytest
import torch

import dimkrum
from dimkrum import ops
from dimkrum.rules import bulyan_selection
from dimkrum.rules.neighbours import distance_sums, majority
from tests.distributions import DISTRIBUTIONS, make_updates


def squares_of(x):
    return ops.squared_distances(ops.Matrix.from_stacked(x))


@pytest.mark.parametrize("n", [1, 2, 7, 60])
@pytest.mark.parametrize("distribution", [*DISTRIBUTIONS, "equidistant", "near-twins", "huge"])
def test_bulyans_winners_are_those_of_the_plain_loop(distribution, n):
    x = make_updates(distribution if distribution in DISTRIBUTIONS else "gaussian", n, 12, torch.float64)
    if distribution == "equidistant":
        x = 0.3 * torch.eye(n)
    elif distribution == "near-twins":
        x[::3] = x[0] + 1e-12 * x[::3]
    elif distribution == "huge":
        x[: n // 2] *= torch.logspace(1, 148, n // 2, dtype=x.dtype)[:, None]
    squares = squares_of(x)
    forms = [(np.sqrt(squares), majority(n), majority)]
    forms += [(squares, n - 2 * f, lambda m, f=f: max(m - f - 1, 2)) for f in (0, n // 5)]
    for form in forms:
        assert bulyan_selection._by_bounds(*form) == bulyan_selection._by_scoring_all(*form)


@pytest.mark.parametrize("distribution", ["gaussian", "client-scales", "duplicated"])
@pytest.mark.parametrize("f", [None, 80])
def test_bulyan_scores_few_clients_for_each_winner(monkeypatch, f, distribution):
    scored, score = [], bulyan_selection._Bounds.score
    monkeypatch.setattr(
        bulyan_selection._Bounds, "score", lambda *args: scored.append(len(args[1])) or score(*args)
    )
    selected = dimkrum.Bulyan(f)(make_updates(distribution, 400, 50)).selected
    assert len(selected) <= sum(scored) < 10 * len(selected)


def test_scores_of_many_clients_need_no_second_table():
    distances = np.random.default_rng(0).random((1000, 1000))
    tracemalloc.start()
    try:
        sums, peak = distance_sums(distances, 501), tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert np.array_equal(sums, np.sort(distances)[:, :501].sum(1))
    assert peak < distances.nbytes / 4


def test_pair_sums_that_go_in_waves_keep_their_bits():
    """1 MiB has room for twelve of these 28 tasks. Each has one span whatever the budget."""
    matrix = ops.Matrix.from_stacked(make_updates("gaussian", 400, 300))
    assert np.array_equal(
        ops.squared_distances(matrix.using(max_memory=2**20)), ops.squared_distances(matrix)
    )


@pytest.mark.parametrize("name", ["quorum-krum", "foolsgold", "rfa", "crfl", "flame", "composed"])
def test_a_rule_with_many_tables_refuses_past_its_limit(name):
    rule = (
        dimkrum.Compose(dimkrum.Bucketing(), dimkrum.Median())
        if name == "composed"
        else dimkrum.make_rule(name)
    )
    with pytest.raises(ValueError, match="takes at most 4096 clients; got 4097"):
        rule(torch.ones(4097, 2))
    assert rule.rounds == 0
    assert len(dimkrum.Median()(torch.ones(8192, 2)).selected) == 8192
