"""A run's task. Building its trainer may compile kernels and capture CUDA graphs, so runs pass that on."""

import dataclasses

import torch

from dimkrum.errors import SetupError
from dimkrum.simulation.data.dataset import Dataset
from dimkrum.simulation.memory import check_fits
from dimkrum.simulation.models import is_stock, table_name
from dimkrum.simulation.one_run.config import RunConfig
from dimkrum.simulation.seeds import SETUP, derive_seed
from dimkrum.simulation.task import Task
from dimkrum.simulation.training import Trainer, WeightLayout, make_trainer

_spare: dict[str, Trainer] = {}
"""At most one trainer, which no run is using, under the description of what it fits."""


def make_task(config: RunConfig, data: Dataset, slots: int, device: torch.device) -> Task:
    """Its trainer has empty optimiser state for `slots` clients."""
    trainer = _spare.pop(_fit(config, data, slots, device), None)
    _spare.clear()  # before another is built, so that two are never in memory
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(derive_seed(config.seed, SETUP, "model"))
        model = config.make_model(len(data.classes), data.vocabulary)
    if data.vectors is not None:
        if (name := table_name(model)) is None:
            raise SetupError("vectors_file needs a model with an nn.Embedding.")
        table = model.get_parameter(name).detach()
        table[torch.from_numpy(data.vectors.word_ids)] = torch.tensor(data.vectors.values).to(table)
    if trainer is None:
        if not (size := WeightLayout(model).size):
            raise SetupError(f"{config.name_of('model')} has no weights to train: all are frozen.")
        _check_memory(config, data, size, slots, device)
        trainer = make_trainer(model, slots, config.training_settings(), device)
    trainer.reset(derive_seed(config.seed, SETUP, "dropout"))
    return Task(trainer, data, trainer.layout.flatten(model).to(device, trainer.settings.dtype))


def return_trainer(trainer: Trainer, config: RunConfig, data: Dataset, device: torch.device) -> None:
    """Offer the trainer of a finished run to the next."""
    if isinstance(config.model, str) and is_stock(trainer.model):  # others hold state beside their weights
        _spare.clear()
        _spare[_fit(config, data, trainer.num_clients, device)] = trainer


def _fit(config: RunConfig, data: Dataset, slots: int, device: torch.device) -> str:
    settings = dataclasses.replace(config.training_settings(), seed=0)
    model = (config.model, config.model_options, config.vocab_size, len(data.classes))
    return repr((model, slots, settings, device))


def _check_memory(config: RunConfig, data: Dataset, weights: int, slots: int, device: torch.device) -> None:
    quota = config.examples_per_round
    examples = len(data.train.labels) if quota == "epoch" else quota * config.round_size
    copies = config.round_size + slots * (2 if config.optimizer == "adam" else 1)  # updates and moments
    needed = (
        copies * weights * config.training_settings().dtype.itemsize + examples * data.train.inputs[0].nbytes
    )
    remedy = "Use fewer clients, a smaller model or fewer examples_per_round."
    if config.clients_per_round and config.keep_optimizer_state:
        remedy += " Or set keep_optimizer_state=false."
    check_fits(needed, device, "This run needs", remedy)
