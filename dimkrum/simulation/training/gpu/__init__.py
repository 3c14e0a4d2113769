"""The fast trainer for CUDA devices. It needs Triton, whose interpreter also runs it on the CPU in tests."""

from torch import nn

from dimkrum.simulation.models import BiRNN, TextCNN
from dimkrum.simulation.training.gpu.trainer import GpuTrainer
from dimkrum.simulation.training.settings import TrainingSettings

__all__ = ["GpuTrainer", "fast_trainer_type"]


def fast_trainer_type(model: nn.Module, settings: TrainingSettings) -> type[GpuTrainer] | None:
    """`GpuTrainer` if it computes what the plain loop would for this stock model, else None."""
    supported = isinstance(model, TextCNN | BiRNN) and settings.optimizer == "adam"
    return GpuTrainer if supported else None
