"""Attacks that forge updates to spoil the model, with no backdoor."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from dimkrum.simulation.attacks.base import Attack, RoundContext


class Forgery(Attack):
    """All attackers send one update, made with knowledge of the honest ones."""

    def forge(self, honest: Tensor) -> Tensor:
        """The (d,) update to send, given the (honest clients, d) updates."""
        raise NotImplementedError

    def tamper(self, updates: Tensor, round_: RoundContext) -> None:
        attackers = round_.attackers
        honest = [row for row in range(len(updates)) if row not in attackers]
        # A sampled round may hold attackers alone. They have trained honestly, so they go by that.
        updates[attackers] = self.forge(updates[honest or attackers])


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
class MinMax(Forgery):
    """Shejwalkar and Houmansadr (2021): the honest mean, moved against `direction` as far as it can go.

    It ends no further from any honest update than two of them are from each other.
    """

    direction: Literal["std", "mean", "sign"] = "std"
    """The honest updates' deviation in each coordinate, their mean, or its sign."""

    def pooled(self, by_client: Tensor) -> Tensor:
        """What must stay within the honest clients' range, given a value for each along the last axis."""
        return by_client

    def forge(self, honest: Tensor) -> Tensor:
        std, mean = torch.std_mean(honest, dim=0, correction=min(1, len(honest) - 1))
        away = std if self.direction == "std" else mean if self.direction == "mean" else mean.sign()
        rows = torch.cat([honest, away[None]])
        rows[:-1] -= mean
        gram = sum((part.double() @ part.double().T for part in rows.split(2**18, dim=1)), torch.tensor(0.0))
        squares, pulls, length = gram.diagonal()[:-1], gram[-1, :-1], gram[-1, -1]
        limit = self.pooled(squares[:, None] + squares - 2 * gram[:-1, :-1]).max()
        # A squared distance is quadratic in the step, so its positive root replaces the paper's search.
        a, b, c = self.pooled(length.expand_as(pulls)), self.pooled(pulls), self.pooled(squares) - limit
        step = (((b * b - a * c).sqrt() - b) / a).min().nan_to_num(0, 0, 0)
        return mean - step.to(mean) * away


@dataclass(kw_only=True)
class MinSum(MinMax):
    """As Min-Max, but its sum of squared distances to the honest updates is at most the largest of theirs."""

    def pooled(self, by_client: Tensor) -> Tensor:
        return by_client.sum(-1)


@dataclass(kw_only=True)
class SignFlip(Attack):
    """Each attacker sends its own honest update times `-scale`."""

    scale: float = 1.0

    def tamper(self, updates: Tensor, round_: RoundContext) -> None:
        for attacker in round_.attackers:
            updates[attacker] *= -self.scale
