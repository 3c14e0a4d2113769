"""Calls the kernels of csrc/columns. Each tuple of ints is one struct of columns.h."""

from types import ModuleType

import numpy as np
import torch
from torch import Tensor

from dimkrum.ops import native
from dimkrum.ops.block import Block
from dimkrum.ops.columns.arguments import Cutoffs, Noise, Terms, Window, float_bits
from dimkrum.ops.layout import FLOAT_DTYPES
from dimkrum.ops.matrix import Matrix

Words = tuple[int, ...]


def weighted_sums(
    matrix: Matrix, block: Block, terms: Terms, noise: Noise | None, out: Tensor, alarm: Tensor | None
) -> None:
    table, noise_words = terms.table(), (0, 0, 0, 0)
    if noise is not None:
        reaches = noise.reaches(matrix, block) if noise.exempt else None
        address = 0 if reaches is None else reaches.ctypes.data
        noise_words = float_bits(noise.scale), noise.seed, int(noise.adaptive), address
    sums = _terms(terms, table)
    _report(_kernels().weighted_sums(block.words, _limits(matrix), sums, noise_words, _output(out)), alarm)


def dense_sums(matrix: Matrix, block: Block, weights: np.ndarray, out: Tensor, alarm: Tensor | None) -> None:
    factors = (weights.ctypes.data,)
    _report(_kernels().dense_sums(block.words, _limits(matrix), factors, len(weights), _output(out)), alarm)


def distances_to_sum(matrix: Matrix, block: Block, terms: Terms) -> Tensor:
    table, sums = terms.table(), torch.empty(block.n, dtype=torch.float64, device=block.device)
    _kernels().distances_to_sum(block.words, _limits(matrix), _terms(terms, table), (sums.data_ptr(),))
    return sums


def pair_sums(matrix: Matrix, block: Block, work: torch.dtype, products: bool, origin: int | None) -> Tensor:
    sums = torch.empty(block.n, block.n, dtype=torch.float64, device=block.device)
    wide, origin = work == torch.float64, -1 if origin is None else origin
    _kernels().pair_sums(block.words, _limits(matrix), wide, products, origin, (sums.data_ptr(),))
    return sums


def window_mean(matrix: Matrix, block: Block, window: Window, out: Tensor, alarm: Tensor | None) -> None:
    words = -1 if window.first is None else window.first, window.length
    _report(_kernels().window_mean(block.words, _limits(matrix), words, _output(out)), alarm)


def residual_confidence(matrix: Matrix, block: Block, cutoffs: Cutoffs) -> Tensor:
    sums, words = (
        torch.empty(block.n, dtype=torch.float64, device=block.device),
        tuple(map(float_bits, cutoffs)),
    )
    _kernels().residual_confidence(block.words, _limits(matrix), words, (sums.data_ptr(),))
    return sums


def corrected_sum(
    matrix: Matrix, block: Block, weights: np.ndarray, cutoffs: Cutoffs, out: Tensor, alarm: Tensor | None
) -> None:
    factors, words = (weights.ctypes.data,), tuple(map(float_bits, cutoffs))
    _report(_kernels().corrected_sum(block.words, _limits(matrix), factors, words, _output(out)), alarm)


def _kernels() -> ModuleType:
    return native.cpu_kernels("columns")


def _limits(matrix: Matrix) -> Words:
    return torch.get_num_threads(), matrix.scratch_bytes


def _output(out: Tensor) -> Words:
    return out.data_ptr(), FLOAT_DTYPES.index(out.dtype), out.stride(0)


def _terms(terms: Terms, table: np.ndarray) -> Words:
    bounds = table.ctypes.data
    rows = bounds + 8 * len(terms.bounds)
    return len(terms.bounds) - 1, bounds, rows, rows + 8 * len(terms.rows)


def _report(finite: bool, alarm: Tensor | None) -> None:
    if not finite and alarm is not None:
        alarm.fill_(1)
