"""The one pass over the updates.

One-sided: a program is one warp. Each lane holds a few columns of a tile of clients, marks the pairs that
have a survivor in a bit mask. These hits are dealt out to all lanes, which reload and store the survivors.
An outlier's hits all arise in one lane, which would otherwise wait on their counters one after another.
Two-sided: a program takes one pair over a range of columns; pairs share the columns through L2.
"""

import triton
import triton.language as tl

from dimkrum.ops.triton.addressing import count_halvings, find_segment, kernel, origin_of, pointer_to
from dimkrum.ops.triton.topk import records as r


@triton.constexpr_function
def _pair_count(size, one_tile):
    return size * (size - 1) // 2 if one_tile else size * size


@triton.jit
def _rows_of(number, SIZE: tl.constexpr, ONE_TILE: tl.constexpr):
    """A tile's pairs by number. One group's go round a circle, which needs no square root to invert."""
    a = number % SIZE
    return a, (a + number // SIZE + 1) % SIZE if ONE_TILE else number // SIZE


@triton.jit
def _clients_of(number, first_row, first_partner, SIZE: tl.constexpr, ONE_TILE: tl.constexpr):
    a, b = _rows_of(number, SIZE, ONE_TILE)
    if ONE_TILE:
        a, b = tl.minimum(a, b), tl.maximum(a, b)
    return first_row + a, first_partner + b


@triton.jit
def _load_rows(table, segments, n, segment, first, columns, held, SIZE: tl.constexpr, STORED: tl.constexpr):
    rows = ()
    for row in tl.static_range(SIZE):
        origin = origin_of(table, segments, n, segment, tl.minimum(first + row, n - 1), STORED)
        rows = rows + (tl.load(origin + columns, mask=held, other=0),)  # noqa: RUF005
    return rows


@triton.jit
def _count_bits(bits):
    """Of uint64s. Triton's interpreter has no `popc`."""
    bits -= bits >> 1 & 0x5555555555555555
    bits = (bits & 0x3333333333333333) + (bits >> 2 & 0x3333333333333333)
    return (((bits + (bits >> 4)) & 0x0F0F0F0F0F0F0F0F) * 0x0101010101010101 >> 56).to(tl.int32)


@triton.jit
def _deal(hits, ends, turn, LANES: tl.constexpr):
    """The lane and the pair of the warp's `turn`-th hit. `ends` is the running count of the lanes' hits."""
    lane = tl.zeros_like(turn)
    for level in tl.static_range(1, count_halvings(LANES) + 1):
        lane += tl.where(tl.gather(ends, lane + (LANES >> level) - 1, 0) <= turn, LANES >> level, 0)
    bits, skipped = tl.gather(hits, lane, 0), tl.gather(ends, lane, 0) - 1 - turn
    for dropped in range(tl.max(skipped)):
        bits &= bits - (dropped < skipped).to(tl.uint64)
    lowest = bits ^ (bits & bits - 1)  # a power of two, so its exponent is its place
    return lane, (lowest.to(tl.float32).to(tl.int32, bitcast=True) >> 23) - 127


@triton.jit
def _keep_survivors(
    a, b, column, end, active, record, keys, capacity, k, VALUES: tl.constexpr, KEY: tl.constexpr
):
    """Store each lane's survivors of its own pair. Returns the lanes that found their limit outdated."""
    low = tl.load(record + r.LOW, mask=active, other=0).to(KEY)
    gaps, found, ties, most = (), tl.zeros_like(active).to(tl.int32), tl.zeros_like(active).to(tl.int32), low
    for v in tl.static_range(VALUES):
        at = column + v * column.shape[0]
        held = active & (at < end)
        gap = r.gap_keys(tl.load(a + at, mask=held, other=0), tl.load(b + at, mask=held, other=0), KEY)
        gaps = gaps + (gap,)  # noqa: RUF005
        found += (gap > low).to(tl.int32)
        ties += (gap == low).to(tl.int32)
        most = tl.maximum(most, gap)
    slot = tl.atomic_add(record + r.BETWEEN, found.to(tl.int64), mask=found > 0, sem="relaxed")
    # K ties prove all that ties can. Looking before adding spares the counter a flood of atomics.
    tied = (ties > 0) & (low > 0)
    enough_ties = tl.load(record + r.AT_LOW, mask=tied, other=0, volatile=True) >= k
    tl.atomic_add(record + r.AT_LOW, ties.to(tl.int64), mask=tied & ~enough_ties, sem="relaxed")
    for v in tl.static_range(VALUES):
        tl.store(keys + slot, gaps[v], mask=(gaps[v] > low) & (slot < capacity))
        slot += (gaps[v] > low).to(tl.int64)
    nonfinite = most >= r.infinity(KEY)
    tl.atomic_max(record + r.NONFINITE, nonfinite.to(tl.int64), mask=nonfinite, sem="relaxed")
    return enough_ties | nonfinite


@kernel
def scan_one_sided(
    table: tl.int64, segments: tl.int32, n: tl.int32, start: tl.int64, stop: tl.int64,
    split: tl.int32, records: tl.int64, candidates: tl.int64, capacity: tl.int32, k: tl.int64,
    STORED: tl.constexpr, KEY: tl.constexpr, SIZE: tl.constexpr, ONE_TILE: tl.constexpr,
    VALUES: tl.constexpr, LANES: tl.constexpr,
):  # fmt: skip
    PAIRS: tl.constexpr = _pair_count(SIZE, ONE_TILE)
    CHUNK: tl.constexpr = VALUES * LANES
    table, groups = pointer_to(table, tl.int64), tl.cdiv(n - split, SIZE)
    if split == 0:
        row_group, partner_group = r.triangle_pair(tl.program_id(0), groups + 1)
    else:
        row_group, partner_group = tl.program_id(0) // groups, tl.program_id(0) % groups + 1
    first_row, first_partner = row_group * SIZE, split + (partner_group - 1) * SIZE
    numbers = tl.arange(0, 64)
    i, j = _clients_of(numbers, first_row, first_partner, SIZE, ONE_TILE)
    exists = (numbers < PAIRS) & (i < j) & (j < n) & ((split == 0) | (i < split))
    tile_records = r.record_of(records, r.pair_index(i, j, n, split), KEY)
    lanes = tl.arange(0, LANES)
    offsets = tl.arange(0, VALUES)[:, None] * LANES + lanes[None, :]

    # Neighbouring chunks go to different programs, since large gaps come in runs.
    column = start.to(tl.int64) + tl.program_id(1).to(tl.int64) * CHUNK
    chunk_end, segment, segment_end = column + CHUNK, tl.zeros((), tl.int32), tl.zeros((), tl.int64)
    while column < stop:
        low = tl.load(tile_records + r.LOW, mask=exists, other=0)
        counts_ties = (low > 0) & (tl.load(tile_records + r.AT_LOW, mask=exists, other=0, volatile=True) < k)
        alive = tl.load(tile_records + r.NONFINITE, mask=exists, other=1, volatile=True) == 0
        all_limits = tl.where(alive, (low - counts_ties.to(tl.int64)).to(KEY), r.top_key(KEY))
        limits = ()
        for number in tl.static_range(PAIRS):
            limits = limits + (tl.sum(tl.where(numbers == number, all_limits, 0)),)  # noqa: RUF005

        outdated = tl.zeros((), tl.int32)
        while (column < stop) & (outdated == 0):
            if column >= segment_end:
                segment = find_segment(table, segments, column)
                segment_end = tl.load(table + segment + 1)
            end = tl.minimum(chunk_end, segment_end)
            held = offsets < (end - column).to(tl.int32)
            rows = _load_rows(table, segments, n, segment, first_row, column + offsets, held, SIZE, STORED)
            partners = rows
            if not ONE_TILE:
                partners = _load_rows(
                    table, segments, n, segment, first_partner, column + offsets, held, SIZE, STORED
                )
            hits = tl.zeros((LANES,), tl.uint64)
            for number in tl.static_range(PAIRS):
                most = tl.max(
                    r.gap_keys(
                        rows[number % SIZE],
                        partners[(number % SIZE + number // SIZE + 1) % SIZE if ONE_TILE else number // SIZE],
                        KEY,
                    ),
                    axis=0,
                )
                hits |= (most > limits[number]).to(tl.uint64) << number

            stale, counts = tl.zeros((LANES,), tl.int1), _count_bits(hits)
            total, ends = tl.sum(counts), tl.cumsum(counts)
            for first in range(0, total, LANES):
                active = first + lanes < total
                lane, hit = _deal(hits, ends, tl.minimum(first + lanes, total - 1), LANES)
                own, partner = _clients_of(hit, first_row, first_partner, SIZE, ONE_TILE)
                a = origin_of(table, segments, n, segment, own, STORED)
                b = origin_of(table, segments, n, segment, partner, STORED)
                index = r.pair_index(own, partner, n, split)
                record, keys = r.record_of(records, index, KEY), r.keys_of(candidates, index, capacity, KEY)
                stale |= _keep_survivors(
                    a, b, column + lane, end, active, record, keys, capacity, k, VALUES, KEY
                )
            outdated = tl.max(stale.to(tl.int32))

            column = end
            if end == chunk_end:
                chunk_end += tl.num_programs(1).to(tl.int64) * CHUNK
                column = chunk_end - CHUNK


@kernel
def scan_two_sided(
    table: tl.int64, segments: tl.int32, n: tl.int32, start: tl.int64, stop: tl.int64,
    split: tl.int32, records: tl.int64, candidates: tl.int64, capacity: tl.int32, pairs: tl.int32,
    STORED: tl.constexpr, KEY: tl.constexpr, BLOCK: tl.constexpr, RANGE: tl.constexpr,
):  # fmt: skip
    table, index = pointer_to(table, tl.int64), tl.program_id(0) % pairs
    i, j = r.pair_at(index, n, split)
    record, keys = r.record_of(records, index, KEY), r.keys_of(candidates, index, capacity, KEY)
    low, high = tl.load(record + r.LOW).to(KEY), tl.load(record + r.HIGH).to(KEY)
    column = start.to(tl.int64) + (tl.program_id(0) // pairs).to(tl.int64) * RANGE
    last, segment = tl.minimum(column + RANGE, stop), find_segment(table, segments, column)
    # Four 16-bit counts in one word take one reduction: above, at high, at low, and not finite.
    counts, lanes = tl.zeros((BLOCK,), tl.int64), tl.arange(0, BLOCK)
    tl.static_assert(RANGE < 1 << 15)
    while column < last:
        segment_end = tl.load(table + segment + 1)
        count = tl.minimum(tl.minimum(last, segment_end) - column, BLOCK).to(tl.int32)
        a = tl.load(
            origin_of(table, segments, n, segment, i, STORED) + column + lanes, lanes < count, other=0
        )
        b = tl.load(
            origin_of(table, segments, n, segment, j, STORED) + column + lanes, lanes < count, other=0
        )
        gaps = tl.where(lanes < count, r.gap_keys(a, b, KEY), -1)
        finite = gaps < r.infinity(KEY)
        r.add_exactly(record, gaps, (gaps > high) & finite, KEY)
        kind = tl.where(finite, tl.where(gaps > high, 0, tl.where(gaps == high, 16, 32)), 48)
        counts += ((gaps >= high) | (gaps == low)).to(tl.int64) << kind
        between = ((low < gaps) & (gaps < high)).to(tl.int32)
        found = tl.sum(between)
        if found > 0:
            slot = (
                tl.atomic_add(record + r.BETWEEN, found.to(tl.int64), sem="relaxed") + tl.cumsum(between) - 1
            )
            tl.store(keys + slot, gaps, mask=(between != 0) & (slot < capacity))
        column += count
        segment += (column == segment_end).to(tl.int32)
    total = tl.sum(counts)
    tl.atomic_add(record + r.ABOVE, total & 0xFFFF, sem="relaxed")
    tl.atomic_add(record + r.AT_HIGH, total >> 16 & 0xFFFF, sem="relaxed")
    tl.atomic_add(record + r.AT_LOW, total >> 32 & 0xFFFF, sem="relaxed")
    tl.atomic_add(record + r.NONFINITE, total >> 48, sem="relaxed")
