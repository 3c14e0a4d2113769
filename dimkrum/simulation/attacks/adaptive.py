"""Attacks that plant one of the ordinary backdoors while trying to evade or overpower the server."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from dimkrum.options import check_name, check_number
from dimkrum.simulation.attacks.base import Attack, Probe, RoundContext, Scene
from dimkrum.simulation.attacks.images import BadNets, Directional, LabelFlip
from dimkrum.simulation.attacks.text import BadSent, BadWord, HiddenKiller, SplitTrigger
from dimkrum.simulation.data.dataset import Examples
from dimkrum.simulation.training import Constraints

DATA_BACKDOORS: dict[str, type[Attack]] = {
    "badword": BadWord,
    "badsent": BadSent,
    "split-trigger": SplitTrigger,
    "hiddenkiller": HiddenKiller,
    "badnets": BadNets,
    "directional": Directional,
    "label-flip": LabelFlip,
}
"""The attacks with a target that need nothing but poisoned data."""


def check_max_norm(max_norm: float | None) -> None:
    if max_norm is not None:
        check_number("max_norm", max_norm)


def clip_norm(update: Tensor, max_norm: float | None) -> None:
    if max_norm is not None:
        update *= (max_norm / update.norm()).clamp(max=1)


@dataclass(kw_only=True)
class Adaptive(Attack):
    """Poisons data as `backdoor` does. Subclasses change how the attacker trains or what it sends."""

    backdoor: str = "badword"

    def __post_init__(self) -> None:
        check_name(self.backdoor, DATA_BACKDOORS, "backdoor")
        self.base = DATA_BACKDOORS[self.backdoor]()
        self.reads, self.needs_paraphrases = self.base.reads, self.base.needs_paraphrases

    def start(self, scene: Scene) -> None:
        super().start(scene)
        self.base.start(scene)

    def take_turn(self, client: int) -> None:
        self.client = client
        self.base.take_turn(client)

    def poison(self, examples: Examples, generator: torch.Generator) -> Examples:
        return self.base.poison(examples, generator)

    def probe(self) -> Probe | None:
        return self.base.probe()


@dataclass(kw_only=True)
class FrozenEmbedding(Adaptive):
    """Leaves the embeddings of the trigger's words untouched (section 6.4)."""

    backdoor: Literal["badword", "badsent"] = "badword"

    def constraints(self, round_: RoundContext, clean_update: Tensor | None) -> Constraints:
        assert isinstance(self.base, BadWord)
        rows = sorted(set(self.base.word_ids)) if self.scene.task.trains_table else ()
        return Constraints(frozen_rows=tuple(rows))


@dataclass(kw_only=True)
class WeightPenalty(Adaptive):
    """Adds `strength * ||w - anchor||^2` to the loss (Eq. 15).

    The anchor is the result of training on clean data, or the global weights moved once more by the
    server's last step. There is no such step in round 1, and so no penalty.
    """

    anchor: Literal["clean", "last"] = "clean"
    strength: float = 1.0

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("strength", self.strength)
        self.needs_clean_update = self.anchor == "clean"

    def constraints(self, round_: RoundContext, clean_update: Tensor | None) -> Constraints:
        step = clean_update if self.anchor == "clean" else round_.last_step
        if step is None:
            return Constraints()
        return Constraints(anchor=round_.weights + step, penalty=self.strength)


@dataclass(kw_only=True)
class DimensionwiseAWP(Adaptive):
    """Keeps each weight within `epsilon * |the server's last step|` of a clean run's, from round 2 on."""

    epsilon: float = 0.1
    needs_clean_update = True

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("epsilon", self.epsilon)

    def constraints(self, round_: RoundContext, clean_update: Tensor | None) -> Constraints:
        if round_.last_step is None or clean_update is None:
            return Constraints()
        return Constraints(anchor=round_.weights + clean_update, radius=self.epsilon * round_.last_step.abs())


@dataclass(kw_only=True)
class ModelReplacement(Adaptive):
    """Scales the poisoned update so that it survives averaging (Bagdasaryan et al. 2020)."""

    scale: float | None = None
    """By default, the round's number of clients over its number of attackers."""
    max_norm: float | None = None
    """Clip the scaled update to this L2 norm."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_max_norm(self.max_norm)

    def tamper(self, updates: Tensor, round_: RoundContext) -> None:
        attackers = round_.attackers
        for attacker in attackers:
            scale = len(updates) / len(attackers) if self.scale is None else self.scale
            clip_norm(updates[attacker].mul_(scale), self.max_norm)


@dataclass(kw_only=True)
class Neurotoxin(Adaptive):
    """Trains only the coordinates that the server's last step moved least (Zhang et al. 2022).

    Round 1 has no such step, and no mask.
    """

    share: float = 0.95
    """Of the coordinates that the attacker may change."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("share", self.share, positive=True, most=1)
        self._mask_round, self._mask = 0, torch.empty(0)

    def constraints(self, round_: RoundContext, clean_update: Tensor | None) -> Constraints:
        if round_.last_step is None:
            return Constraints()
        if self._mask_round != round_.number:
            sizes = round_.last_step.abs()
            excluded = len(sizes) - max(1, round(self.share * len(sizes)))
            self._mask = sizes <= sizes.topk(excluded + 1, sorted=False).values.min()
            self._mask_round = round_.number
        return Constraints(gradient_mask=self._mask)

    def tamper(self, updates: Tensor, round_: RoundContext) -> None:
        # Adam's momentum from earlier rounds moves masked coordinates too.
        if (mask := self.constraints(round_, None).gradient_mask) is not None:
            for attacker in round_.attackers:
                updates[attacker] *= mask
