"""The CPU's scan by outliers, against the bits of the scan by tiles, which test_topk.py checks."""

import math

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dimkrum.ops import shards
from dimkrum.ops.layout import FLOAT_DTYPES
from dimkrum.ops.matrix import Matrix
from dimkrum.ops.topk import driver, job, plan, topk_distances
from tests.backends import backend_fixture
from tests.distributions import DISTRIBUTIONS, make_updates

backend = backend_fixture()


@pytest.fixture
def jobs(monkeypatch, backend):
    """Small inputs take the scan by outliers too, and a fixed seed lets a test assert its route."""
    made = []
    monkeypatch.setattr(shards.secrets, "randbits", lambda bits: 2027)
    monkeypatch.setattr(plan, "LEAST_OUTLIER_GAPS", 0)
    monkeypatch.setattr(plan, "OUTLIER_RHO_PER_CLIENT", 1)
    monkeypatch.setattr(driver, "plan_batches", plan.plan_batches.__wrapped__)
    monkeypatch.setattr(driver, "Job", lambda *args: made.append(job.Job(*args)) or made[-1])
    return made


def by_tiles(x, k):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(plan, "SEVERAL_CLIENTS", math.inf)
        return topk_distances(Matrix.from_stacked(x), k, "cpu")


def check(jobs, x, k, matrix=None):
    expected = by_tiles(x, k)
    jobs.clear()
    distances = topk_distances(matrix or Matrix.from_stacked(x), k, "cpu")
    assert jobs[0].plan.by_outliers
    assert torch.equal(distances, expected)
    return distances


def retried(jobs):
    return sum(not own.plan.by_outliers for own in jobs)


def change_plan(monkeypatch, **changes):
    def replanned(*args):
        batching = plan.plan_batches.__wrapped__(*args)
        if batching.plan.by_outliers:
            return batching._replace(plan=batching.plan._replace(**changes))
        return batching

    monkeypatch.setattr(driver, "plan_batches", replanned)


@pytest.mark.parametrize("k", [1, 20, 190])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_no_distribution_loses_a_gap_or_needs_many_retries(jobs, distribution, k):
    check(jobs, make_updates(distribution, 37, 20_011), k)
    assert retried(jobs) <= 0.03 * math.comb(37, 2)


def test_it_matches_the_reference(jobs):
    x = make_updates("client-scales", 30, 5003)
    expected = topk_distances(Matrix.from_stacked(x), 7, "reference")
    torch.testing.assert_close(check(jobs, x, 7), expected, rtol=1e-13, atol=0)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("n", [24, 25, 33, 48, 57, 64, 65, 130])
def test_client_counts(jobs, n, dtype):
    check(jobs, make_updates("heavy-tailed", n, 3001, dtype), 9)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("kind", ["offset", "ties", "subnormal", "scales", "twins", "clusters", "overflow"])
def test_gaps_as_coarse_as_a_reach_and_limits_that_differ(jobs, kind, dtype):
    n, limits = 70, torch.finfo(dtype)
    x = make_updates("gaussian", n, 6007, dtype)
    if kind == "offset":  # whole weights: a gap is a few units in the last place
        x = 1 + x * limits.eps * torch.linspace(1, 3, n, dtype=dtype)[:, None]
    elif kind == "ties":
        x = 1.5 + limits.eps * x.sign() * (x.abs() > 2.2)
    elif kind == "subnormal":
        x = (2 * x).round() * limits.eps * limits.smallest_normal
    elif kind == "scales":
        x *= torch.logspace(-30, 30, n, dtype=dtype)[:, None]
    elif kind == "twins":
        x[::5] = x[0] + 1e-3 * x[::5]
    elif kind == "clusters":
        x += 3 * x[torch.arange(n) % 4]
    else:
        x[3, ::700], x[40, ::700], x[50] = limits.max, -limits.max, x[50] * (limits.max / 8)
    assert check(jobs, x, 12).isinf().any() == (kind == "overflow")


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("where", [slice(None), slice(None, None, 977), -1], ids=["all", "few", "last"])
@pytest.mark.parametrize("broken", [1, 2, 69, 70])
def test_clients_that_are_not_finite_spoil_no_other_pair(jobs, broken, where, value):
    x = make_updates("gaussian", 70, 4001)
    x[:broken, where] = value
    assert check(jobs, x, 8).isfinite().sum() == 70 + 2 * math.comb(70 - broken, 2)


@pytest.mark.parametrize("kind", ["gaussian", "8-bit", "rising"])
def test_candidates_that_overflow_are_pruned(jobs, monkeypatch, kind):
    k, d = 100, 100_003
    x = make_updates(kind.replace("rising", "gaussian"), 26, d)
    if kind == "rising":  # later gaps keep displacing earlier ones
        x *= torch.linspace(1, 3, d)
    change_plan(monkeypatch, capacity=128, low_rank=60)
    threads = torch.get_num_threads()
    try:
        torch.set_num_threads(3)
        check(jobs, x, k)
    finally:
        torch.set_num_threads(threads)
    assert not retried(jobs)
    assert (jobs[0].record_words()[:, job.AT_LOW] >= k).all()  # which pruning sets


def test_a_failed_pair_is_taken_again_and_keeps_its_estimate(jobs, monkeypatch):
    x = make_updates("gaussian", 24, 20_011)
    change_plan(monkeypatch, low_rank=1)
    check(jobs, x, 60)
    assert retried(jobs) > 100
    queued = driver.QueuedDistances(Matrix.from_stacked(x), 60, "cpu", on_host=True, estimates=True)
    queued.result()
    estimates = torch.from_numpy(queued.sampled_squares) * jobs[0].plan.stride
    torch.testing.assert_close(estimates, torch.cdist(x, x).double().square(), rtol=0.35, atol=1)


@pytest.mark.parametrize("n", [41, 150])
def test_pairs_go_in_batches_under_a_small_budget(jobs, n):
    x = make_updates("client-scales", n, 20_011)
    check(jobs, x, 150, Matrix.from_stacked(x).using(max_memory=2**20))
    assert sum(own.split > 0 for own in jobs if own.plan.by_outliers) >= 1
    assert max(own._memory.numel() for own in jobs) <= 2**20


def test_strided_updates_are_scanned_a_piece_at_a_time(jobs):
    x = make_updates("one-run", 30, 40_009)
    matrix = Matrix.from_stacked(x.T.contiguous().T).using(max_memory=2**21)
    assert len(list(matrix.blocks())) > 3
    check(jobs, x, 40, matrix)


@given(
    n=st.integers(24, 80),
    lengths=st.lists(st.integers(1, 300), max_size=3),
    k=st.integers(1, 10),
    distribution=st.sampled_from(list(DISTRIBUTIONS)),
    dtypes=st.lists(st.sampled_from(FLOAT_DTYPES), min_size=4, max_size=4),
    seed=st.integers(0, 2**32),
)
@settings(max_examples=30)
def test_any_tensors_of_any_dtypes(jobs, n, lengths, k, distribution, dtypes, seed):
    lengths = [1025, *lengths]
    pieces = make_updates(distribution, n, sum(lengths), seed=seed).split(lengths, 1)
    pieces = [piece.to(dtype) for piece, dtype in zip(pieces, dtypes, strict=False)]
    matrix = Matrix.from_clients([[piece[row].clone() for piece in pieces] for row in range(n)])
    check(jobs, torch.cat([piece.to(matrix.work_dtype) for piece in pieces], 1), k, matrix)


@given(
    d=st.integers(1, 2**38),
    share=st.floats(0, 0.1),
    wide=st.booleans(),
    budget=st.integers(3 * 2**18, 2**33),
    n=st.integers(2, 8192),
)
@settings(max_examples=200)
def test_every_plan_fits_its_budget_and_has_room_to_prune(d, share, wide, budget, n):
    k = max(1, int(share**2 * d))
    chosen, size, needed = plan.plan_batches(n, d, k, wide, budget, may_prune=True)
    assert needed <= budget
    if size < n:  # the two kinds of batch
        partners = min(size, n - size)
        assert chosen.scratch_bytes(size, math.comb(size, 2)) <= needed
        assert chosen.scratch_bytes(size + partners, size * partners) <= needed
    if chosen.by_outliers:
        assert chosen.capacity >= k + 2 * plan.KEYS_MULTIPLE
        assert chosen.low_rank <= chosen.num_groups <= plan.MAX_GROUPS


@pytest.mark.parametrize(("n", "d"), [(30, 4_000_000), (100, 2_000_000), (1000, 100_000), (8192, 2000)])
def test_cross_device_rounds_take_it_unless_counts_must_be_merged(n, d):
    arguments = n, d, d // 1000, False, 24 * 2**20
    assert plan.plan_batches(*arguments, may_prune=True).plan.by_outliers
    assert not plan.plan_batches(*arguments).plan.by_outliers


@pytest.mark.parametrize(("n", "by_outliers"), [(15, False), (18, False), (19, True), (23, True)])
def test_fewer_clients_take_it_where_it_saves_batches(n, by_outliers):
    batching = plan.plan_batches(n, 8_500_070, 8500, False, 24 * 2**20, may_prune=True)
    assert (batching.plan.by_outliers, batching.size) == (by_outliers, n)


@pytest.mark.parametrize("n", [16, 19, 23])
def test_fewer_clients_get_the_same_bits(jobs, n):
    x = make_updates("client-scales", n, 100_003)
    check(jobs, x, 500, Matrix.from_stacked(x).using(max_memory=2**20 + (n - 16) * 2**17))
