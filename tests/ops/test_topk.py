"""Every back end against a full sort, on every route through the algorithm."""

import math
from itertools import combinations

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dimkrum.ops import shards
from dimkrum.ops.layout import FLOAT_DTYPES
from dimkrum.ops.matrix import Matrix
from dimkrum.ops.outputs import release_spare
from dimkrum.ops.topk import driver, fallback, plan, topk_distances
from tests.backends import backend_fixture
from tests.distributions import DISTRIBUTIONS, make_updates

backend = backend_fixture("cuda", "triton")


@pytest.fixture(autouse=True)
def sample_seed(monkeypatch):
    """A fixed seed, so that the tests can assert which route was taken."""
    seed = [2027]
    monkeypatch.setattr(shards.secrets, "randbits", lambda bits: seed[0])
    return seed


@pytest.fixture(autouse=True)
def scan_by_tiles(monkeypatch):
    """The CPU's scan by outliers has its tests in test_topk_many_clients.py."""
    monkeypatch.setattr(plan, "SEVERAL_CLIENTS", math.inf)
    plan.plan_batches.cache_clear()
    yield
    plan.plan_batches.cache_clear()


@pytest.fixture
def fallbacks(monkeypatch):
    calls, select = [], fallback.kth_largest_key
    monkeypatch.setattr(fallback, "kth_largest_key", lambda *args: calls.append(1) or select(*args))
    return calls


@pytest.fixture
def jobs(monkeypatch):
    made, job = [], driver.Job
    monkeypatch.setattr(driver, "Job", lambda *args: made.append(job(*args)) or made[-1])
    return made


def replanned(change, *args):
    batching = plan.plan_batches(*args)
    return batching._replace(plan=change(batching.plan))


def change_plans(monkeypatch, change):
    monkeypatch.setattr(driver, "plan_batches", lambda *args: replanned(change, *args))


def sorted_distances(x, k):
    x = x.cpu().to(torch.promote_types(x.dtype, torch.float32))
    expected = torch.zeros(len(x), len(x), dtype=torch.float64)
    for i, j in combinations(range(len(x)), 2):
        gaps = (x[i] - x[j]).abs().numpy()
        gaps.sort()
        largest = gaps[-k:].astype("float64")
        mean = math.fsum(largest) / k if largest[-1] < 1 else math.fsum(largest / k)  # no under- or overflow
        expected[i, j] = expected[j, i] = mean if math.isfinite(largest[-1]) else math.inf
    return expected


def check(backend, x, k, matrix=None):
    matrix = matrix or Matrix.from_stacked(x.to(backend.device))
    distances = topk_distances(matrix, k, backend.name)
    assert distances.device.type == backend.device
    torch.testing.assert_close(distances.cpu(), sorted_distances(x, k), rtol=1e-14, atol=0)
    return distances.cpu()


def size_for(backend, n, d):
    return (min(n, 3), min(d, 5003)) if backend.interpreted else (n, d)


@pytest.mark.parametrize("rho", [1e-3, 0.02, 0.3, 1.0])
@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_no_distribution_defeats_the_sample(backend, distribution, rho, fallbacks):
    if backend.interpreted and rho in (0.02, 1.0):
        pytest.skip("the interpreter takes one rho for each kind of scan")
    n, d = size_for(backend, 6, 100_003)
    check(backend, make_updates(distribution, n, d), int(rho * d))
    assert not fallbacks


@pytest.mark.parametrize("rho", [2e-3, 0.5])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_dtypes_on_unaligned_rows(backend, dtype, rho):
    n, d = size_for(backend, 5, 40_001)
    x = make_updates("gaussian", n, d + 1, dtype, backend.device)[:, 1:]
    check(backend, x, int(rho * d), Matrix.from_stacked(x))


@pytest.mark.parametrize("n", [1, 2, 4, 10, 11, 17, 23, 24, 35])
@pytest.mark.parametrize("k", [7, 900])
def test_client_counts(backend, n, k):
    if backend.interpreted and (n, k) not in [(1, 7), (2, 900), (11, 7)]:
        pytest.skip("too slow in the interpreter")
    check(backend, make_updates("gaussian", n, 3001), k)


@pytest.mark.parametrize(("d", "k"), [(1, 1), (3, 2), (15, 15), (256, 1), (257, 256), (300, 1)])
def test_short_updates(backend, d, k):
    check(backend, make_updates("gaussian", 3, d), k)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize(
    ("k", "change"),
    [
        pytest.param(120, lambda p: p._replace(low_rank=1), id="low-too-high"),
        pytest.param(40, lambda p: p._replace(low_rank=p.num_groups + 1), id="low-too-low"),
        pytest.param(2000, lambda p: p._replace(low_rank=2, high_rank=1), id="bracket-too-high"),
        pytest.param(
            2000, lambda p: p._replace(high_rank=p.low_rank, low_rank=p.num_groups), id="bracket-too-low"
        ),
    ],
)
def test_a_failed_bracket_falls_back_to_the_same_bits(backend, k, change, dtype, monkeypatch, fallbacks):
    x = make_updates("gaussian", 2 if backend.interpreted else 3, 6001, dtype)
    sampled = check(backend, x, k)
    assert not fallbacks
    change_plans(monkeypatch, change)
    assert torch.equal(check(backend, x, k), sampled)
    assert len(fallbacks) == math.comb(len(x), 2)


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_the_fallback_selects_the_kth_gap(distribution):
    x = make_updates(distribution, 2, 30_011)
    gaps = (x[0] - x[1]).abs().sort(descending=True).values
    pair = Matrix.from_stacked(x).using(max_memory=2**20)  # several chunks
    for k in (1, 30, 15_000, 30_011):
        assert fallback.kth_largest_key(pair, k) == gaps[k - 1].view(torch.int32)


@pytest.mark.parametrize("k", [5, 1500])
@pytest.mark.parametrize("everywhere", [False, True], ids=["once", "everywhere"])
@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_a_non_finite_client_is_infinitely_far(backend, value, everywhere, k, fallbacks):
    x = make_updates("gaussian", 4, 5003)
    x[:2, slice(None) if everywhere else -1] = value  # two of them, since inf - inf is NaN
    distances = check(backend, x, k)
    assert distances.isinf().sum() == 10
    assert not fallbacks


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("n", [3, 26])
@pytest.mark.parametrize("kind", ["offset", "ties", "subnormal", "scales", "twins", "lone-nan"])
def test_skipping_harmless_columns_loses_no_gap(backend, kind, n, dtype, fallbacks):
    """Gaps that are as coarse as the rounding of a client's reach, and limits that differ between pairs."""
    if backend.interpreted:
        pytest.skip("only the CPU scan skips columns")
    x, limits = make_updates("gaussian", n, 50_021, dtype), torch.finfo(dtype)
    if kind == "offset":  # whole weights: a gap is a few units in the last place
        x = 1 + x * limits.eps * torch.linspace(1, 3, n, dtype=dtype)[:, None]
    elif kind == "ties":  # the intervals of the largest gaps touch, once rounded
        x = 1.5 + limits.eps * x.sign() * (x.abs() > 1.2)
    elif kind == "subnormal":
        x = (2 * x).round() * limits.eps * limits.smallest_normal
    elif kind == "scales":
        x *= torch.logspace(-20, 20, n, dtype=dtype)[:, None]
    elif kind == "twins":
        x[-1] = x[0] + 1e-3 * x[-1]
    else:
        x[0, 1000], x[1, 30_000] = math.nan, math.nan
    check(backend, x, 20)
    assert not fallbacks


@pytest.mark.parametrize("k", [2, 900])
@pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
def test_the_ends_of_each_format(backend, dtype, k):
    if backend.interpreted and dtype == torch.bfloat16:
        pytest.skip("the interpreter misreads subnormal bfloat16")
    x = make_updates("gaussian", 4, 1001, torch.float64)
    limits = torch.finfo(dtype)
    x[:2] *= limits.smallest_normal / 16
    x[2, :500], x[3, :500] = limits.max, -limits.max
    distances = check(backend, x.to(dtype), k)
    assert distances[0, 2].isfinite()
    assert distances[2, 3].isinf() == (dtype != torch.float16)  # float16 is widened before it can overflow


@pytest.mark.parametrize("rho", [1e-3, 0.4])
@pytest.mark.parametrize("distribution", ["heavy-tailed", "many-magnitudes"])
def test_bits_depend_on_the_input_alone(backend, distribution, rho, sample_seed):
    n, d = size_for(backend, 5, 300_007)
    x = make_updates(distribution, n, d)
    expected, threads = topk_distances(Matrix.from_stacked(x), int(rho * d), "cpu"), torch.get_num_threads()
    try:
        for sample_seed[0] in (1, 2**62 + 1):
            torch.set_num_threads(sample_seed[0] % 3)
            distances = topk_distances(Matrix.from_stacked(x.to(backend.device)), int(rho * d), backend.name)
            assert torch.equal(distances.cpu(), expected)
    finally:
        torch.set_num_threads(threads)


@pytest.mark.parametrize("k", [5, 900, 3001])
def test_back_ends_agree_on_the_bracket(backend, k, jobs):
    """Ranks add up their counts, and each may run another back end."""
    x = make_updates("gaussian", 3, 3001)
    topk_distances(Matrix.from_stacked(x), k, "cpu")
    release_spare()  # or both runs would write to one scratch
    check(backend, x, k)
    first, second = (job.record_words()[:, :2].cpu() for job in jobs)
    assert torch.equal(first, second)
    assert first.any() == (k < 3001)


def estimates(backend, x, k):
    queued = driver.QueuedDistances(Matrix.from_stacked(x.to(backend.device)), k, backend.name, True, True)
    queued.result()
    return queued.sampled_squares


def test_the_estimate_of_euclidean_distances_misses_no_spike(backend, jobs):
    x = make_updates("gaussian", 3, 3001)
    x[2, 1234] = 1000
    found, gaps = estimates(backend, x, 5), (x[:, None] - x).abs().double()
    sample = jobs[0].sample_bits().view(torch.float32).view(3, -1).cpu().double()
    expected = (sample[:, None] - sample).square().sum(2)
    expected += gaps.topk(4).values.square().sum(2) / jobs[0].plan.stride
    torch.testing.assert_close(torch.from_numpy(found), expected, rtol=1e-5, atol=0)
    assert found[0, 2] > 100 * found[0, 1] > 0


def test_there_is_no_estimate_where_a_spike_could_escape_it(backend, monkeypatch, fallbacks):
    x = make_updates("gaussian", 2, 6001)
    assert estimates(backend, x, 2000) is None and not fallbacks
    change_plans(monkeypatch, lambda p: p._replace(low_rank=1))
    assert estimates(backend, x, 120) is None and fallbacks


@pytest.mark.parametrize("k", [9, 2000])
@pytest.mark.parametrize("widest", [torch.float32, torch.float64], ids=str)
def test_separate_tensors_of_mixed_dtypes_are_read_in_place(backend, widest, k):
    shapes = [(3,), (0, 4), (70, 31), (), (129,), (2, 1000), (1,)]
    dtypes = [widest, torch.float32, torch.bfloat16, widest, torch.float16, torch.float32, torch.bfloat16]
    generator = torch.Generator().manual_seed(0)
    clients = [
        [
            torch.randn(shape, generator=generator).to(backend.device, dtype)
            for shape, dtype in zip(shapes, dtypes, strict=True)
        ]
        for _ in range(3)
    ]
    matrix = Matrix.from_clients(clients)
    assert not matrix.is_streamed
    check(
        backend, torch.stack([torch.cat([t.flatten().to(widest) for t in own]) for own in clients]), k, matrix
    )


@pytest.mark.parametrize("k", [60, 20_000])
def test_pairs_go_in_batches_under_a_small_budget(backend, k, monkeypatch, jobs):
    if backend.interpreted:
        monkeypatch.setattr(plan, "clients_per_batch", lambda *args: 2)
        monkeypatch.setattr(driver, "plan_batches", plan.plan_batches.__wrapped__)
    n, d = (4, 4001) if backend.interpreted else (37, 60_001)
    x = make_updates("gaussian", n, d)
    check(backend, x, k * d // 60_001, Matrix.from_stacked(x.to(backend.device)).using(max_memory=2**20))
    assert len(jobs) > 2
    assert max(job._memory.numel() for job in jobs) <= 2**20


@given(
    n=st.integers(2, 12),
    lengths=st.lists(st.integers(1, 1500), min_size=1, max_size=4),
    share=st.floats(0, 1),
    distribution=st.sampled_from(list(DISTRIBUTIONS)),
    dtype=st.sampled_from(FLOAT_DTYPES),
    seed=st.integers(0, 2**32),
)
@settings(max_examples=60)
def test_any_input_matches_a_full_sort(backend, sample_seed, n, lengths, share, distribution, dtype, seed):
    if backend.name == "triton":  # each dtype and tile is a compilation, and the interpreter is slow
        n, dtype = 2 if backend.interpreted else n, torch.float32
    sample_seed[0] = seed
    x = make_updates(distribution, n, sum(lengths), dtype, seed=seed)
    clients = [[piece.to(backend.device, copy=True) for piece in row.split(lengths)] for row in x]
    check(backend, x, max(1, int(share**4 * sum(lengths))), Matrix.from_clients(clients))


@pytest.mark.parametrize("distribution", DISTRIBUTIONS)
def test_the_reference_matches_a_full_sort(distribution):
    x = make_updates(distribution, 4, 2001)
    x[3, 7] = math.nan
    for k in (1, 20, 2001):
        distances = topk_distances(Matrix.from_stacked(x), k, "reference")
        torch.testing.assert_close(distances, sorted_distances(x, k), rtol=1e-13, atol=0)


@given(
    d=st.integers(1, 2**38),
    share=st.floats(0, 1),
    wide=st.booleans(),
    budget=st.integers(3 * 2**18, 2**33),
    n=st.integers(2, 8192),
)
@settings(max_examples=300)
def test_every_plan_fits_its_budget(d, share, wide, budget, n):
    chosen = plan.make_plan(d, max(1, int(share**4 * d)), wide, budget)
    size = plan.clients_per_batch(chosen, n, budget)
    assert chosen.scratch_bytes(*((n, math.comb(n, 2)) if size == n else (2 * size, size**2))) <= budget
    assert chosen.capacity >= chosen.num_groups >= chosen.high_rank
    assert chosen.num_samples == 0 or chosen.num_samples * chosen.stride >= d


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["cuda", "triton"])
def test_work_is_ordered_on_the_callers_stream(name):
    x = make_updates("gaussian", 4, 50_001)
    source, updates = x.cuda(), torch.zeros_like(x, device="cuda")
    topk_distances(Matrix.from_stacked(source), 50, name)  # compiles
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(50_000_000)
        updates.copy_(source)
        distances = topk_distances(Matrix.from_stacked(updates), 50, name, on_host=True)
    torch.testing.assert_close(distances, sorted_distances(x, 50), rtol=1e-14, atol=0)
