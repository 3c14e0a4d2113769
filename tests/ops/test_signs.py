"""The votes of a column's signs, and the agreement of each row's largest values with them."""

import numpy as np
import pytest
import torch

from dimkrum import ops
from dimkrum.ops.columns import agreement
from tests.backends import backend_fixture
from tests.distributions import make_updates
from tests.ops.column_cases import assert_rounds_to, each_dtype, in_pieces, quiet_interpreter, stacked
from tests.rules import definitions as plain

backend = backend_fixture("triton")
pytestmark = quiet_interpreter
with_origin = pytest.mark.parametrize("moved", [False, True], ids=["zero", "origin"])


def about_origin(x, moved, backend):
    """The matrix of all rows but the last, that row if it is the origin, and the origin in float64."""
    rows = in_pieces(x, backend)
    return rows.rows(range(len(x) - 1)), rows.rows([len(x) - 1]) if moved else None, x[-1].double() * moved


@pytest.fixture
def passes(monkeypatch):
    seen, alarmed = [], agreement.alarmed
    monkeypatch.setattr(agreement, "alarmed", lambda *arguments: seen.append(1) or alarmed(*arguments))
    return seen


@each_dtype
@with_origin
@pytest.mark.parametrize(("n", "trim", "margin"), [(1, 0, 1), (6, 2, 3), (7, 0, 3), (67, 30, 9)])
def test_voted_means(backend, dtype, moved, n, trim, margin):
    x = make_updates("gaussian", n + 1, 75 if backend.interpreted else 1201)
    x = (4 * x / x.std()).round().div(3).to(dtype)  # some values abstain
    matrix, origin, start = about_origin(x, moved, backend)
    offsets = (x[:n].double() - start).numpy()
    kept = plain.invariant(offsets, margin / n, (trim + 0.5) / n)
    assert 0 < np.count_nonzero(kept) < len(kept)
    for name in (backend.name, "reference"):
        masked = ops.trimmed_mean_or_origin(matrix, trim, margin, origin, backend=name)
        assert_rounds_to(masked, start.numpy() + kept, backend, 1e-13)
        turned = ops.mean_or_reverse(matrix, margin, origin, backend=name)
        assert_rounds_to(turned, start.numpy() + plain.rlr(offsets, margin), backend, 1e-13)


def test_a_reversed_mean_stays_within_its_dtype(backend):
    rows = stacked(torch.tensor([[-6e4], [6e4]], dtype=torch.float16), backend)
    assert ops.mean_or_reverse(rows.rows([0]), 2, rows.rows([1]), backend=backend.name)[0].item() == 65504


@each_dtype
@with_origin
@pytest.mark.parametrize("distribution", ["gaussian", "heavy-tailed", "sign", "sparse"])
def test_sign_agreement(backend, dtype, moved, distribution):
    d = 201 if backend.interpreted else 20_003
    x = make_updates(distribution, 4 if backend.interpreted else 7, d, dtype)
    matrix, origin, start = about_origin(x, moved, backend)
    offsets = (x[:-1].to(matrix.work_dtype) - start.to(matrix.work_dtype)).double().numpy()
    for k in (d * 3 // 10,) if backend.interpreted else (1, d * 3 // 10, d):
        for name in (backend.name, "reference"):
            found = ops.sign_agreement(matrix, k, origin, backend=name)
            np.testing.assert_allclose(found, plain.sign_agreement(offsets, k), rtol=1e-14)


@pytest.mark.parametrize(("distribution", "count"), [("gaussian", 2), ("sparse", 1)])
def test_a_sample_saves_passes(passes, distribution, count):
    ops.sign_agreement(ops.Matrix.from_stacked(make_updates(distribution, 4, 600_000)), 180_000)
    assert len(passes) == count


@pytest.mark.parametrize("scale", [1e-30, 1e30])
def test_a_misleading_sample_changes_no_bit(backend, passes, monkeypatch, scale):
    d = 100 if backend.interpreted else 9000
    matrix, take = stacked(make_updates("gaussian", 3, d), backend), agreement.take_columns
    expected, usual = ops.sign_agreement(matrix, d // 3, backend=backend.name), len(passes)
    monkeypatch.setattr(agreement, "take_columns", lambda *a, **k: take(*a, **k) * scale)
    assert np.array_equal(ops.sign_agreement(matrix, d // 3, backend=backend.name), expected)
    assert len(passes) > 2 * usual


def test_a_difference_that_overflows_is_the_largest(backend):
    rows = stacked(torch.tensor([[3e38, 1], [-3e38, 2], [-3e38, -5], [-3e38, 0]]), backend)
    found = ops.sign_agreement(rows.rows([0, 1, 2]), 1, rows.rows([3]), backend=backend.name)
    assert found.tolist() == [1, 1, 0]


def test_bad_arguments():
    matrix = ops.Matrix.from_stacked(torch.ones(4, 5))
    with pytest.raises(ValueError, match="k must be from 1 to d = 5"):
        ops.sign_agreement(matrix, 6)
    with pytest.raises(ValueError, match="trim must be from 0 to 1"):
        ops.trimmed_mean_or_origin(matrix, 2, 1)
