"""The batches of many steps, prepared at once on the device, so that a step needs nothing from the host."""

from typing import NamedTuple

import torch
import triton
from torch import Tensor

from dimkrum.simulation.models import PAD, text_lengths
from dimkrum.simulation.training.gpu.kernels.tokens import list_distinct_kernel
from dimkrum.simulation.training.gpu.packing import round_up
from dimkrum.simulation.training.settings import EMPTY

_BLOCK_TOKENS = 128


class Texts(NamedTuple):
    """What an encoder reads: the batches at `step` of (steps, clients, batch, length) `slots`."""

    slots: Tensor
    """Each token as an int32 row of the projected tokens."""
    lengths: Tensor
    step: Tensor
    seeds: Tensor
    dropout: float
    longest: int
    """No text of this step is longer."""


class TokenPlan:
    """Each batch's distinct tokens, in "slots" that start with PAD, and when each token is next used.

    The tensors are only ever filled in place, because CUDA graphs hold their addresses.
    """

    def __init__(self, shape: torch.Size, vocab_size: int, device: torch.device) -> None:
        """`shape` is the most that `fill` will get: (clients, steps, batch, length)."""
        clients, steps, batch, length = shape

        def integers(*size: int) -> Tensor:
            return torch.zeros(size, dtype=torch.int32, device=device)

        self.vocab_size = vocab_size
        self.max_distinct = capacity_for(min(vocab_size, batch * length + 1))
        self.slots = integers(steps, clients, batch, length)
        self.lengths = integers(steps, clients, batch)
        self.labels = integers(steps, clients, batch)
        self.sizes = integers(steps, clients)
        """The examples in each batch."""
        self.num_steps = integers(clients)
        self.distinct = integers(steps, clients, self.max_distinct)
        """The token in each slot; PAD in spare ones."""
        self.idle = integers(steps, clients, self.max_distinct)
        """The steps that follow before a slot's token is used again, or the plan ends."""
        self.first_idle = integers(clients, vocab_size)
        self.step = torch.zeros(1, dtype=torch.int64, device=device)
        self.seeds = torch.zeros(clients, dtype=torch.int64, device=device)

    def fill(self, tokens: Tensor, labels: Tensor, seeds: list[int]) -> Tensor:
        """Plan these batches. Returns the most distinct tokens and the longest text of each step."""
        clients, steps = labels.shape[:2]
        filled = labels.transpose(0, 1) != EMPTY
        self.labels[:steps] = labels.transpose(0, 1)
        self.sizes[:steps] = filled.sum(dim=2)
        self.num_steps.copy_(filled.any(dim=2).sum(dim=0))
        self.step.zero_()
        self.seeds.copy_(torch.tensor(seeds), non_blocking=True)
        tokens = tokens.transpose(0, 1).where(filled[..., None], PAD)
        self.lengths[:steps] = text_lengths(tokens)

        ids = tokens.to(torch.int64, memory_format=torch.contiguous_format).flatten(2)
        used = filled.new_zeros(steps, clients, self.vocab_size).scatter_(2, ids, True)
        used[..., PAD].fill_(True)
        rank = used.cumsum(dim=2, dtype=torch.int32)
        torch.gather(rank, 2, ids, out=self.slots[:steps].flatten(2)).sub_(1)
        self.distinct.fill_(PAD)
        list_distinct_kernel[triton.cdiv(self.vocab_size, _BLOCK_TOKENS), clients](
            used, rank, self.num_steps, self.distinct, self.idle, self.first_idle,
            steps, self.vocab_size, self.max_distinct, _BLOCK_TOKENS,
        )  # fmt: skip
        return torch.stack([rank[..., -1].amax(dim=1), self.lengths[:steps].amax(dim=(1, 2))], dim=1)


def capacity_for(num_distinct: int) -> int:
    """The slots that a step works on. Coarse, because each capacity has its own CUDA graph."""
    return round_up(num_distinct, max(32, triton.next_power_of_2(num_distinct) // 16))
