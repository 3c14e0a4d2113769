"""What the kernels of every back end are told."""

from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple, Self

import numpy as np
import torch
from torch import Tensor

from dimkrum.ops.block import Block
from dimkrum.ops.matrix import Matrix

RUN_UNIT = 256  # columns; a run of `raise_peaks` is a multiple, so that no tile lies in two


class Noise(NamedTuple):
    """Gaussian noise for each column, a function of `seed` and the column's place in the whole model alone.

    Attributes:
        scale: The standard deviation; if `adaptive`, its ratio to the sample standard deviation of the rows.
        seed: From 0 to 2**64 - 1. Equal seeds give equal draws, so each round needs its own.
        exempt: Positions, in a client's list, of the tensors that get no noise.
    """

    scale: float
    seed: int
    adaptive: bool = True
    exempt: Sequence[int] = ()

    def reaches(self, matrix: Matrix, block: Block) -> np.ndarray:
        """For each segment of `block`, whether it gets noise."""
        part = next(part for part in matrix.layout.parts if part.dtype == block.dtype)
        noisy = np.ones(len(matrix.layout.lengths), bool)
        noisy[list(self.exempt)] = False
        places = np.searchsorted(part.starts, block.starts[:-1] - matrix.first_column, side="right") - 1
        return noisy[part.tensors[places]]


class BlockNoise(NamedTuple):
    """`Noise` in csrc/columns/columns.h."""

    scale: float
    seed: int
    adaptive: bool
    reaches: np.ndarray | None  # int64

    @classmethod
    def of(cls, noise: Noise | None, matrix: Matrix, block: Block) -> "BlockNoise":
        if noise is None:
            return _SILENCE
        reaches = noise.reaches(matrix, block).astype(np.int64) if noise.exempt else None
        return cls(noise.scale, noise.seed, bool(noise.adaptive), reaches)


_SILENCE = BlockNoise(0.0, 0, False, None)


class Output(NamedTuple):
    """`Output` in csrc/columns/columns.h."""

    values: Tensor
    dtype: torch.dtype
    stride: int

    @classmethod
    def of(cls, out: Tensor) -> Self:
        return cls(out, out.dtype, out.stride()[0])


class Terms(NamedTuple):
    """Weighted sums of rows. Sum s has the terms from `bounds[s]` to `bounds[s + 1]`, none with weight 0."""

    bounds: np.ndarray  # int64
    rows: np.ndarray  # int64
    weights: np.ndarray  # float64

    @classmethod
    def of(cls, weights: np.ndarray, n: int, several: bool = False) -> Self:
        """From the weights of one sum, (n,), or of `several`, (sums, n)."""
        if weights.ndim != 1 + several or weights.shape[-1] != n or not np.isfinite(weights).all():
            raise ValueError(f"weights must be finite, one for each of the {n} rows; got {weights}")
        if not several:
            (rows,) = weights.nonzero()
            return cls(np.array((0, len(rows))), rows, weights[rows])
        sums, rows = weights.nonzero()  # strided
        return cls(np.searchsorted(sums, np.arange(len(weights) + 1)), rows.copy(), weights[sums, rows])

    @property
    def num_sums(self) -> int:
        return len(self.bounds) - 1

    def table(self, *more: np.ndarray) -> np.ndarray:
        """Bounds, rows, the weights' bits and `more`, as one int64 array, which a GPU gets in one copy."""
        return np.concatenate((self.bounds, self.rows, self.weights.view(np.int64), *more))


class Window(NamedTuple):
    """`length` neighbours in a sorted column: from rank `first`, or, for None, nearest the median."""

    first: int | None
    length: int


class PairTerm(IntEnum):
    """What is summed over the columns of two rows. It is `PairTerm` in csrc/columns/columns.h."""

    SQUARED_GAP = 0
    PRODUCT = 1
    GAP = 2


class Vote(NamedTuple):
    """A column's trimmed mean stands if the signs sum to at least `margin`, either way."""

    margin: int
    trim: int
    reverses: bool  # whether it is otherwise mirrored in the origin, or replaced by the origin
    has_origin: bool  # whether the origin is the last row, which does not vote, or zero


class Brackets(NamedTuple):
    """For each row, `num_bins` bins of 2**`shift` keys each, which cover the keys from `low` to `high`.

    A key is the bits of a magnitude in the matrix's `work_dtype`. A tally is (rows, `num_bins` + 2, 2): the
    keys below, in each bin, and above, by whether their sign differs from the majority's or agrees.
    """

    low: np.ndarray  # int64, as are the next two
    high: np.ndarray
    shift: np.ndarray
    num_bins: int

    def empty_tally(self, device: torch.device) -> Tensor:
        return torch.zeros(len(self.low), self.num_bins + 2, 2, dtype=torch.int64, device=device)


class Cutoffs(NamedTuple):
    """ResidualBase's lambda and delta."""

    residual: float  # a standardised residual above this, times sqrt(2 / n), loses confidence
    confidence: float  # a value with less confidence is replaced by its fit
