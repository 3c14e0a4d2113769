"""Finding where rows differ most from the last."""

import numpy as np
import pytest
import torch

from dimkrum import ops
from tests.backends import backend_fixture
from tests.distributions import make_updates
from tests.ops.column_cases import each_dtype, in_pieces, quiet_interpreter, stacked

backend = backend_fixture("triton")


def assert_exact(matrix, x, count, backend):
    found = ops.largest_gaps(matrix, count, backend=backend)
    for (columns, gaps), row in zip(found, x[:-1].double(), strict=True):
        expected, places = (row - x[-1].double()).abs().sort(descending=True, stable=True)
        kept = min(count, int(expected.count_nonzero()))
        assert gaps.tolist() == expected[:kept].tolist()
        assert gaps.tolist() == (row - x[-1].double()).abs()[columns].tolist()
        assert len(set(columns)) == kept
        if len(expected.unique()) == len(expected):
            assert columns.tolist() == places[:kept].tolist()


@each_dtype
@pytest.mark.parametrize("count", [1, 5, 4000])
def test_gaps_come_from_every_tensor(backend, dtype, count):
    x = make_updates("gaussian", 3, 3001, dtype)
    for name in (backend.name, "reference"):
        assert_exact(in_pieces(x, backend), x, count, name)


@pytest.mark.parametrize("shape", ["rising", "falling", "few", "none", "equal"])
def test_gaps_in_any_order_and_number(backend, shape):
    steps = torch.arange(9000.0)
    gaps = {
        "rising": steps, "falling": steps.flip(0), "few": steps * (steps % 4000 == 1), "none": 0 * steps,
        "equal": 0 * steps + 1,
    }[shape]  # fmt: skip
    x = torch.stack((gaps, -gaps, 0 * gaps))
    assert_exact(stacked(x, backend), x, 7, backend.name)


@pytest.mark.parametrize("count", [2, 256])
def test_runs_that_blocks_and_threads_cut(backend, count):
    x = make_updates("gaussian", 2, 70_003 if backend.interpreted else 700_003, torch.float64)
    strided = ops.Matrix.from_stacked(x.to(backend.device).T.contiguous().T).using(max_memory=2**20)
    assert len(list(strided.blocks())) > 2
    for matrix in (strided, in_pieces(x, backend)):
        assert_exact(matrix, x, count, backend.name)


@quiet_interpreter
def test_a_gap_that_overflows_is_the_largest_finite_number(backend):
    x = torch.tensor([[1.0, 1.5e308], [0.0, -1.5e308]], dtype=torch.float64)
    ((columns, gaps),) = ops.largest_gaps(stacked(x, backend), 2, backend=backend.name)
    assert (columns.tolist(), gaps.tolist()) == ([1, 0], [np.finfo(np.float64).max, 1])
