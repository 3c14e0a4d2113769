"""Smaller versions of the paper's experiments. They change a run's settings, so their records never mix."""

import math
from collections.abc import Mapping
from typing import Any

from dimkrum.assignments import merge
from dimkrum.options import check_name
from dimkrum.simulation.one_run.config import RunConfig

SCALES: dict[str, dict[str, Any]] = {
    "paper": {},
    # Seconds for each run on a CPU, and still enough to plant a backdoor.
    "quick": {
        "rounds": 10,
        "examples_per_round": 2000,
        "test_size": 1000,
        "vocab_size": 8000,
        "max_length": 48,
        "model_options": {"embedding_dim": 48, "filters": 64, "state_size": 32},
        "rule_options": {"backdoored_runs": 3, "epochs": 100},
    },
    # Only shows that everything runs.
    "tiny": {
        "rounds": 2,
        "examples_per_round": 8,
        "batch_size": 8,
        "train_size": 200,
        "test_size": 40,
        "vocab_size": 100,
        "max_length": 12,
        "model_options": {"embedding_dim": 8, "filters": 4, "state_size": 4, "hidden": 4},
        "attack_options": {"steps": 2, "words": 3, "count": 3},
        "rule_options": {"backdoored_runs": 1, "epochs": 2},
    },
}
_PRETRAINED_EXAMPLES = 64


def make_config(
    settings: Mapping[str, Any], scale: str = "paper", overrides: Mapping[str, Any] | None = None
) -> RunConfig:
    """Apply a scale to `settings`, and then the `overrides`."""
    check_name(scale, SCALES, "scale")
    overrides = overrides or {}
    full_size = RunConfig.from_settings(merge(settings, overrides))
    if not SCALES[scale]:
        return full_size
    smaller = dict(SCALES[scale])
    for options in ("model_options", "attack_options", "rule_options"):
        smaller[options] = {
            key: value
            for key, value in smaller.get(options, {}).items()
            if key in getattr(full_size, options)
        }
    for edge in ("attack_start", "attack_end"):  # the attack keeps its place in a shorter run
        if settings.get(edge):
            rounds = overrides.get("rounds", smaller["rounds"]), settings.get("rounds", RunConfig.rounds)
            smaller[edge] = math.ceil(settings[edge] * rounds[0] / rounds[1])
    if full_size.pretrained_model:
        smaller["examples_per_round"] = min(smaller["examples_per_round"], _PRETRAINED_EXAMPLES)
    return RunConfig.from_settings(merge(settings, smaller, overrides))
