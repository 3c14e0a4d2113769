"""Rows measured from an origin that is never subtracted in memory, and the geometry of their products."""

import numpy as np

from dimkrum import ops


class Offsets:
    """x_i - origin for each row of a matrix. `origin` is a matrix of one row, or None for zero."""

    def __init__(self, matrix: ops.Matrix, origin: ops.Matrix | None):
        self._n, self._has_origin = matrix.n, origin is not None
        self._rows = matrix if origin is None else matrix.with_rows(origin)

    def norms(self) -> np.ndarray:
        weights = self._with_origin(np.zeros(self._n))
        return np.sqrt(ops.squared_distances_to(self._rows, weights)[: self._n])

    def products(self) -> np.ndarray:
        return ops.inner_products(self._rows, self._n if self._has_origin else None)[: self._n, : self._n]

    def sum(self, weights: np.ndarray, noise: ops.Noise | None = None, check: bool = False) -> ops.Vector:
        """origin + the sum of weights[i] * (x_i - origin). It assumes finite rows, unless `check`."""
        return ops.weighted_sum(self._rows, self._with_origin(weights), noise=noise, check=check)

    def mix(self, weights: np.ndarray) -> ops.Matrix:
        """`sum` for each row of the (m, n) weights."""
        return ops.mix(self._rows, self._with_origin(weights))

    def _with_origin(self, weights: np.ndarray) -> np.ndarray:
        if not self._has_origin:
            return weights
        return np.concatenate((weights, 1 - weights.sum(-1, keepdims=True)), axis=-1)


def model_products(
    matrix: ops.Matrix, model: ops.Matrix, whole_weights: bool
) -> tuple[np.ndarray, np.ndarray]:
    """The inner products of the clients' whole models, and the norms of their differences from `model`."""
    # Models are nearly parallel, so their products come from the global model and the differences.
    n, rows = matrix.n, matrix.with_rows(model)
    parts = ops.inner_products(rows, n if whole_weights else None)
    ops.refuse_huge_rows(rows, parts.diagonal())
    return parts[:n, :n] + parts[n, :n] + parts[:n, n:] + parts[n, n], np.sqrt(parts.diagonal()[:n])


def distances_to_sum(products: np.ndarray, weights: np.ndarray) -> np.ndarray:
    """|x_i - the sum of weights[j] * x_j| for each i, from the rows' inner products."""
    pull = products @ weights
    return np.sqrt(np.maximum(products.diagonal() - 2 * pull + weights @ pull, 0))


def cosines(products: np.ndarray) -> np.ndarray:
    """The cosine of each pair; 0 with a zero vector."""
    norms = np.sqrt(np.maximum(products.diagonal(), 0))
    norms[norms == 0] = np.inf
    return (products / norms / norms[:, None]).clip(-1, 1)


def usual_norm(norms: np.ndarray) -> float:
    """The upper median, which no minority can raise past an honest client's norm."""
    return float(np.sort(norms)[len(norms) // 2])


def clip_factors(norms: np.ndarray, limit: float) -> np.ndarray:
    """min(1, limit / norm), which is 1 at a norm of 0."""
    return np.divide(limit, norms, out=np.ones_like(norms), where=norms > limit)
