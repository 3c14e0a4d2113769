"""The kernels in plain float64 PyTorch. They define the results."""

import math
from collections.abc import Callable, Iterator

import numpy as np
import torch
from torch import Tensor

from dimkrum.ops.block import Block
from dimkrum.ops.columns.arguments import Brackets, Cutoffs, Noise, PairTerm, Terms, Vote, Window
from dimkrum.ops.matrix import Matrix

_COPIES = 16  # float64 temporaries of a piece's size that a kernel may hold at once
_WORD = 2**32 - 1
_PAIR_TERMS: dict[PairTerm, Callable[[Tensor, Tensor], Tensor]] = {
    PairTerm.SQUARED_GAP: lambda a, b: (a - b).square(),
    PairTerm.PRODUCT: torch.mul,
    PairTerm.GAP: lambda a, b: (a - b).abs(),
}


def weighted_sums(
    matrix: Matrix, block: Block, terms: Terms, noise: Noise | None, out: Tensor, alarm: np.ndarray | None
) -> None:
    for place, values in _pieces(matrix, block):
        sums = _sums(values, terms)
        if noise is not None:
            columns = np.arange(place.start, place.stop) + block.start
            noisy = noise.reaches(matrix, block)[np.searchsorted(block.starts, columns, side="right") - 1]
            spread = values[terms.rows].std(0) if noise.adaptive else 1.0
            draws = torch.from_numpy(standard_normal(noise.seed, columns)).to(values)
            sums = torch.where(
                torch.from_numpy(noisy).to(out.device), sums + noise.scale * spread * draws, sums
            )
        _store(sums, torch.atleast_2d(out)[:, place], sums, alarm)


def dense_sums(
    matrix: Matrix, block: Block, weights: np.ndarray, out: Tensor, alarm: np.ndarray | None
) -> None:
    weighted_sums(matrix, block, Terms.of(weights, matrix.n, several=True), None, out, alarm)


def distances_to_sum(matrix: Matrix, block: Block, terms: Terms) -> Tensor:
    total = torch.zeros(matrix.n, dtype=torch.float64, device=block.device)
    for _, values in _pieces(matrix, block):
        total += (values - _sums(values, terms)).square().sum(1)
    return total


def pair_sums(matrix: Matrix, block: Block, work: torch.dtype, term: PairTerm, origin: int | None) -> Tensor:
    """Tuned kernels may multiply in `work`."""
    total = torch.zeros(matrix.n, matrix.n, dtype=torch.float64, device=block.device)
    for _, values in _pieces(matrix, block):
        if origin is not None:
            others = torch.arange(matrix.n, device=block.device)[:, None] != origin
            values = torch.where(others, values - values[origin], values)
        for sums, row in zip(total, values, strict=True):
            sums += _PAIR_TERMS[term](values, row).sum(1)
    return total


def products_with(matrix: Matrix, block: Block, direction: int, origin: int | None) -> Tensor:
    total = torch.zeros(2, matrix.n, dtype=torch.float64, device=block.device)
    for _, values in _pieces(matrix, block):
        if origin is not None:
            moved = [row for row in range(matrix.n) if row not in (direction, origin)]
            values[moved] -= values[origin]
        total += torch.stack((values.square().sum(1), (values * values[direction]).sum(1)))
    return total


def take_columns(matrix: Matrix, block: Block, columns: np.ndarray) -> Tensor:
    places, taken = torch.from_numpy(columns - block.start).to(block.device), []
    for place, values in _pieces(matrix, block):
        taken.append(values[:, places[(place.start <= places) & (places < place.stop)] - place.start])
    return torch.cat(taken, 1)


def raise_peaks(matrix: Matrix, block: Block, run_length: int, peaks: Tensor) -> None:
    for place, values in _pieces(matrix, block):
        runs = (torch.arange(place.start, place.stop, device=peaks.device) + block.start) // run_length
        gaps = (values[:-1] - values[-1]).abs()
        peaks.scatter_reduce_(1, runs.expand_as(gaps), gaps, "amax")


def voted_mean(matrix: Matrix, block: Block, vote: Vote, out: Tensor, alarm: np.ndarray | None) -> None:
    for place, values in _pieces(matrix, block):
        voters, origin = _voters(values, vote.has_origin)
        kept = voters.sort(0).values[vote.trim : len(voters) - vote.trim]
        mean = (kept / len(kept)).sum(0)
        stands = (voters - origin).sign().sum(0).abs() >= vote.margin
        _store(
            mean.where(stands, origin + (origin - mean) if vote.reverses else origin),
            out[place],
            values,
            alarm,
        )


def tally_signs(
    matrix: Matrix,
    block: Block,
    has_origin: bool,
    brackets: Brackets,
    counts: Tensor,
    alarm: np.ndarray | None,
) -> None:
    low, high, shift = (torch.from_numpy(own).to(block.device)[:, None] for own in brackets[:3])
    for _, values in _pieces(matrix, block):
        _check(values, alarm)
        voters, origin = _voters(values.to(matrix.work_dtype), has_origin)
        offsets = voters - origin
        agrees = offsets.sign() == offsets.sign().sum(0).sign()
        keys = offsets.abs().view(torch.int64 if offsets.itemsize == 8 else torch.int32).long()
        bins = torch.where(
            keys < low, 0, torch.where(keys > high, brackets.num_bins + 1, 1 + (keys - low >> shift))
        )
        counts.flatten(1).scatter_add_(1, 2 * bins + agrees, torch.ones_like(bins))


def window_mean(matrix: Matrix, block: Block, window: Window, out: Tensor, alarm: np.ndarray | None) -> None:
    for place, values in _pieces(matrix, block):
        ordered = values.sort(0).values
        if window.first is None:
            nearest = (ordered / 2 - _median(ordered) / 2).abs().argsort(dim=0, stable=True)
            kept = ordered.gather(0, nearest[: window.length])
        else:
            kept = ordered[window.first : window.first + window.length]
        _store((kept / window.length).sum(0), out[place], values, alarm)


def residual_confidence(matrix: Matrix, block: Block, cutoffs: Cutoffs) -> Tensor:
    total = torch.zeros(matrix.n, dtype=torch.float64, device=block.device)
    for _, values in _pieces(matrix, block):
        confidence, _ = _fit_lines(values, cutoffs)
        total += torch.where(values.isfinite(), confidence * confidence.std(0), torch.nan).sum(1)
    return total


def corrected_sum(
    matrix: Matrix, block: Block, weights: np.ndarray, cutoffs: Cutoffs, out: Tensor, alarm: np.ndarray | None
) -> None:
    for place, values in _pieces(matrix, block):
        confidence, fit = _fit_lines(values, cutoffs)
        corrected = torch.where(confidence < cutoffs.confidence, fit, values)
        _store((values.new_tensor(weights)[:, None] * corrected).sum(0), out[place], values, alarm)


def philox(counter: tuple[np.ndarray, ...], key: int) -> tuple[np.ndarray, ...]:
    """Philox4x32-10 (Salmon et al., 2011). Each of the four 32-bit words is held in a uint64."""
    a, b, c, d = counter
    low, high = key & _WORD, key >> 32
    for _ in range(10):
        first, second = a * 0xD2511F53, c * 0xCD9E8D57
        a, b, c, d = (second >> 32) ^ b ^ low, second & _WORD, (first >> 32) ^ d ^ high, first & _WORD
        low, high = (low + 0x9E3779B9) & _WORD, (high + 0xBB67AE85) & _WORD
    return a, b, c, d


def standard_normal(seed: int, columns: np.ndarray) -> np.ndarray:
    """Each column's draw, by Box-Muller. A counter's four draws lie 32 columns apart, which suits SIMD."""
    counter, draw = (columns // 128 * 32 + columns % 32).astype(np.uint64), columns // 32 % 4
    zero = np.zeros_like(counter)
    a, b, c, d = philox((counter & _WORD, counter >> 32, zero, zero), seed)
    uniform = ((np.where(draw < 2, a, c) >> 1) | 1).astype(np.float32).astype(np.float64) / 2**31
    turns = np.where(draw < 2, b, d) / 2**32 - draw % 2 / 4
    return np.sqrt(-2 * np.log(uniform)) * np.cos(2 * np.pi * turns)


def _pieces(matrix: Matrix, block: Block) -> Iterator[tuple[slice, Tensor]]:
    """The block's values in float64, a few columns at a time, each piece with its place in the block."""
    width, first = block.stop - block.start, block.start - matrix.first_column
    step = max(matrix.scratch_bytes // (8 * _COPIES * matrix.n), 1)
    for start in range(0, width, step):
        stop = min(start + step, width)
        yield slice(start, stop), matrix.dense(first + start, first + stop).double()


def _voters(values: Tensor, has_origin: bool) -> tuple[Tensor, Tensor]:
    return (values[:-1], values[-1]) if has_origin else (values, torch.zeros_like(values[0]))


def _check(values: Tensor, alarm: np.ndarray | None) -> None:
    if alarm is not None and not values.isfinite().all():
        alarm.fill(1)


def _store(result: Tensor, out: Tensor, checked: Tensor, alarm: np.ndarray | None) -> None:
    _check(checked, alarm)
    largest = torch.finfo(out.dtype).max
    out.copy_(result.clamp(-largest, largest))


def _sums(values: Tensor, terms: Terms) -> Tensor:
    sums = values.new_zeros(len(terms.bounds) - 1, values.shape[1])
    for total, start, stop in zip(sums, terms.bounds, terms.bounds[1:], strict=False):
        for row, weight in zip(terms.rows[start:stop], terms.weights[start:stop], strict=True):
            total += weight * values[row]
    return sums


def _median(values: Tensor) -> Tensor:
    ordered = values.sort(0).values
    return ordered[(len(values) - 1) // 2] / 2 + ordered[len(values) // 2] / 2


def _fit_lines(values: Tensor, cutoffs: Cutoffs) -> tuple[Tensor, Tensor]:
    """The confidence in each value, and its fit."""
    n = len(values)
    ordered, order = values.sort(dim=0, stable=True)
    ranks = torch.arange(n).to(values)[:, None]
    slopes = [_median(((ordered - ordered[i]) / (ranks - i))[ranks[:, 0] != i]) for i in range(n)]
    offsets = order.argsort(0).double() - (n - 1) / 2
    fit = _median(values) + _median(torch.stack(slopes)) * offsets
    residuals = (values - fit).abs()
    scale = 1.4826 * (1 + 5 / (n - 1)) * _median(residuals.sort(0).values[1:]) + 1e-7
    leverage = 1 / n + 12 * offsets**2 / (n * (n * n - 1))
    allowed = cutoffs.residual * math.sqrt(2 / n) * (1 - leverage).sqrt() * scale
    return torch.where(residuals <= allowed, 1.0, allowed / residuals), fit
