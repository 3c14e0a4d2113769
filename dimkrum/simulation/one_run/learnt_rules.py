"""Rules that learn from recorded runs before they can be used. AAA is one."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TypeVar

import torch

from dimkrum.errors import SetupError
from dimkrum.options import check_name, check_whole
from dimkrum.rules import AAA, Rule
from dimkrum.simulation.attacks import ATTACKS
from dimkrum.simulation.one_run.records import Record
from dimkrum.simulation.schema import RunSettings

Config = TypeVar("Config", bound=RunSettings)

FIRST_SEED = 1000
"""Apart from the seeds that grids test on. With ten clients, ten runs cover every attacker's position."""


class LearntRule(ABC):
    """What a config makes in place of such a rule. It is hashable, and equal ones learn the same."""

    @abstractmethod
    def training_runs(self, config: Config) -> list[Config]:
        """The runs that must finish before `config`'s can start."""

    @abstractmethod
    def learn(self, records: Sequence[Record]) -> Rule:
        """The rule, given the finished records of those runs."""


@dataclass(frozen=True, kw_only=True)
class AAATraining(LearntRule):
    """The `rule_options` of AAA: the FedAvg runs that its network learns from, and for how long."""

    training_attack: str = "badsent"
    backdoored_runs: int = 10
    """One clean run is added to them."""
    epochs: int = 500

    def __post_init__(self) -> None:
        check_name(self.training_attack, ATTACKS, "training_attack")
        check_whole("backdoored_runs", self.backdoored_runs, 1)
        check_whole("epochs", self.epochs, 1)

    def training_runs(self, config: Config) -> list[Config]:
        backdoored = replace(
            config,
            rule="fedavg",
            rule_options={},
            attack=self.training_attack,
            attack_options={},
            trigger=None,
            attackers=1,
            attacker_ids=(),
            attackers_take_part="always" if config.clients_per_round else "when-sampled",
            attack_start=1,
            attack_end=None,
            measure="aaa-features",
        )
        count = self.backdoored_runs
        clean = replace(backdoored, attackers=0, seed=FIRST_SEED + count)
        return [*(backdoored.with_seed(FIRST_SEED + number) for number in range(count)), clean]

    def learn(self, records: Sequence[Record]) -> Rule:
        rounds = [
            (record, result) for record in records if record.status == "done" for result in record.rounds
        ]
        if not rounds:
            raise SetupError("All of AAA's training runs diverged. Lower the learning_rate.")
        features = torch.tensor([result.measured for _, result in rounds])
        benign = [[c not in record.attackers for c in record.clients_in(result)] for record, result in rounds]
        return AAA(AAA.train(features, torch.tensor(benign), epochs=self.epochs, seed=FIRST_SEED))
