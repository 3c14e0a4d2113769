"""Calls the kernels of csrc/columns/cpu."""

from types import ModuleType
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from dimkrum.ops import native
from dimkrum.ops.block import Block
from dimkrum.ops.columns.arguments import (
    BlockNoise,
    Brackets,
    Cutoffs,
    Noise,
    Output,
    PairTerm,
    Terms,
    Vote,
    Window,
)
from dimkrum.ops.matrix import Matrix


class Limits(NamedTuple):
    """`Limits` in csrc/columns/columns.h."""

    num_threads: int
    scratch_bytes: int


def weighted_sums(
    matrix: Matrix, block: Block, terms: Terms, noise: Noise | None, out: Tensor, alarm: np.ndarray | None
) -> None:
    own = BlockNoise.of(noise, matrix, block)
    _report(_kernels().weighted_sums(block, _limits(matrix), terms, own, Output.of(out)), alarm)


def dense_sums(
    matrix: Matrix, block: Block, weights: np.ndarray, out: Tensor, alarm: np.ndarray | None
) -> None:
    _report(_kernels().dense_sums(block, _limits(matrix), weights, len(weights), Output.of(out)), alarm)


def distances_to_sum(matrix: Matrix, block: Block, terms: Terms) -> Tensor:
    sums = np.empty(block.num_clients)
    _kernels().distances_to_sum(block, _limits(matrix), terms, sums)
    return torch.from_numpy(sums)


def pair_sums(matrix: Matrix, block: Block, work: torch.dtype, term: PairTerm, origin: int | None) -> Tensor:
    sums = np.empty((block.num_clients, block.num_clients))
    wide, origin = work == torch.float64, -1 if origin is None else origin
    _kernels().pair_sums(block, _limits(matrix), wide, int(term), origin, sums)
    return torch.from_numpy(sums)


def products_with(matrix: Matrix, block: Block, direction: int, origin: int | None) -> Tensor:
    sums = np.empty((2, block.num_clients))
    _kernels().products_with(block, _limits(matrix), direction, -1 if origin is None else origin, sums)
    return torch.from_numpy(sums)


def take_columns(matrix: Matrix, block: Block, columns: np.ndarray) -> Tensor:
    values = np.empty((block.num_clients, len(columns)))
    _kernels().take_columns(block, _limits(matrix), columns, len(columns), values)
    return torch.from_numpy(values)


def raise_peaks(matrix: Matrix, block: Block, run_length: int, peaks: Tensor) -> None:
    _kernels().raise_peaks(block, _limits(matrix), run_length, peaks.shape[1], peaks)


def voted_mean(matrix: Matrix, block: Block, vote: Vote, out: Tensor, alarm: np.ndarray | None) -> None:
    _report(_kernels().voted_mean(block, _limits(matrix), vote, Output.of(out)), alarm)


def tally_signs(
    matrix: Matrix,
    block: Block,
    has_origin: bool,
    brackets: Brackets,
    counts: Tensor,
    alarm: np.ndarray | None,
) -> None:
    wide = matrix.work_dtype == torch.float64
    _report(_kernels().tally_signs(block, _limits(matrix), wide, has_origin, brackets, counts.numpy()), alarm)


def window_mean(matrix: Matrix, block: Block, window: Window, out: Tensor, alarm: np.ndarray | None) -> None:
    ranks = Window(-1, window.length) if window.first is None else window
    _report(_kernels().window_mean(block, _limits(matrix), ranks, Output.of(out)), alarm)


def residual_confidence(matrix: Matrix, block: Block, cutoffs: Cutoffs) -> Tensor:
    sums = np.empty(block.num_clients)
    _kernels().residual_confidence(block, _limits(matrix), cutoffs, sums)
    return torch.from_numpy(sums)


def corrected_sum(
    matrix: Matrix, block: Block, weights: np.ndarray, cutoffs: Cutoffs, out: Tensor, alarm: np.ndarray | None
) -> None:
    _report(_kernels().corrected_sum(block, _limits(matrix), weights, cutoffs, Output.of(out)), alarm)


def _kernels() -> ModuleType:
    return native.cpu_kernels("columns")


def _limits(matrix: Matrix) -> Limits:
    return Limits(torch.get_num_threads(), matrix.scratch_bytes)


def _report(finite: bool, alarm: np.ndarray | None) -> None:
    if not finite and alarm is not None:
        alarm.fill(1)
