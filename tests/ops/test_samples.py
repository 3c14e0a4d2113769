"""Taking a few columns of every row."""

import numpy as np
import pytest
import torch

from dimkrum import ops
from tests.backends import backend_fixture
from tests.distributions import make_updates
from tests.ops.column_cases import each_dtype, in_pieces

backend = backend_fixture("triton")


@each_dtype
@pytest.mark.parametrize("columns", [[], [0, 1, 3, 4, 4, 69, 70, 899], range(2, 900, 3)], ids=len)
def test_columns_come_from_every_tensor(backend, dtype, columns):
    x = make_updates("gaussian", 3, 900, dtype)
    for name in (backend.name, "reference"):
        assert np.array_equal(
            ops.take_columns(in_pieces(x, backend), columns, backend=name), x[:, columns].double()
        )


def test_streamed_columns(backend):
    x, columns = make_updates("gaussian", 4, 40_003), np.arange(0, 40_003, 997)
    matrix = ops.Matrix.from_stacked(x.T.contiguous().T).using(device=backend.device, max_memory=2**20)
    assert len(list(matrix.blocks())) > 2
    assert np.array_equal(ops.take_columns(matrix, columns, backend=backend.name), x[:, columns].double())


@pytest.mark.parametrize("columns", [[-1], [5], [2, 1], [[1]]], ids=str)
def test_columns_that_are_outside_or_out_of_order_are_refused(columns):
    with pytest.raises(ValueError, match="columns must ascend, from 0 to 4"):
        ops.take_columns(ops.Matrix.from_stacked(torch.ones(2, 5)), columns)
