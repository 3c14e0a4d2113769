"""Local training of federated clients: a plain loop that defines the result, and fast paths that match it."""

from importlib import import_module

import torch
from torch import nn

from dimkrum.simulation.models import is_stock
from dimkrum.simulation.training.base import Trainer
from dimkrum.simulation.training.layout import WeightLayout
from dimkrum.simulation.training.plain import PlainTrainer
from dimkrum.simulation.training.settings import EMPTY, Constraints, TrainingSettings

__all__ = [
    "EMPTY",
    "Constraints",
    "PlainTrainer",
    "Trainer",
    "TrainingSettings",
    "WeightLayout",
    "make_trainer",
]

# Imported on demand, because the GPU trainers need Triton. Each has `fast_trainer_type(model, settings)`.
_FAST_MODULES = {"cpu": "dimkrum.simulation.training.cpu", "cuda": "dimkrum.simulation.training.gpu"}


def make_trainer(
    model: nn.Module,
    num_clients: int,
    settings: TrainingSettings | None = None,
    device: torch.device | str = "cpu",
    *,
    fast: bool = True,
) -> Trainer:
    """The fastest trainer for this model and device; its `name` says which. `model` is copied.

    A model of your own, or a built-in one with changed or frozen layers, gets the plain loop, as does
    `fast=False`.
    """
    settings = settings or TrainingSettings()
    trainer_type: type[Trainer] | None = None
    if fast and is_stock(model) and (module := _FAST_MODULES.get(torch.device(device).type)):
        trainer_type = import_module(module).fast_trainer_type(model, settings)
    return (trainer_type or PlainTrainer)(model, num_clients, settings, device)
