"""A rough forecast of how long runs take."""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Sequence
from typing import Any

import torch

from dimkrum.errors import SetupError
from dimkrum.simulation.one_run.config import RunConfig
from dimkrum.simulation.one_run.records import Record, describe_environment

_MEAN_WORDS = {"sst2": 10, "agnews": 47, "generated": 14, "amazon": 113, "imdb": 172}
_OVERHEAD_WORDS = 25  # what an example costs whatever its length
_TYPICAL_ROWS = 60_000

# Seconds for one unit of `workload`, until there are records to go by. The CPU's are for one Zen 5 core;
# the GPU's are guesses.
_DEFAULT_SECONDS = {
    "cuda": {"textcnn": 3e-8, "bigru": 3e-7, "bilstm": 3e-7, "mnist-cnn": 1e-5},
    "cpu": {"textcnn": 2.2e-6, "bigru": 6.4e-6, "bilstm": 8e-6, "mnist-cnn": 8e-5},
}
_PRETRAINED_SECONDS = {"cuda": 2e-5, "cpu": 6e-4}  # for a model of MiniLM's size


def workload(config: RunConfig) -> float:
    """The images, or the words for a model of the paper's width, that a run trains on."""
    per_round = config.examples_per_round
    shard = (config.train_size or _TYPICAL_ROWS) / config.clients
    in_all = config.round_size * (shard if per_round == "epoch" else per_round)
    if config.reads == "images":
        return config.rounds * in_all
    words = min(_MEAN_WORDS.get(config.dataset, config.max_length), config.max_length) + _OVERHEAD_WORDS
    return config.rounds * in_all * words * config.model_options.get("embedding_dim", 300) / 300


def estimate_seconds(
    configs: Sequence[RunConfig], records: Sequence[Record], device: torch.device
) -> list[float]:
    """For each run with all of this machine's cores, going by the most similar `records` from its like."""
    here = describe_environment(device)
    rates: defaultdict[object, list[float]] = defaultdict(list)
    for record in records:
        there = record.environment
        if record.status == "done" and all(there.get(key) == here[key] for key in ("hardware", "simd")):
            with contextlib.suppress(SetupError):  # it names a class that is not part of the package
                timed = RunConfig.from_settings(record.config)
                for kind in _kinds(timed):
                    rates[kind].append(record.seconds * _cores(there) / workload(timed))
    measured = {kind: statistics.median(values) for kind, values in rates.items()}

    def rate(config: RunConfig) -> float:
        default = _DEFAULT_SECONDS[device.type].get(str(config.model), _PRETRAINED_SECONDS[device.type])
        return next((measured[kind] for kind in _kinds(config) if kind in measured), default)

    return [workload(config) * rate(config) / _cores(here) for config in configs]


def _kinds(config: RunConfig) -> list[object]:
    """The groups of runs that cost about the same for their workload, narrowest first."""
    return [(config.model, config.precision, config.dataset), (config.model, config.precision), config.model]


def _cores(environment: dict[str, Any]) -> int:
    return environment["threads"] if environment["device"] == "cpu" else 1
