"""Sharing the training rows among the clients, and drawing each round's batches from their shards."""

import numpy as np
import torch


def assign_clients(labels: np.ndarray, clients: int, dirichlet: float | None, seed: int) -> np.ndarray:
    """The client that owns each row. Every client gets at least one.

    Shards are IID and of equal size, unless `dirichlet` is given: then each class is shared out in
    proportions drawn from a Dirichlet distribution with that concentration.
    """
    random = np.random.RandomState(seed % 2**32)  # the generator whose stream NumPy keeps fixed
    order = random.permutation(len(labels))
    owners = np.empty(len(labels), np.int64)
    owners[order] = np.arange(len(labels)) % clients
    if dirichlet is not None:
        unassigned = order[clients:]
        for label in np.unique(labels):
            rows = unassigned[labels[unassigned] == label]
            owners[rows] = random.choice(clients, len(rows), p=_draw_shares(clients, dirichlet, random))
    return owners


def _draw_shares(clients: int, concentration: float, random: np.random.RandomState) -> np.ndarray:
    shares = random.dirichlet([concentration] * clients)
    if np.isfinite(shares).all():
        return shares
    # Every gamma variate underflowed. Their ratios are then so extreme that one client takes all.
    return np.eye(clients)[random.randint(clients)]


class ClientRows:
    """Each client's rows of the training set, on the device that trains."""

    def __init__(self, owners: torch.Tensor) -> None:
        self.owners = owners
        self.sizes = torch.bincount(owners)
        self._starts = self.sizes.cumsum(0) - self.sizes

    def draw(
        self,
        steps: int,
        batch_size: int,
        generator: torch.Generator,
        clients: list[int] | slice = slice(None),
    ) -> torch.Tensor:
        """Row numbers (clients, steps, batch_size): each client cycles through its shuffled shard."""
        device = self.owners.device
        shuffled = torch.randperm(len(self.owners), generator=generator, device=device)
        by_client = shuffled[self.owners[shuffled].argsort(stable=True)]
        positions = torch.arange(steps * batch_size, device=device) % self.sizes[clients, None]
        return by_client[self._starts[clients, None] + positions].view(-1, steps, batch_size)
