"""One batch of pairs, its scratch memory, and the kernels that work on it."""

from functools import cache
from importlib import import_module
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dimkrum.ops import native
from dimkrum.ops.topk.plan import Plan

# The words of `Record` in csrc/topk/job.h. From ABOVE on, those of several scans add up.
LOW, HIGH, LARGEST, SAMPLED_SQUARES, ABOVE, AT_HIGH, BETWEEN, AT_LOW, NONFINITE = range(9)


class Output(NamedTuple):
    """`Output` in csrc/topk/job.h."""

    distances: np.ndarray | Tensor
    sampled_squares: np.ndarray | None
    n: int
    first_row: int
    first_partner: int
    any_failed: np.ndarray


class Job:
    """`Job` in csrc/topk/job.h.

    It lays out the start of `memory`, which is at `address`, as the sample, then each pair's record, then
    each pair's candidates. With `by_outliers` the candidates lie over the sample, and the spreads come last.
    """

    __slots__ = (
        "_memory", "candidates", "num_clients", "num_pairs", "plan", "records", "sample", "seed", "split",
        "spreads",
    )  # fmt: skip

    def __init__(self, plan: Plan, clients: int, split: int, seed: int, memory: Tensor, address: int):
        self.plan, self.num_clients, self.split, self.seed, self._memory = plan, clients, split, seed, memory
        self.num_pairs = pairs = split * (clients - split) if split else clients * (clients - 1) // 2
        self.sample, self.spreads = address, 0
        if plan.by_outliers:
            self.spreads = address + plan.scratch_bytes(clients, pairs) - clients * plan.key_bytes
            self.candidates, self.records = address, self.spreads - pairs * plan.record_bytes
        else:
            self.records = address + clients * plan.num_samples * plan.key_bytes
            self.candidates = self.records + pairs * plan.record_bytes

    def sample_bits(self) -> Tensor:
        """As integers, so that adding another rank's zeros changes nothing."""
        return self._view(self.sample, self.num_clients * self.plan.num_samples, self.plan.key_dtype)

    def record_words(self) -> Tensor:
        words = self.num_pairs * self.plan.record_bytes // 8
        return self._view(self.records, words, torch.int64).view(self.num_pairs, -1)

    def candidate_keys(self) -> Tensor:
        keys = self.num_pairs * self.plan.capacity
        return self._view(self.candidates, keys, self.plan.key_dtype).view(self.num_pairs, -1)

    def _view(self, address: int, count: int, dtype: torch.dtype) -> Tensor:
        return self._memory[address - self.sample :][: count * dtype.itemsize].view(dtype)


def kernels_for(backend: str) -> Any:
    """A module with `sample`, `bracket`, `scan` and `select`."""
    return native.cpu_kernels("topk") if backend == "cpu" else _gpu_kernels(backend)


@cache
def _gpu_kernels(backend: str) -> Any:
    return native.load("topk", "cuda") if backend == "cuda" else import_module("dimkrum.ops.triton.topk")
