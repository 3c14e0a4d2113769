import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from dimkrum import ops
from dimkrum.ops.columns import cpu
from tests.backends import backend_fixture
from tests.distributions import DISTRIBUTIONS, make_updates
from tests.ops.column_cases import (
    assert_rounds_to,
    each_dtype,
    in_pieces,
    quiet_interpreter,
    stacked,
)

backend = backend_fixture("triton")
pytestmark = quiet_interpreter


def check_all(matrix, x, backend, trim, count):
    ordered = np.sort(x.double().numpy(), 0)
    slack = 1e-14 * torch.from_numpy(np.abs(ordered).max(0))
    median = np.median(ordered, 0)
    nearest = np.take_along_axis(ordered, np.abs(ordered - median).argsort(0, stable=True)[:count], 0)
    assert_rounds_to(ops.median(matrix, backend=backend.name), median, backend)
    trimmed = ordered[trim : len(x) - trim].mean(0)
    assert_rounds_to(ops.trimmed_mean(matrix, trim, backend=backend.name), trimmed, backend, slack)
    around = ops.mean_around_median(matrix, count, backend=backend.name)
    assert_rounds_to(around, nearest.mean(0), backend, slack)


@each_dtype
def test_each_dtype(backend, dtype):
    x = make_updates("gaussian", 10, 700, dtype)
    check_all(in_pieces(x, backend), x, backend, 2, 4)


@pytest.mark.parametrize("n", [1, 2, 3, 17, 33, 70, 200, 1001])
def test_any_number_of_rows(backend, n):
    if backend.interpreted and n > 33:
        pytest.skip("too slow for the interpreter")
    x = make_updates("8-bit", n, 150)
    check_all(stacked(x, backend), x, backend, n // 4, n // 3 + 1)


@each_dtype
@pytest.mark.parametrize("distribution", ["8-bit", "sign"])
def test_triton_kernel_for_many_rows(backend, monkeypatch, distribution, dtype):
    if backend.name != "triton":
        pytest.skip("other back ends have one kernel")
    from dimkrum.ops.triton.columns import order

    monkeypatch.setattr(order, "MOST_NETWORK_ROWS", 0)
    monkeypatch.setattr(order, "window_mean_by_network", None)
    x = make_updates(distribution, 10, 100, dtype)
    check_all(in_pieces(x, backend, cuts=(4,)), x, backend, 2, 5)


def test_the_network_sorts_every_size(backend):
    if backend.name == "triton":
        pytest.skip("each size is compiled separately")
    for n in range(1, 68):
        x = make_updates("gaussian", n, 200, seed=n)
        check_all(stacked(x, backend), x, backend, (n - 1) // 3, n // 2 + 1)


@each_dtype
@pytest.mark.parametrize("n", [17, 40, 64, 65, 128, 301])
@pytest.mark.parametrize("kind", ["gaussian", "sparse", "many-magnitudes", "whole-weights"])
def test_the_median_of_many_rows_is_exact(backend, kind, n, dtype):
    """On a CPU, these counts lie on both sides of the change from sorting halves to counting bits."""
    if backend.name == "triton":
        pytest.skip("it has one kernel for all order statistics")
    x, limits = (
        make_updates(kind.replace("whole-weights", "gaussian"), n, 333, torch.float64),
        torch.finfo(dtype),
    )
    if kind == "whole-weights":  # only the last bits differ
        x = x[0] * (1 + 20 * limits.eps * x)
    x[:, :3] = x[:, :3].sign() * torch.tensor(
        [0, limits.max, limits.smallest_normal * limits.eps], dtype=x.dtype
    )
    x = x.clamp(-limits.max, limits.max).to(dtype)
    matrix, ordered = in_pieces(x, backend), x.double().sort(0).values
    lower = ops.median(matrix, lower=True, backend=backend.name)
    assert torch.equal(lower[0].double(), ordered[(n - 1) // 2])
    middle = ordered[n // 2] if n % 2 else ordered[n // 2 - 1] / 2 + ordered[n // 2] / 2
    assert_rounds_to(ops.median(matrix, backend=backend.name), middle.numpy(), backend, 1e-323)
    x[n // 2, -1] = torch.nan
    with pytest.raises(ops.NonFiniteRows):
        ops.median(stacked(x, backend), backend=backend.name)


@settings(max_examples=8)
@given(st.sampled_from(sorted(DISTRIBUTIONS)), st.integers(1, 600), st.integers(0, 99))
def test_any_values(backend, distribution, d, seed):
    x = make_updates(distribution, 7, d, seed=seed)
    check_all(stacked(x, backend), x, backend, 1, 3)


@pytest.mark.parametrize(("lower", "expected"), [(False, 2.5), (True, 2.0)])
def test_median_of_four(backend, lower, expected):
    matrix = stacked(torch.tensor([[4.0], [1.0], [3.0], [2.0]]), backend)
    assert ops.median(matrix, lower=lower, backend=backend.name)[0].item() == expected


@each_dtype
def test_the_largest_values_do_not_overflow(backend, dtype):
    largest = torch.finfo(dtype).max
    matrix = stacked(torch.tensor([[-largest], [largest], [largest], [largest]], dtype=dtype), backend)
    assert ops.median(matrix, backend=backend.name)[0].item() == largest
    assert ops.mean_around_median(matrix, 2, backend=backend.name)[0].item() == largest


def test_impossible_windows_are_refused():
    matrix = ops.Matrix.from_stacked(torch.zeros(4, 3))
    with pytest.raises(ValueError, match="trim must be from 0 to 1"):
        ops.trimmed_mean(matrix, 2)
    with pytest.raises(ValueError, match="count must be from 1 to the 4"):
        ops.mean_around_median(matrix, 5)


def test_kernels_get_numpy_counts_as_plain_ints(monkeypatch):
    windows, matrix = [], ops.Matrix.from_stacked(torch.ones(5, 3))
    monkeypatch.setattr(cpu, "window_mean", lambda matrix, block, window, *_: windows.extend(window))
    ops.trimmed_mean(matrix, np.int64(1))
    ops.mean_around_median(matrix, np.int64(2))
    assert list(map(type, windows)) == [int, int, type(None), int]
