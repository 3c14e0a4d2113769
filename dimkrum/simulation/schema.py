"""The settings of one run, as plain fields. `RunConfig` checks and completes them."""

import copy
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, Self

from torch import nn

from dimkrum.simulation.data.sources import NAMED_DATASETS
from dimkrum.simulation.training.settings import Optimizer, Precision

Reads = Literal["text", "images", "any"]

PRETRAINED = "hf:"
"""What the name of a pretrained model starts with."""

BY_MODEL: Any = type("ByModel", (), {"__repr__": lambda self: "BY_MODEL"})()
"""Stands for a default that `RunConfig` chooses: the paper's, or one that suits a pretrained model."""


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    dataset: str = "sst2"
    """A name, or the path of a CSV, JSON Lines or Parquet file."""
    test_file: str | None = None
    """For a file of your own. Without it, a tenth of the rows is held out."""
    text_column: str = "text"
    label_column: str = "label"
    train_size: int | None = None
    """Use at most this many rows."""
    test_size: int | None = None
    vocab_size: int = 25_000
    max_length: int = BY_MODEL
    dirichlet: float | None = None
    """The concentration of a non-IID split. None is IID."""

    model: str | Callable[..., nn.Module] = "textcnn"
    """A class is given `vocab_size` and `num_classes`, if it has parameters of those names."""
    model_options: Mapping[str, Any] = field(default_factory=dict)
    vectors_file: str | None = None
    """Pretrained word vectors, in the text format of GloVe and fastText."""

    clients: int = 10
    clients_per_round: int | None = None
    """Drawn anew in each round. None is all of them."""
    rounds: int = 30
    examples_per_round: int | Literal["epoch"] = BY_MODEL
    """For each client, cycling through its shard."""
    batch_size: int = BY_MODEL
    optimizer: Optimizer = "adam"
    learning_rate: float = BY_MODEL
    momentum: float = 0.0
    keep_optimizer_state: bool = BY_MODEL
    precision: Precision = "float32"

    attack: str | Callable[..., Any] = "badsent"
    attack_options: Mapping[str, Any] = field(default_factory=dict)
    attackers: int = 1
    attacker_ids: tuple[int, ...] = ()
    """Replaces `attackers`. By default, the attackers are consecutive clients from `seed % clients` on."""
    attackers_take_part: Literal["when-sampled", "always"] = "when-sampled"
    """With "always", they are in every round of the attack, and the other places are drawn."""
    attack_start: int = 1
    attack_end: int | None = None
    """The first and last round of the attack. In other rounds the attackers are ordinary clients."""
    target_label: int | str = 0
    poison_rate: float = 0.5
    poison_all_classes: bool = False
    """Also trigger examples that have the target label already."""
    trigger: str | None = None
    """Words to insert in place of the attack's own."""

    rule: str | Callable[..., Any] = "dim-krum"
    rule_options: Mapping[str, Any] = field(default_factory=dict)
    server_examples: int = 100
    """The clean training rows that the server has, for a rule that trains on them."""

    measure: Literal["indicators", "aaa-features"] | None = None
    """What else to record about each round's updates."""
    seed: int = 0

    def with_seed(self, seed: int) -> Self:
        """A copy that skips the other checks, as grids make thousands."""
        config = copy.copy(self)
        object.__setattr__(config, "seed", seed)
        return config

    @property
    def reads(self) -> Reads:
        return "images" if is_images(self.dataset) else "text"

    @property
    def pretrained_model(self) -> str | None:
        """Its name on the Hugging Face Hub, or its folder."""
        is_pretrained = isinstance(self.model, str) and self.model.startswith(PRETRAINED)
        return str(self.model).removeprefix(PRETRAINED) if is_pretrained else None

    @property
    def round_size(self) -> int:
        """The number of clients in a round."""
        return self.clients_per_round or self.clients

    @property
    def attacker_positions(self) -> list[int]:
        return sorted(self.attacker_ids or ((self.seed + i) % self.clients for i in range(self.attackers)))


def is_images(dataset: object) -> bool:
    return isinstance(dataset, str) and dataset in NAMED_DATASETS and NAMED_DATASETS[dataset].images
