"""The scratch memory of one batch of pairs, and the kernels that work on it."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from dimkrum.ops import native
from dimkrum.ops.topk.plan import Plan

# The words of `Record` in csrc/topk/job.h. From ABOVE on, those of several scans add up.
LOW, HIGH, LARGEST, ABOVE, AT_HIGH, BETWEEN, AT_LOW, NONFINITE = range(8)


class Job(NamedTuple):
    """The first fields of `Job` in csrc/topk/job.h."""

    clients: int
    split: int
    pairs: int
    seed: int
    sample: int
    records: int
    candidates: int


class Output(NamedTuple):
    """`Output` in csrc/topk/job.h."""

    distances: int
    n: int
    first_row: int
    first_partner: int
    any_failed: int


class Context(NamedTuple):
    """`Context` in csrc/topk/job.h."""

    threads: int
    device: int | None
    stream: int


class Scratch:
    """The start of `memory`, as the sample, then each pair's record, then each pair's candidates."""

    def __init__(self, plan: Plan, clients: int, split: int, seed: int, memory: Tensor):
        pairs = split * (clients - split) if split else clients * (clients - 1) // 2
        self._memory = memory
        sample = self._memory.data_ptr()
        records = sample + plan.scratch_bytes(clients, pairs=0)
        self.job = Job(clients, split, pairs, seed, sample, records, records + pairs * plan.record_words * 8)
        self.plan = plan
        self.words = self.job + plan

    @property
    def sample(self) -> Tensor:
        """As bits, so that adding another rank's zeros changes nothing."""
        return self._memory[: self.job.records - self.job.sample].view(self._key_dtype)

    @property
    def records(self) -> Tensor:
        words = self._memory[self.job.records - self.job.sample : self.job.candidates - self.job.sample]
        return words.view(torch.int64).view(self.job.pairs, -1)

    @property
    def candidates(self) -> Tensor:
        end = self.plan.scratch_bytes(self.job.clients, self.job.pairs)
        keys = self._memory[self.job.candidates - self.job.sample : end]
        return keys.view(self._key_dtype).view(self.job.pairs, -1)

    @property
    def _key_dtype(self) -> torch.dtype:
        return torch.int64 if self.plan.wide else torch.int32


def kernels_for(backend: str, device: torch.device) -> tuple[Any, Context]:
    """A module with `sample`, `bracket`, `scan` and `select`, and the `Context` that they take."""
    if backend == "cpu":
        return native.cpu_kernels("topk"), Context(torch.get_num_threads(), 0, 0)
    if backend == "cuda":
        # The public current_stream() builds an object, which takes longer than a kernel launch.
        stream = torch._C._cuda_getCurrentRawStream(device.index)
        return native.load("topk", "cuda"), Context(0, device.index, stream)
    from dimkrum.ops.triton import topk

    return topk, Context(0, device.index, 0)
