"""An exact radix select, for the rare pair whose sampled bracket failed."""

import torch

from dimkrum.ops.matrix import Matrix

DIGIT_BITS = 11
BYTES_PER_COLUMN = 64  # two values and the temporaries made from them


def kth_largest_key(pair: Matrix, k: int) -> int:
    """The bits of the `k`-th largest gap between two finite rows. Each digit takes one pass."""
    key_dtype = torch.int64 if pair.work_dtype == torch.float64 else torch.int32
    width = pair.scratch_bytes // BYTES_PER_COLUMN
    prefix, unknown_bits = 0, 8 * key_dtype.itemsize - 1
    while unknown_bits:
        shift = max(unknown_bits - DIGIT_BITS, 0)
        digits = 1 << unknown_bits - shift
        counts = torch.zeros(digits, dtype=torch.int64, device=pair.device)
        for start in range(0, pair.d, width):
            first, second = pair.dense(start, start + width)
            keys = first.sub_(second).abs_().view(key_dtype)
            matching = keys[keys >> unknown_bits == prefix]
            counts += torch.bincount(matching >> shift & digits - 1, minlength=digits)
        from_top = pair.shards.sum(counts).flip(0).cumsum(0)
        passed = int((from_top < k).sum())
        k -= int(from_top[passed - 1]) if passed else 0
        prefix, unknown_bits = prefix * digits + digits - 1 - passed, shift
    return prefix
