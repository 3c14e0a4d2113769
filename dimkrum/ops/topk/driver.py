"""Runs the stages of any back end: batches of pairs, blocks of columns, ranks, and the fallback."""

import math
from collections.abc import Iterator
from numbers import Integral, Real

import torch
from torch import Tensor

from dimkrum.ops.backends import check_name, choose
from dimkrum.ops.matrix import Matrix
from dimkrum.ops.outputs import keep_scratch, take_scratch
from dimkrum.ops.shards import Shards
from dimkrum.ops.topk import fallback
from dimkrum.ops.topk.job import ABOVE, BETWEEN, Output, Scratch, kernels_for
from dimkrum.ops.topk.plan import Plan, clients_per_batch, make_plan
from dimkrum.ops.topk.reference import reference_distances

GPU_BACKENDS = ("cuda", "triton")


def check_options(rho: float, k: int | None, backend: str) -> None:
    """What can be checked before any updates are at hand."""
    if type(rho) is not float and (isinstance(rho, bool) or not isinstance(rho, Real)):
        raise TypeError(f"rho must be a number in (0, 1]; got {rho!r}")
    if not 0 < rho <= 1:
        raise ValueError(f"rho must be in (0, 1]; got {rho!r}")
    if k is not None and (isinstance(k, bool) or not isinstance(k, Integral)):
        raise TypeError(f"k must be a whole number or None; got {k!r}")
    if k is not None and k < 1:
        raise ValueError(f"k must be at least 1; got {k}")
    check_name(backend, GPU_BACKENDS)


def top_count(d: int, rho: float, k: int | None) -> int:
    """K for updates of `d` values and checked options: `k` if given, else max(1, floor(rho * d))."""
    if d < 1:
        raise ValueError("updates hold no floating-point values")
    if k is None:
        return max(1, math.floor(float(rho) * d))  # a narrower float could round the product past d
    if not 1 <= k <= d:
        raise ValueError(f"k must be from 1 to d = {d}; got {k}")
    return int(k)


def topk_distances(matrix: Matrix, k: int, backend: str = "auto", on_host: bool = False) -> Tensor:
    """The (n, n) float64 means of each pair's `k` largest gaps; +inf where a gap is not finite.

    The result is on `matrix.home`, or on the CPU if `on_host`, and is complete on return.
    """
    backend = choose(backend, matrix.device, GPU_BACKENDS)
    if backend == "reference":
        return reference_distances(matrix, k).to("cpu" if on_host else matrix.home)
    plan = make_plan(matrix.total_d, k, matrix.work_dtype == torch.float64, matrix.scratch_bytes)
    result = _Result(matrix, on_host)
    if _run_batches(matrix, plan, backend, result):
        exact_plan = plan._replace(samples=0, groups=0, low_rank=1, high_rank=1, capacity=2)
        memory = torch.empty(exact_plan.pair_bytes, dtype=torch.uint8, device=matrix.device)
        for i, j in (result.distances < 0).triu().nonzero().tolist():
            pair = matrix.rows((i, j))
            if _run(pair, 1, exact_plan, memory, backend, result, i, j, fallback.kth_largest_key(pair, k)):
                raise RuntimeError("updates changed while their distances were being computed")
    return result.distances


def _run_batches(matrix: Matrix, plan: Plan, backend: str, result: "_Result") -> bool:
    """Say whether any pair failed. The batches share one scratch, whose pages are then faulted in once."""
    n, size = matrix.n, clients_per_batch(plan, matrix.n, matrix.scratch_bytes)
    clients, pairs = (n, n * (n - 1) // 2) if size == n else (2 * size, size**2)
    memory = take_scratch(plan.scratch_bytes(clients, pairs), matrix.device)
    failed = False
    for batch, split, first_row, first_partner in _batches(matrix, size):
        failed |= _run(batch, split, plan, memory, backend, result, first_row, first_partner)
    keep_scratch(memory, matrix.idle_bytes)
    return failed


def _batches(matrix: Matrix, size: int) -> Iterator[tuple[Matrix, int, int, int]]:
    """Rows, `split`, and where the two groups start, for batches that cover each pair once."""
    n = matrix.n
    for row in range(0, n, size):
        rows = range(row, min(row + size, n))
        if len(rows) > 1:
            yield matrix if size == n else matrix.rows(rows), 0, row, row
        for partner in range(row + size, n, size):
            yield matrix.rows([*rows, *range(partner, min(partner + size, n))]), size, row, partner


class _Result:
    """The distances, allocated on first use: by then a GPU is busy with the scan."""

    def __init__(self, matrix: Matrix, on_host: bool):
        self._matrix, self._on_host = matrix, on_host or matrix.home.type == "cpu"
        self._distances: Tensor | None = None

    @property
    def distances(self) -> Tensor:
        if self._distances is None:
            n, device = self._matrix.n, self._matrix.device
            self._distances = (
                _host_zeros((n, n), torch.float64, device)
                if self._on_host
                else torch.zeros(n, n, dtype=torch.float64, device=device)
            )
        return self._distances


def _host_zeros(shape: tuple[int, ...], dtype: torch.dtype, writer: torch.device) -> Tensor:
    """A GPU writes straight into pinned memory, which saves a copy after the wait."""
    return torch.zeros(shape, dtype=dtype, device="cpu", pin_memory=writer.type == "cuda")


def _run(
    batch: Matrix,
    split: int,
    plan: Plan,
    memory: Tensor,
    backend: str,
    result: _Result,
    first_row: int,
    first_partner: int,
    kth_key: int | None = None,
) -> bool:
    """Write one batch's distances, and say whether any pair failed. `kth_key` replaces the sample."""
    device = batch.device
    kernels, context = kernels_for(backend, device)
    scratch = Scratch(plan, batch.n, split, batch.shards.secret_seed(), memory)
    if kth_key is None:
        if plan.samples:
            _sample(batch, scratch, backend)
        kernels.bracket(scratch.words, context)
    else:
        scratch.records.zero_()[0, :ABOVE] = kth_key  # a closed bracket
    for block in batch.blocks():
        kernels.scan(block.words, scratch.words, context)
    if batch.shards.group is not None:
        _merge(scratch, batch.shards)

    distances, failed = result.distances, _host_zeros((), torch.int64, device)
    output = Output(distances.data_ptr(), len(distances), first_row, first_partner, failed.data_ptr())
    kernels.select(scratch.words, output, context)
    flag = failed.numpy()
    if device.type == "cuda":
        torch.cuda.current_stream(device).synchronize()
    return bool(flag)


def _sample(batch: Matrix, scratch: Scratch, backend: str) -> None:
    source, target = batch, scratch
    if batch.is_streamed:
        source = batch.at_home()
        if batch.home != batch.device:  # uploading every column to read a few would double the traffic
            backend = "cpu"
            memory = torch.empty_like(scratch.sample, device=batch.home).view(torch.uint8)
            target = Scratch(scratch.plan, batch.n, 0, scratch.job.seed, memory)  # only its sample is used
    sharded = batch.shards.group is not None
    if sharded:
        target.sample.zero_()
    kernels, context = kernels_for(backend, source.device)
    for block in source.blocks():
        kernels.sample(block.words, target.words, context)
    if target is not scratch:
        scratch.sample.copy_(target.sample)
    if sharded:
        batch.shards.sum(scratch.sample)


def _merge(scratch: Scratch, shards: Shards) -> None:
    """Give every rank the counts, sums and candidates of the whole model."""
    records = scratch.records
    counts = shards.gather(records[:, BETWEEN])
    candidates = scratch.candidates[:, : int(counts.sum(0).max())]
    offsets = counts[: shards.rank].sum(0)
    # Each rank moves its candidates past those of earlier ranks, so that a sum joins them.
    for keys, count, offset in zip(candidates, counts[shards.rank].tolist(), offsets.tolist(), strict=True):
        own = keys[:count].clone()
        keys.zero_()
        if offset + count <= len(keys):
            keys[offset : offset + count] = own
    shards.sum(candidates)
    shards.sum(records[:, ABOVE:])
