"""How hard a backdoor is to detect: Theorem 1 of the paper, and the two indicators of its Figure 1."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from numpy.typing import ArrayLike
from torch import Tensor

from dimkrum.ops.columns.distances import squared_distances
from dimkrum.ops.matrix import Matrix

FRACTIONS = (1e-5, 1e-4, 1e-3, 1e-2, 1e-1, 1.0)


def _strengths(delta: ArrayLike | Tensor, sigma: ArrayLike | Tensor) -> Sequence[Tensor]:
    deviations = torch.as_tensor(sigma, dtype=torch.float64)
    if not (deviations > 0).all():
        raise ValueError("sigma must be above 0 in every dimension")
    return torch.broadcast_tensors(torch.as_tensor(delta, dtype=torch.float64), deviations)


def error_probability(delta: ArrayLike | Tensor, sigma: ArrayLike | Tensor = 1.0) -> Tensor:
    """Eq. 7, for each dimension: the chance that a backdoored update lies nearer the mean than a clean one.

    Clean updates are Gaussian with deviation `sigma`, and the backdoor shifts them by `delta`.
    """
    shifts, deviations = _strengths(delta, sigma)
    scaled = shifts / (2 * deviations)  # 2 * Phi(a) * Phi(-a) through erfc, which keeps the far tail
    return torch.erfc(scaled) * torch.erfc(-scaled) / 2


def error_bound(delta: ArrayLike | Tensor, sigma: ArrayLike | Tensor = 1.0) -> float:
    """Eq. 8: an upper bound on that chance when squared distances are summed over all the dimensions.

    It is Chebyshev's, so it is loose and may exceed 1.
    """
    shifts, variances = (values.square() for values in _strengths(delta, sigma))
    return float(4 * (variances * (variances + shifts)).sum() / shifts.sum().square())


class Indicators(NamedTuple):
    """One value for each fraction of the dimensions. Higher means easier to detect."""

    dis_sum_ratio: list[float]
    """The attacker's Dis-Sum (Eq. 5) over the median client's."""
    relative_strength: list[float]
    """|delta| / sigma: the root mean square of delta over the pooled deviation of the honest clients."""


def detection_indicators(
    updates: Tensor, attacker: int, fractions: Sequence[float] = FRACTIONS
) -> Indicators:
    """Figure 1's indicators for (n, d) `updates`, on the fractions of dimensions with the largest |delta|.

    delta is the attacker's update minus the mean of the others. At least one dimension is always used.
    """
    if updates.ndim != 2 or len(updates) < 3:
        raise ValueError(f"updates must be (n, d) with at least 3 clients, got {tuple(updates.shape)}")
    clients, size = updates.shape
    if not 0 <= attacker < clients:
        raise ValueError(f"attacker must be from 0 to {clients - 1}, got {attacker}")
    if not fractions or not all(0 < fraction <= 1 for fraction in fractions):
        raise ValueError(f"fractions must be in (0, 1], got {fractions}")
    honest = [client for client in range(clients) if client != attacker]
    delta = (updates[attacker] - updates.mean(dim=0)) * (clients / (clients - 1))
    counts = [max(1, math.floor(fraction * size)) for fraction in fractions]
    ranked = delta.abs().topk(max((count for count in counts if count < size), default=1)).indices

    indicators = Indicators([], [])
    for count in counts:
        columns = ranked[:count] if count < size else slice(None)
        distances = torch.from_numpy(squared_distances(Matrix.from_stacked(updates[:, columns]))).sqrt()
        dis_sums = distances.topk(clients // 2 + 1, largest=False).values.sum(dim=1)
        indicators.dis_sum_ratio.append(float(dis_sums[attacker] / dis_sums.quantile(0.5)))
        # A sample variance is half the mean squared difference between two of the samples.
        variance = distances[honest][:, honest].square().sum() / (2 * len(honest) * (len(honest) - 1))
        indicators.relative_strength.append(float(delta[columns].double().norm().cpu() / variance.sqrt()))
    return indicators
