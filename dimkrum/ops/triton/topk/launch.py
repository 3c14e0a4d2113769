"""Grids and block sizes for the Triton stages."""

from typing import Any

import torch
import triton.language as tl

from dimkrum.ops.topk.job import Context, Job, Output
from dimkrum.ops.topk.plan import Plan
from dimkrum.ops.triton.addressing import STORED_TYPES, resident_warps, run_kernel
from dimkrum.ops.triton.topk.scanning import scan_one_sided, scan_two_sided
from dimkrum.ops.triton.topk.selection import bracket_pairs, sample_strata, select_pairs

Words = tuple[int, ...]
FEW_KEYS = 2048  # pairs with no more get one warp, so that many run at once
SAMPLE_BLOCK, RANGE_COLUMNS = 256, 16384


def sample(block: Words, words: Words, context: Context) -> None:
    (table, segments, n, dtype, start, stop), (job, plan) = block, _unpack(words)
    first, last = start // plan.stride, plan.samples if stop == plan.d else -(-stop // plan.stride)
    sizes = plan.d, plan.samples, plan.stride, plan.groups, first, last
    values = table, segments, n, start, stop, job.sample, job.seed, *sizes
    constants = STORED_TYPES[dtype], _key_type(plan), SAMPLE_BLOCK
    run_kernel(sample_strata, (-(-(last - first) // SAMPLE_BLOCK), n), 8, context.device, values, constants)


def bracket(words: Words, context: Context) -> None:
    job, plan = _unpack(words)
    sizes = plan.capacity, plan.samples, plan.groups, plan.low_rank, plan.high_rank
    values = job.clients, job.split, job.sample, job.records, job.candidates, *sizes
    _run_per_pair(bracket_pairs, job, plan, plan.samples, context, values)


def scan(block: Words, words: Words, context: Context) -> None:
    (table, segments, n, dtype, start, stop), (job, plan) = block, _unpack(words)
    values = table, segments, n, start, stop, job.split, job.records, job.candidates, plan.capacity
    types, device = (STORED_TYPES[dtype], _key_type(plan)), context.device
    if plan.high_rank:
        grid = job.pairs * -(-(stop - start) // RANGE_COLUMNS), 1
        run_kernel(scan_two_sided, grid, 4, device, (*values, job.pairs), (*types, 2048, RANGE_COLUMNS))
        return
    one_tile = not job.split and n <= 10
    size = (4 if n <= 4 else 10) if one_tile else 8
    groups = -(-(n - job.split) // size)
    tiles = -(-job.split // size) * groups if job.split else groups * (groups + 1) // 2
    # The interpreter's time goes by operations, not by their width.
    lanes, programs = (1024, 2) if device is None else (32, resident_warps(torch.device("cuda", device)))
    per_lane = 2 if plan.wide else 4
    grid = tiles, min(-(-programs // tiles), -(-(stop - start) // (per_lane * lanes)))
    run_kernel(scan_one_sided, grid, 1, device, (*values, plan.k), (*types, size, one_tile, per_lane, lanes))


def select(words: Words, output: Output, context: Context) -> None:
    job, plan = _unpack(words)
    values = job.clients, job.split, job.records, job.candidates, plan.capacity, plan.k, *output
    _run_per_pair(select_pairs, job, plan, plan.capacity, context, values)


def _run_per_pair(function: Any, job: Job, plan: Plan, keys: int, context: Context, values: Words) -> None:
    block, warps = (256, 1) if keys <= FEW_KEYS else (8192, 16)
    run_kernel(function, (job.pairs, 1), warps, context.device, values, (_key_type(plan), block))


def _unpack(words: Words) -> tuple[Job, Plan]:
    return Job._make(words[: len(Job._fields)]), Plan._make(words[len(Job._fields) :])


def _key_type(plan: Plan) -> tl.dtype:
    return tl.int64 if plan.wide else tl.int32
