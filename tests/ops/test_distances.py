import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dimkrum import ops
from dimkrum.ops.columns import distances
from tests.backends import backend_fixture
from tests.distributions import DISTRIBUTIONS, make_updates
from tests.ops.column_cases import each_dtype, in_pieces, quiet_interpreter, stacked

backend = backend_fixture("triton")
pytestmark = quiet_interpreter


@pytest.fixture
def passes(monkeypatch):
    """The rows and the precision of each pass over pairs."""
    seen, pair_sums = [], distances._pair_sums

    def record(matrix, backend, work, **options):
        seen.append((matrix.n, work))
        return pair_sums(matrix, backend, work, **options)

    monkeypatch.setattr(distances, "_pair_sums", record)
    return seen


def assert_distances(result, x):
    x = x.double()
    expected = torch.stack([(x - row).square().sum(1) for row in x])
    np.testing.assert_allclose(result, expected, rtol=1e-6)
    assert np.array_equal(result, result.T)


def assert_products(result, x):
    expected = (x @ x.T).numpy()
    norms = np.sqrt(expected.diagonal())
    assert (np.abs(result - expected) <= 1e-6 * np.outer(norms, norms)).all()


@each_dtype
def test_distances_take_one_pass(backend, dtype, passes):
    x = make_updates("gaussian", 5, 9000, dtype)
    assert_distances(ops.squared_distances(in_pieces(x, backend), backend=backend.name), x)
    assert passes == [(5, torch.promote_types(dtype, torch.float32))]


@pytest.mark.parametrize("n", [1, 2, 10, 17, 25, 131, 1030])
def test_any_number_of_rows(backend, n):
    if backend.interpreted and n > 17:
        pytest.skip("too slow for the interpreter")
    x = make_updates("gaussian", n, 600 if n < 1000 else 20)
    matrix = stacked(x, backend)
    assert_distances(ops.squared_distances(matrix, backend=backend.name), x)
    assert_products(ops.inner_products(matrix, backend=backend.name), x.double())


@settings(max_examples=8)
@given(st.sampled_from(sorted(DISTRIBUTIONS)), st.integers(1, 1500), st.integers(0, 99))
def test_any_values(backend, distribution, d, seed):
    x = make_updates(distribution, 4, d, seed=seed)
    matrix = stacked(x, backend)
    assert_distances(ops.squared_distances(matrix, backend=backend.name), x)
    assert_products(ops.inner_products(matrix, backend=backend.name), x.double())


def test_nothing_cancels_between_near_models(backend):
    x = make_updates("gaussian", 1, 3000).repeat(4, 1)
    x[1, 2000] = x[1, 2000].nextafter(torch.tensor(9.0))
    x[2:] += 1e-4 * make_updates("gaussian", 2, 3000, seed=1)
    assert_distances(ops.squared_distances(stacked(x, backend), backend=backend.name), x)


@pytest.mark.parametrize("scales", [[3e38, 1, 1, 1], [1, 1e-30, 1e-30, 1e-42]], ids=["huge", "tiny"])
def test_squares_beyond_float32_are_redone_in_float64(backend, scales, passes):
    x = make_updates("gaussian", 4, 300).clamp(-1, 1) * torch.tensor(scales)[:, None]
    matrix = stacked(x, backend)
    assert_distances(ops.squared_distances(matrix, backend=backend.name), x)
    assert_products(ops.inner_products(matrix, backend=backend.name), x.double())
    assert [work for _, work in passes] == [torch.float32, torch.float64] * 2


def test_equal_rows_tie_exactly_and_only_they_are_redone(backend, passes):
    n = 14 if backend.interpreted else 70
    x = make_updates("gaussian", n, 1500)
    x[n - 1] = x[6] = x[1]
    result = ops.squared_distances(stacked(x, backend), backend=backend.name)
    assert np.array_equal(result[1], result[6]) and np.array_equal(result[1], result[n - 1])
    assert passes == [(n, torch.float32), (3, torch.float64)]


@pytest.mark.parametrize("n", [4, 14, 70])
def test_products_about_an_origin(backend, n):
    if backend.interpreted and n > 14:
        pytest.skip("too slow for the interpreter")
    x = make_updates("gaussian", 1, 300) + 1e-4 * make_updates("gaussian", n, 300, seed=1)
    moved = x.double() - x[-2]
    moved[-2] = x[-2]
    assert_products(ops.inner_products(stacked(x, backend), -2, backend=backend.name), moved)


@each_dtype
def test_distances_to_a_weighted_sum(backend, dtype):
    x = make_updates("gaussian", 11, 700, dtype)
    x[3] = min(torch.finfo(dtype).max, 1e100)
    weights = np.linspace(0, 0.2, 11)
    weights[3] = 1 / float(x[3, 0])
    matrix, x = in_pieces(x, backend), x.double()
    expected = (x - torch.from_numpy(weights) @ x).square().sum(1)
    np.testing.assert_allclose(
        ops.squared_distances_to(matrix, weights, backend=backend.name), expected, 1e-13
    )
    np.testing.assert_allclose(ops.squared_norms(matrix, backend=backend.name), x.square().sum(1), 1e-13)


def test_long_sums_keep_their_precision(backend):
    if backend.interpreted:
        pytest.skip("too slow for the interpreter")
    x = torch.tensor([[0.1], [0.7], [1 / 3]]).repeat(1, 2_000_003)
    assert_distances(ops.squared_distances(stacked(x, backend), backend=backend.name), x)


@each_dtype
@pytest.mark.parametrize("n", [1, 5, 14, 70])
def test_manhattan_distances(backend, dtype, n):
    if backend.interpreted and n > 14:
        pytest.skip("too slow for the interpreter")
    x = make_updates("heavy-tailed", n, 90 if backend.interpreted else 1201, dtype)
    expected = torch.cdist(x.double(), x.double(), p=1)
    for name in (backend.name, "reference"):
        np.testing.assert_allclose(
            ops.manhattan_distances(in_pieces(x, backend), backend=name), expected, 1e-6
        )


def test_manhattan_distances_beyond_float32(backend):
    x = torch.tensor([[3e38], [-3e38], [1]]).expand(3, 40).contiguous()
    found = ops.manhattan_distances(stacked(x, backend), backend=backend.name)
    np.testing.assert_allclose(found, torch.cdist(x.double(), x.double(), p=1), 1e-12)


@each_dtype
@pytest.mark.parametrize(("direction", "origin"), [(1, None), (3, 4), (-1, -1)])
def test_products_with_one_row(backend, dtype, direction, origin):
    x = make_updates("gaussian", 5, 600 if backend.interpreted else 70_001, dtype)
    exact = x.double().numpy().copy()
    if origin is not None:
        exact[:direction] -= exact[origin]
    for name in (backend.name, "reference"):
        found = ops.products_with(in_pieces(x, backend), direction, origin, backend=name)
        np.testing.assert_allclose(found, [(exact**2).sum(1), exact @ exact[direction]], 1e-10)
