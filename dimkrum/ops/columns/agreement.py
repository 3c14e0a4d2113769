"""How often each row's largest values have the sign of their column's majority.

No row is sorted. A sample brackets each row's k-th largest magnitude, and each pass narrows the bracket to
one of its bins, until the rest can no longer change the answer. That usually takes two passes. A sample that
misleads costs more of them, and changes no bit.
"""

import math

import numpy as np
import torch

from dimkrum.ops.columns.arguments import Brackets
from dimkrum.ops.columns.passes import alarmed, kernels_for
from dimkrum.ops.columns.samples import sample_width, take_columns
from dimkrum.ops.matrix import Matrix

FEWEST_BINS, MOST_BINS = 8, 2048  # two passes then cover a sampled bracket of float32 keys
BYTES_PER_BIN = 128  # of one row: the tally, the threads' copies and the arrays made from it
FEWEST_SAMPLES, MOST_SAMPLES = 256, 8192  # a bracket of the latter holds about 4% of a row
COLUMNS_PER_SAMPLE = 64  # and for each bin, so that a small model pays for neither
SAMPLE_SIGMAS = 4
_GOLDEN = (math.sqrt(5) - 1) / 2


def sign_agreement(
    matrix: Matrix, k: int, origin: Matrix | None = None, *, backend: str = "auto"
) -> np.ndarray:
    """(n,): the share of each row's `k` largest magnitudes whose sign is that of the column's sum of signs.

    `origin`, a matrix of one row, is first subtracted in the matrix's `work_dtype`. Zero is its own sign.
    Magnitudes that tie for the last places share them equally, so the order of the columns does not matter.
    """
    if not 1 <= k <= matrix.total_d:
        raise ValueError(f"k must be from 1 to d = {matrix.total_d}; got {k}")
    n, rows = matrix.n, matrix if origin is None else matrix.with_rows(origin)
    kernels, everyone = kernels_for(backend, matrix.device), np.arange(n)
    most = min(matrix.scratch_bytes // (BYTES_PER_BIN * n), matrix.total_d // COLUMNS_PER_SAMPLE, MOST_BINS)
    num_bins = 1 << max(most, FEWEST_BINS).bit_length() - 1
    low, high = _sampled_brackets(rows, n, k, backend)
    while True:
        shift = np.array([(span // num_bins).bit_length() for span in (high - low).tolist()])
        brackets = Brackets(low, high, shift, num_bins)
        counts = brackets.empty_tally(matrix.device)
        with alarmed(rows, backend) as alarm:
            for block in rows.blocks():
                kernels.tally_signs(rows, block, origin is not None, brackets, counts, alarm)
        from_top = matrix.shards.sum(counts).cpu().numpy()[:, ::-1]
        agreeing = from_top[..., 1]
        sizes = from_top[..., 0] + agreeing
        reached = sizes.cumsum(1)
        edge = (reached < k).sum(1)  # where the k-th largest is
        size, hits = sizes[everyone, edge], agreeing[everyone, edge]
        places = k - (reached[everyone, edge] - size)  # that are left for its bin
        low, high = _narrowed(brackets, num_bins - edge, _largest_key(matrix))
        if ((low == high) | (places == size) | (hits == 0) | (hits == size)).all():
            surely = agreeing.cumsum(1)[everyone, edge] - hits
            return (surely + np.where(places == size, hits, places * (hits / size))) / k  # type: ignore[no-any-return]


def _sampled_brackets(rows: Matrix, n: int, k: int, backend: str) -> tuple[np.ndarray, np.ndarray]:
    """The lowest and the highest key that each row's k-th largest is likely to be."""
    d = rows.total_d
    count = min(max(d // COLUMNS_PER_SAMPLE, FEWEST_SAMPLES), MOST_SAMPLES, sample_width(rows), d)
    steps = np.arange(count)
    # One from each of `count` equal runs, at places that follow no tensor's rows.
    columns = np.minimum((steps + steps * _GOLDEN % 1) * (d / count), d - 1)
    values, wide = take_columns(rows, columns, backend=backend), rows.work_dtype == torch.float64
    with np.errstate(all="ignore"):  # the pass will report what is not finite
        values = np.abs(
            values[:n] - values[n] if rows.n > n else values, dtype=np.float64 if wide else np.float32
        )
    keys = np.sort(values.view(np.int64 if wide else np.int32))
    middle, spread = count * (1 - k / d), SAMPLE_SIGMAS * math.sqrt(count * k / d * (1 - k / d)) + 1
    ranks = np.clip([int(middle - spread), int(middle + spread)], 0, count - 1)
    # Zeros stay below the bracket, where they are counted faster: a table of words holds little else.
    low, high = np.ascontiguousarray(keys[:, ranks].T, np.int64).clip(1, _largest_key(rows))
    return low, high


def _narrowed(brackets: Brackets, bins: np.ndarray, largest_key: int) -> tuple[np.ndarray, np.ndarray]:
    """The first and last key of one bin of each row. Bin -1 is all below, and `num_bins` all above."""
    low, high, shift, num_bins = brackets
    below, above = bins < 0, bins == num_bins
    first = low + (np.where(below | above, 0, bins) << shift)
    last = first + np.minimum((1 << shift) - 1, high - first)
    return np.select([below, above], [0, high + 1], first), np.select(
        [below, above], [low - 1, largest_key], last
    )


def _largest_key(matrix: Matrix) -> int:
    """That of infinity, since a difference may overflow."""
    return 0x7FF << 52 if matrix.work_dtype == torch.float64 else 0xFF << 23
