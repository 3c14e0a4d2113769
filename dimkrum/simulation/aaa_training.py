"""AAA learns from recorded runs: which runs those are, and the rule that they give."""

from collections.abc import Sequence
from dataclasses import replace

import torch

from dimkrum.rules import AAA, Rule
from dimkrum.simulation.config import RunConfig
from dimkrum.simulation.records import Record
from dimkrum.simulation.settings import SetupError

FIRST_SEED = 1000
"""Apart from the seeds that grids test on. With ten clients, ten runs cover every attacker's position."""


def training_runs(config: RunConfig) -> list[RunConfig]:
    """The runs that must finish before this one can start: none, unless its rule is AAA."""
    if config.rule != AAA.name:
        return []
    backdoored = replace(
        config,
        rule="fedavg",
        rule_options={},
        attack=config.rule_options["training_attack"],
        attack_options={},
        trigger=None,
        attackers=1,
        attacker_ids=(),
        measure="aaa-features",
    )
    count = config.rule_options["backdoored_runs"]
    clean = replace(backdoored, attackers=0, seed=FIRST_SEED + count)
    return [*(backdoored.with_seed(FIRST_SEED + number) for number in range(count)), clean]


def train_aaa(config: RunConfig, records: Sequence[Record]) -> Rule:
    """The AAA rule, given the finished records of `training_runs(config)`. Diverged ones are left out."""
    rounds = [(record, result) for record in records if record.status == "done" for result in record.rounds]
    if not rounds:
        raise SetupError(f"All of AAA's training runs on {config.dataset} diverged. Lower the learning_rate.")
    features = torch.tensor([result.measured for _, result in rounds])
    benign = torch.tensor(
        [[c not in record.attackers for c in range(config.clients)] for record, _ in rounds]
    )
    return AAA(AAA.train(features, benign, epochs=config.rule_options["epochs"], seed=FIRST_SEED))
