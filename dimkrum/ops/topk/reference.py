"""The definition of the result, in plain PyTorch."""

from itertools import combinations

import torch
from torch import Tensor

from dimkrum.ops.matrix import Matrix


def reference_distances(matrix: Matrix, k: int) -> Tensor:
    """The mean of the `k` largest |x_i - x_j| of each pair, or +inf if any of its gaps is not finite."""
    if matrix.shards.group is not None:
        raise ValueError("backend 'reference' needs whole updates, so it cannot be used with group")
    rows = matrix.dense()
    distances = torch.zeros(matrix.n, matrix.n, dtype=torch.float64, device=rows.device)
    for i, j in combinations(range(matrix.n), 2):
        gaps = (rows[i] - rows[j]).abs()
        largest = gaps.topk(k).values.double()
        scale = largest[0].clamp(min=1)  # keeps the sum of huge float64 gaps finite
        mean = (largest / scale).mean() * scale
        distances[i, j] = distances[j, i] = mean if gaps.isfinite().all() else torch.inf
    return distances
