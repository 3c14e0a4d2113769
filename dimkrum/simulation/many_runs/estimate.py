"""A rough forecast of how long runs take."""

import contextlib
import statistics
from collections import defaultdict
from collections.abc import Sequence

import torch

from dimkrum.errors import SetupError
from dimkrum.simulation.one_run.config import RunConfig
from dimkrum.simulation.one_run.records import Record, hardware_name

_MEAN_WORDS = {"sst2": 10, "agnews": 47, "generated": 14, "amazon": 113, "imdb": 172}
_OVERHEAD_WORDS = 25  # what an example costs whatever its length
_TYPICAL_ROWS = 60_000

# Seconds for one unit of `workload`, until there are records to go by. The CPU's are from rounds on two
# AMD EPYC cores; the GPU's are guesses.
_DEFAULT_SECONDS = {
    "cuda": {"textcnn": 3e-8, "bigru": 3e-7, "bilstm": 3e-7, "mnist-cnn": 1e-5},
    "cpu": {"textcnn": 1.1e-6, "bigru": 3.2e-6, "bilstm": 4e-6, "mnist-cnn": 4e-5},
}
_PRETRAINED_SECONDS = {"cuda": 2e-5, "cpu": 3e-4}  # for a model of MiniLM's size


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
    """For each run, going by `records` of the same model on this hardware where there are any."""
    hardware = hardware_name(device)
    rates: defaultdict[object, list[float]] = defaultdict(list)
    for record in records:
        if record.status == "done" and record.environment["hardware"] == hardware:
            with contextlib.suppress(SetupError):  # it names a class that is not part of the package
                timed = RunConfig.from_settings(record.config)
                for key in (timed.model, (timed.model, timed.dataset)):
                    rates[key].append(record.seconds / workload(timed))
    measured = {key: statistics.median(values) for key, values in rates.items()}
    defaults = _DEFAULT_SECONDS[device.type]
    return [
        workload(c)
        * (
            measured.get((c.model, c.dataset))
            or measured.get(c.model)
            or defaults.get(str(c.model), _PRETRAINED_SECONDS[device.type])
        )
        for c in configs
    ]
