"""What a trainer is asked to do: the optimiser's settings, and an attacker's constraints."""

from dataclasses import dataclass
from typing import Literal, get_args

import numpy as np
import torch
from torch import Tensor

EMPTY = -100
"""The label of a slot in a batch that holds no example."""

ADAM_BETAS = (0.9, 0.999)
ADAM_EPSILON = 1e-8

Optimizer = Literal["adam", "sgd"]
Precision = Literal["float64", "float32", "tf32", "bfloat16"]


@dataclass(frozen=True, kw_only=True)
class TrainingSettings:
    """How every client trains."""

    optimizer: Optimizer = "adam"
    learning_rate: float = 1e-3
    momentum: float = 0.0
    """SGD only."""
    keep_optimizer_state: bool = True
    """Whether a client keeps its moments and step count from one round to the next."""
    precision: Precision = "float32"
    """The lowest precision that matrix products may use. Below float32, weights and moments stay float32."""
    seed: int = 0
    """Seeds dropout, together with the round and the client."""

    def __post_init__(self) -> None:
        for name, allowed in (("optimizer", get_args(Optimizer)), ("precision", get_args(Precision))):
            if getattr(self, name) not in allowed:
                raise ValueError(f"{name} is {getattr(self, name)!r}; choose one of {', '.join(allowed)}")
        if not self.learning_rate > 0:
            raise ValueError(f"learning_rate is {self.learning_rate}; it must be above 0")
        if not 0 <= self.momentum < 1:
            raise ValueError(f"momentum is {self.momentum}; it must be in [0, 1)")
        if self.seed < 0:
            raise ValueError(f"seed is {self.seed}; it must not be negative")

    @property
    def dtype(self) -> torch.dtype:
        """The type of weights, updates and moments."""
        return torch.float64 if self.precision == "float64" else torch.float32

    def dropout_seed(self, round_index: int, client: int) -> int:
        """A 32-bit seed that depends on nothing else, so a resumed run draws the same masks."""
        return int(np.random.SeedSequence([self.seed, round_index, client]).generate_state(1)[0])


@dataclass(frozen=True, kw_only=True)
class Constraints:
    """How one client departs from honest training. Vectors are (d,), laid out like the weights.

    Each step adds the penalty to the loss, zeroes the masked and frozen gradients, runs the optimiser,
    and then clamps to the box.
    """

    frozen_rows: tuple[int, ...] = ()
    """Token ids whose embedding rows get no gradient."""
    gradient_mask: Tensor | None = None
    """Boolean; coordinates where it is False get no gradient."""
    anchor: Tensor | None = None
    """Whole weights, not an update: the centre of the penalty and of the box."""
    penalty: float = 0.0
    """Adds penalty * ||w - anchor||^2 to the loss (Eq. 15)."""
    radius: Tensor | None = None
    """Clamps w to anchor +- radius after each step (dimension-wise AWP)."""

    def __post_init__(self) -> None:
        if self.anchor is None and (self.penalty or self.radius is not None):
            raise ValueError("a penalty or a radius needs an anchor")
