"""Attacks that forge updates to spoil the model, with no backdoor."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dimkrum.simulation.attacks.base import Attack, Round


class Forgery(Attack):
    """All attackers send one update, made with knowledge of the honest ones."""

    def forge(self, honest: Tensor) -> Tensor:
        """The (d,) update to send, given the (honest clients, d) updates."""
        raise NotImplementedError

    def tamper(self, updates: Tensor, round_: Round) -> None:
        attackers = self.scene.attackers
        updates[attackers] = self.forge(updates[[c for c in range(len(updates)) if c not in attackers]])


@dataclass(kw_only=True)
class ALIE(Forgery):
    """A Little Is Enough (Baruch et al. 2019): the honest mean, minus `z` standard deviations."""

    z: float = 1.5

    def forge(self, honest: Tensor) -> Tensor:
        std, mean = torch.std_mean(honest, dim=0, correction=min(1, len(honest) - 1))
        return mean.sub_(std, alpha=self.z)


@dataclass(kw_only=True)
class IPM(Forgery):
    """Inner product manipulation (Xie et al. 2020): the honest mean times `-epsilon`."""

    epsilon: float = 2.0

    def forge(self, honest: Tensor) -> Tensor:
        return honest.mean(dim=0).mul_(-self.epsilon)


@dataclass(kw_only=True)
class SignFlip(Attack):
    """Each attacker sends its own honest update times `-scale`."""

    scale: float = 1.0

    def tamper(self, updates: Tensor, round_: Round) -> None:
        for attacker in self.scene.attackers:
            updates[attacker] *= -self.scale
