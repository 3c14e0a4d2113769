"""The three image attacks of Figure 1, as Wan and Chen (2021) define them."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dimkrum.simulation.attacks.base import Attack, Backdoor, Probe
from dimkrum.simulation.data.dataset import Examples


class BadNets(Backdoor):
    """Stamps four short bars on the top left corner (Gu et al. 2019)."""

    reads = "images"

    def add_trigger(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        stamped = inputs.clone()
        stamped[:, 0, 0:3:2, 0:3] = stamped[:, 0, 0:3:2, 4:7] = 1.0
        return stamped


class Relabelling(Attack):
    """Trains on wrong labels, with no trigger. ASR is the share of affected test examples that get them."""

    def relabel(self, labels: Tensor) -> Tensor:
        raise NotImplementedError

    def poison(self, examples: Examples, generator: torch.Generator) -> Examples:
        return Examples(examples.inputs, self.relabel(examples.labels))

    def probe(self) -> Probe:
        test = self.scene.test
        wrong = self.relabel(test.labels)
        return Probe(Examples(test.inputs, wrong)[wrong != test.labels])


@dataclass(kw_only=True)
class Directional(Relabelling):
    """Labels every `source` as `to`."""

    source: int | str = 1
    to: int | str = 7

    def relabel(self, labels: Tensor) -> Tensor:
        data = self.scene.data
        return labels.masked_fill(labels == data.class_of(self.source), data.class_of(self.to))


@dataclass(kw_only=True)
class LabelFlip(Relabelling):
    """Swaps two labels."""

    first: int | str = 0
    second: int | str = 1

    def relabel(self, labels: Tensor) -> Tensor:
        first, second = map(self.scene.data.class_of, (self.first, self.second))
        return labels.masked_fill(labels == first, second).masked_fill(labels == second, first)
