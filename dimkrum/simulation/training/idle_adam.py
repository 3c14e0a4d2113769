"""Tables that let a trainer skip Adam's steps on idle embedding rows, and still get dense Adam's result.

A coordinate with no gradient keeps moving while its momentum decays. Left idle for ever after step t, with
moments m and v, it would fall by

    drift_t(m, v) = m * sum over k >= 1 of  a_k / (sqrt(v) * b_k + eps),
    a_k = lr * beta1^k / (1 - beta1^(t+k)),   b_k = sqrt(beta2^k / (1 - beta2^(t+k))).

So k idle steps lower it by drift_t(m, v) - drift_(t+k)(m * beta1^k, v * beta2^k), for any k. Only eps keeps
sqrt(v) from factoring out of the sum. With s = sqrt(v) * scale_t for a typical b_k, r = 1 / (s + eps) and
x = (s - eps) * r, the sum is r times a smooth function of x in [-1, 1], which a short polynomial matches to
rounding:

    drift_t(m, v) = m * r * (c_0 + c_1 * x + c_2 * x^2 + ...).
"""

from functools import cache
from typing import NamedTuple

import numpy as np
import torch
from numpy.polynomial import chebyshev
from torch import Tensor

from dimkrum.simulation.training.settings import ADAM_BETAS

MAX_TERMS = 24
"""The first step needs 22 terms in float64 and 10 in float32; from step 100 on, 9 and 4 are enough."""

_TOLERANCE = {torch.float32: 1e-7, torch.float64: 1e-13}
_HORIZON = 350  # beta1^350 = 1e-16
_BLOCK_STEPS = 256


class AdamTables(NamedTuple):
    """Row t describes Adam's step t, counted from 1, and the idle steps after it. Row 0 is all zeros."""

    step_size: Tensor
    """lr / (1 - beta1^t)."""
    root_correction: Tensor
    """1 / sqrt(1 - beta2^t). A step lowers w by step_size * m / (sqrt(v) * root_correction + eps)."""
    drift_scale: Tensor
    drift_terms: Tensor
    """int32: how many coefficients of the row are not zero."""
    drift_coefficients: Tensor
    """(rows, MAX_TERMS), lowest power first. They include the learning rate."""


def adam_tables(last_step: int, learning_rate: float, dtype: torch.dtype) -> AdamTables:
    """CPU tables for steps 0 to at least `last_step`."""
    blocks = [_block(index, _TOLERANCE[dtype]) for index in range(last_step // _BLOCK_STEPS + 1)]
    step_size, root_correction, scale, terms, coefficients = (
        torch.from_numpy(np.concatenate(column)) for column in zip(*blocks, strict=True)
    )
    tables = AdamTables(
        (step_size * learning_rate).to(dtype),
        root_correction.to(dtype),
        scale.to(dtype),
        terms.int(),
        (coefficients * learning_rate).to(dtype),
    )
    for table in tables:
        table[0] = 0
    return tables


@cache
def _block(index: int, tolerance: float) -> tuple[np.ndarray, ...]:
    """The columns of `AdamTables` for one block of steps, at a learning rate of 1."""
    beta1, beta2 = ADAM_BETAS
    t = np.arange(index * _BLOCK_STEPS, (index + 1) * _BLOCK_STEPS).clip(min=1)
    k = np.arange(1, _HORIZON + 1)
    a = beta1**k / (1 - beta1 ** (t[:, None] + k))
    b = np.sqrt(beta2**k / (1 - beta2 ** (t[:, None] + k)))
    scale = a.sum(axis=1) / (a / b).sum(axis=1)

    nodes = chebyshev.chebpts1(MAX_TERMS)
    excess = b / scale[:, None] - 1
    values = np.stack([(a / (1 + excess * (x + 1) / 2)).sum(axis=1) for x in nodes])
    series = chebyshev.chebfit(nodes, values, MAX_TERMS - 1).T
    matters = np.abs(series) > tolerance * series[:, :1]
    terms = (matters * np.arange(1, MAX_TERMS + 1)).max(axis=1)
    series[np.arange(MAX_TERMS) >= terms[:, None]] = 0
    return 1 / (1 - beta1**t), (1 - beta2**t) ** -0.5, scale, terms, series @ _chebyshev_to_powers()


@cache
def _chebyshev_to_powers() -> np.ndarray:
    rows = [chebyshev.cheb2poly(unit) for unit in np.eye(MAX_TERMS)]
    return np.stack([np.pad(row, (0, MAX_TERMS - len(row))) for row in rows])
