"""Runs the stages of any back end: batches of pairs, blocks of columns, ranks, and the fallback."""

import math
from collections.abc import Iterator
from numbers import Integral, Real

import numpy as np
import torch
from torch import Tensor

from dimkrum.ops.backends import check_name, choose
from dimkrum.ops.context import context_of, host_zeros, wait_for
from dimkrum.ops.matrix import Matrix
from dimkrum.ops.shards import Shards
from dimkrum.ops.topk import fallback
from dimkrum.ops.topk.job import ABOVE, BETWEEN, SAMPLED_SQUARES, Job, Output, kernels_for
from dimkrum.ops.topk.plan import plan_batches
from dimkrum.ops.topk.reference import reference_distances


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
    check_name(backend)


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
    distances = QueuedDistances(matrix, k, backend, on_host).result()
    return torch.from_numpy(distances) if type(distances) is np.ndarray else distances  # type: ignore[return-value]


class QueuedDistances:
    """`topk_distances` in two steps, between which the host can work while a GPU does.

    Attributes:
        sampled_squares: If `estimates` were asked for: (n, n), each pair's squared Euclidean distance over
            the sampled columns, with its K largest gaps added at the sample's rate, so that no spike escapes.
            Read it after `result()`. It is None where the kernels did not list those gaps, or took no sample.
    """

    sampled_squares: np.ndarray | None = None

    def __init__(self, matrix: Matrix, k: int, backend: str, on_host: bool, estimates: bool = False):
        self._matrix, self._k, self._on_host, self._estimates = matrix, k, on_host, estimates
        self._backend = choose(backend, matrix.device)
        self._distances: np.ndarray | Tensor | None = None
        if self._backend == "reference" or matrix.n == 1:
            return
        self._kernels, self._context = kernels_for(self._backend), context_of(matrix.device)
        wide = matrix.work_dtype is torch.float64
        may_prune = self._backend == "cpu" and matrix.shards.group is None
        self._plan, size, needed = plan_batches(
            matrix.n, matrix.total_d, k, wide, matrix.scratch_bytes, may_prune
        )
        memory = matrix.workspace.take_scratch(
            needed, matrix.device, self._context.stream, self._plan.by_outliers
        )
        for batch, split, row, partner in (
            ((matrix, 0, 0, 0),) if size == matrix.n else _batches(matrix, size)
        ):
            job = Job(self._plan, batch.n, split, matrix.shards.secret_seed(), memory.tensor, memory.address)
            if self._plan.num_samples:
                self._sample(batch, job)
            self._kernels.bracket(job, self._context)
            self._scan_and_select(batch, job, row, partner)
        matrix.workspace.keep_scratch(memory, matrix.idle_bytes)

    def result(self) -> np.ndarray | Tensor:
        """An array on the host, or a tensor on a GPU."""
        matrix = self._matrix
        if self._distances is None:
            return self._without_kernels()
        wait_for(matrix.device)
        if self._failed.item(0):
            (self._retry if self._plan.by_outliers else self._fall_back)(self._distances)
        return self._distances

    def _without_kernels(self) -> np.ndarray | Tensor:
        matrix = self._matrix
        if self._backend == "reference":
            distances = reference_distances(matrix, self._k)
        else:  # one client
            distances = torch.zeros(1, 1, dtype=torch.float64, device=matrix.home)
        return distances.cpu().numpy() if self._on_host else distances.to(matrix.home)

    def _sample(self, batch: Matrix, job: Job) -> None:
        source, target, kernels, context = batch, job, self._kernels, self._context
        if batch.is_streamed:
            source = batch.at_home()
            if batch.home != batch.device:  # uploading every column to read a few would double the traffic
                kernels, context = kernels_for("cpu"), context_of(batch.home)
                memory = torch.empty_like(job.sample_bits(), device=batch.home).view(torch.uint8)
                target = Job(
                    job.plan, batch.n, 0, job.seed, memory, memory.data_ptr()
                )  # for its sample alone
        sharded = batch.shards.group is not None
        if sharded:
            target.sample_bits().zero_()
        for block in source.blocks():
            kernels.sample(block, target, context)
        if target is not job:
            job.sample_bits().copy_(target.sample_bits())
        if sharded:
            batch.shards.sum(job.sample_bits())

    def _scan_and_select(self, batch: Matrix, job: Job, row: int, partner: int) -> None:
        for block in batch.blocks():
            self._kernels.scan(block, job, self._context)
        if batch.shards.group is not None:
            _merge(job, batch.shards)
        if self._distances is None:
            self._distances = self._allocate()  # only now, since a GPU is busy with the scan
        output = Output(self._distances, self.sampled_squares, self._matrix.n, row, partner, self._failed)
        self._kernels.select(job, output, self._context)

    def _allocate(self) -> np.ndarray | Tensor:
        n, home, device = self._matrix.n, self._matrix.home, self._matrix.device
        on_host = self._on_host or home.index is None
        estimates = self._estimates and self._plan.num_samples > 0 and not self._plan.high_rank
        rows = (on_host + estimates) * n
        values = host_zeros((rows + 1, n), np.float64, device)
        self._failed = values[rows]
        if estimates:
            self.sampled_squares = values[rows - n : rows]
        return values[:n] if on_host else torch.empty(n, n, dtype=torch.float64, device=home)

    def _take_failed(self, distances: np.ndarray | Tensor) -> list[tuple[int, int]]:
        self._failed.fill(0)
        table = torch.from_numpy(distances) if isinstance(distances, np.ndarray) else distances
        rows = (table.amin(1) < 0).nonzero().flatten().tolist()  # a mask of all pairs could take 64 MiB
        return [(i, j) for i in rows for j in (table[i] < 0).nonzero().flatten().tolist() if i < j]

    def _retry(self, distances: np.ndarray | Tensor) -> None:
        """Take each failed pair alone, with a new sample and the usual caution."""
        for i, j in self._take_failed(distances):
            pair = self._matrix.rows((i, j)).at_home()
            again = QueuedDistances(pair, self._k, self._backend, True, self.sampled_squares is not None)
            distances[i, j] = distances[j, i] = again.result()[0, 1]
            if again.sampled_squares is None:
                self.sampled_squares = None
            elif self.sampled_squares is not None:
                estimate = again.sampled_squares[0, 1] * again._plan.stride / self._plan.stride
                self.sampled_squares[i, j] = self.sampled_squares[j, i] = estimate

    def _fall_back(self, distances: np.ndarray | Tensor) -> None:
        """Find each failed pair's K-th largest gap exactly, and scan with a bracket that is closed on it."""
        matrix, self.sampled_squares = self._matrix, None
        plan = self._plan._replace(num_samples=0, num_groups=0, low_rank=1, high_rank=1, capacity=2)
        memory = torch.empty(plan.pair_bytes, dtype=torch.uint8, device=matrix.device)
        job = Job(plan, 2, 1, 0, memory, memory.data_ptr())
        for i, j in self._take_failed(distances):
            pair = matrix.rows((i, j))
            job.record_words().zero_()[0, :SAMPLED_SQUARES] = fallback.kth_largest_key(pair, self._k)
            self._scan_and_select(pair, job, i, j)
        wait_for(matrix.device)
        if self._failed.item(0):
            raise RuntimeError("updates changed while their distances were being computed")


def _batches(matrix: Matrix, size: int) -> Iterator[tuple[Matrix, int, int, int]]:
    """Rows, `split`, and where the two groups start, for batches that cover each pair once."""
    n = matrix.n
    for row in range(0, n, size):
        rows = range(row, min(row + size, n))
        if len(rows) > 1:
            yield matrix.rows(rows), 0, row, row
        for partner in range(row + size, n, size):
            yield matrix.rows([*rows, *range(partner, min(partner + size, n))]), size, row, partner


def _merge(job: Job, shards: Shards) -> None:
    """Give every rank the counts, sums and candidates of the whole model."""
    records = job.record_words()
    counts = shards.gather(records[:, BETWEEN])
    candidates = job.candidate_keys()[:, : int(counts.sum(0).max())]
    offsets = counts[: shards.rank].sum(0)
    # Each rank moves its candidates past those of earlier ranks, so that a sum joins them.
    for keys, count, offset in zip(candidates, counts[shards.rank].tolist(), offsets.tolist(), strict=True):
        own = keys[:count].clone()
        keys.zero_()
        if offset + count <= len(keys):
            keys[offset : offset + count] = own
    shards.sum(candidates)
    shards.sum(records[:, ABOVE:])
