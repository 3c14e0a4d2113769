"""What the tests of dimkrum/ops/columns share."""

import numpy as np
import pytest
import torch

from dimkrum import ops
from dimkrum.ops.layout import FLOAT_DTYPES

each_dtype = pytest.mark.parametrize("dtype", FLOAT_DTYPES, ids=str)
# Triton's interpreter computes masked lanes in NumPy, which warns of their infinities.
quiet_interpreter = pytest.mark.filterwarnings("ignore::RuntimeWarning")
CUTOFFS = ops.Cutoffs(2.0, 0.1)


def in_pieces(x, backend, cuts=(1, 4, 4, 70)):
    """A matrix of separate tensors: of 1, 3, 0 and 66 values and the rest, none aligned to a vector."""
    padded = torch.nn.functional.pad(x, (1, 0)).to(backend.device)
    return ops.Matrix.from_clients([row[1:].tensor_split(cuts) for row in padded])


def stacked(x, backend):
    return ops.Matrix.from_stacked(x.to(backend.device))


def assert_rounds_to(vector, expected, backend, slack=0.0):
    """`vector` is the float64 `expected`, give or take `slack`, rounded to its dtype."""
    actual, expected = torch.cat(vector).cpu(), torch.as_tensor(expected)
    info = torch.finfo(actual.dtype)
    truncates = backend.interpreted and actual.dtype == torch.bfloat16
    units = 64 if actual.dtype == torch.float64 else 1.01 if truncates else 0.501
    expected = expected.clamp(-info.max, info.max)
    allowed = units * info.eps * expected.abs().clamp(min=info.tiny) + slack
    np.testing.assert_array_less((actual.double() - expected).abs().numpy(), allowed.numpy() + 1e-300)
