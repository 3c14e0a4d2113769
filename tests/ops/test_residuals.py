import numpy as np
import pytest
import torch

from dimkrum import ops
from tests.backends import backend_fixture
from tests.distributions import make_updates
from tests.ops.column_cases import (
    CUTOFFS,
    assert_rounds_to,
    each_dtype,
    in_pieces,
    quiet_interpreter,
    stacked,
)

backend = backend_fixture("triton")
pytestmark = quiet_interpreter


def check_both_passes(x, backend):
    matrix, weights = in_pieces(x, backend, cuts=(3,)), np.linspace(0, 1, len(x))
    wide = ops.Matrix.from_stacked(x.double())
    expected = ops.residual_confidence(wide, CUTOFFS, backend="reference")
    assert expected.min() > 0
    np.testing.assert_allclose(ops.residual_confidence(matrix, CUTOFFS, backend=backend.name), expected, 1e-7)
    (expected,) = ops.corrected_sum(wide, weights, CUTOFFS, backend="reference")
    assert not torch.allclose(expected, torch.from_numpy(weights) @ x.double())  # some value was replaced
    assert_rounds_to(
        ops.corrected_sum(matrix, weights, CUTOFFS, backend=backend.name), expected, backend, 1e-9
    )


@pytest.mark.parametrize("name", ["reference", "auto"])
def test_a_worked_example(name):
    matrix = ops.Matrix.from_stacked(torch.tensor([[0], [1], [2.5], [3], [100]]))
    squares = ops.residual_confidence(matrix, CUTOFFS, backend=name) ** 2
    (result,) = ops.corrected_sum(matrix, squares / squares.sum(), CUTOFFS, backend=name)
    assert result.item() == pytest.approx(1.6252, abs=1e-4)


@each_dtype
def test_each_dtype_with_a_huge_row(backend, dtype):
    x = make_updates("gaussian", 4, 7 if backend.interpreted else 300, dtype)
    x[2] = min(torch.finfo(dtype).max, 1e100)
    check_both_passes(x, backend)


@pytest.mark.parametrize("n", [5, 10, 37])
def test_ties_are_ranked_by_row(backend, n):
    if backend.interpreted:
        pytest.skip("too slow for the interpreter")
    check_both_passes(make_updates("heavy-tailed", n, 300).round(), backend)


def test_two_rows_are_refused(backend):
    with pytest.raises(ValueError, match="at least 3 rows"):
        ops.residual_confidence(stacked(torch.zeros(2, 3), backend), CUTOFFS, backend=backend.name)
