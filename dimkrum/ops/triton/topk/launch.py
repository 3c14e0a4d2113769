"""Grids and block sizes for the Triton stages."""

from functools import cache

import torch
import triton.language as tl

from dimkrum.ops.topk.job import Job, Output
from dimkrum.ops.topk.plan import Plan
from dimkrum.ops.triton.addressing import STORED_TYPES
from dimkrum.ops.triton.topk.scanning import scan_one_sided, scan_two_sided
from dimkrum.ops.triton.topk.selection import bracket_pairs, sample_strata, select_pairs

Words = tuple[int, ...]
FEW_KEYS = 2048  # pairs with no more get one warp, so that many run at once
SAMPLE_BLOCK, RANGE_COLUMNS = 256, 16384
PROGRAMS_PER_MULTIPROCESSOR = 64


def sample(block: Words, words: Words, context: Words) -> None:
    (table, segments, n, dtype, start, stop), (job, plan) = block, _unpack(words)
    first, last = start // plan.stride, plan.samples if stop == plan.d else -(-stop // plan.stride)
    with torch.cuda.device(context[1]):
        sample_strata[-(-(last - first) // SAMPLE_BLOCK), n](
            table, segments, n, start, stop, job.sample, job.seed, plan.d, plan.samples, plan.stride,
            plan.groups, first, last, STORED_TYPES[dtype], _key_type(plan), SAMPLE_BLOCK, num_warps=8,
        )  # fmt: skip


def bracket(words: Words, context: Words) -> None:
    job, plan = _unpack(words)
    block, warps = _pair_block(plan.samples)
    with torch.cuda.device(context[1]):
        bracket_pairs[job.pairs,](
            job.clients, job.split, job.sample, job.records, job.candidates, plan.capacity,
            plan.samples, plan.groups, plan.low_rank, plan.high_rank, _key_type(plan), block, num_warps=warps,
        )  # fmt: skip


def scan(block: Words, words: Words, context: Words) -> None:
    (table, segments, n, dtype, start, stop), (job, plan) = block, _unpack(words)
    arguments = table, segments, n, start, stop, job.split, job.records, job.candidates, plan.capacity
    types, device = (STORED_TYPES[dtype], _key_type(plan)), context[1]
    with torch.cuda.device(device):
        if plan.high_rank:
            programs = job.pairs * -(-(stop - start) // RANGE_COLUMNS)
            scan_two_sided[programs,](*arguments, job.pairs, *types, 2048, RANGE_COLUMNS, num_warps=4)
            return
        one_tile = not job.split and n <= 10
        size = (4 if n <= 4 else 10) if one_tile else 8
        groups = -(-(n - job.split) // size)
        tiles = -(-job.split // size) * groups if job.split else groups * (groups + 1) // 2
        # The interpreter's time goes by operations, not by their width.
        values, lanes, programs = (
            (2 if plan.wide else 4),
            *((32, _programs(device)) if device >= 0 else (1024, 2)),
        )
        shares = min(-(-programs // tiles), -(-(stop - start) // (values * lanes)))
        scan_one_sided[tiles, shares](*arguments, plan.k, *types, size, one_tile, values, lanes, num_warps=1)


def select(words: Words, output: Output, context: Words) -> None:
    job, plan = _unpack(words)
    block, warps = _pair_block(plan.capacity)
    with torch.cuda.device(context[1]):
        select_pairs[job.pairs,](
            job.clients, job.split, job.records, job.candidates, plan.capacity, plan.k, *output,
            _key_type(plan), block, num_warps=warps,
        )  # fmt: skip


def _unpack(words: Words) -> tuple[Job, Plan]:
    return Job._make(words[: len(Job._fields)]), Plan._make(words[len(Job._fields) :])


def _key_type(plan: Plan) -> tl.dtype:
    return tl.int64 if plan.wide else tl.int32


def _pair_block(keys: int) -> tuple[int, int]:
    return (256, 1) if keys <= FEW_KEYS else (8192, 16)


@cache
def _programs(device: int) -> int:
    return torch.cuda.get_device_properties(device).multi_processor_count * PROGRAMS_PER_MULTIPROCESSOR
