"""The fast trainer for CUDA devices. It needs Triton, whose interpreter also runs it on the CPU in tests."""

from torch import nn

from dimkrum.simulation.models import BiRNN, TextCNN
from dimkrum.simulation.training.gpu.packing import ALIGNMENT
from dimkrum.simulation.training.gpu.trainer import GpuTrainer
from dimkrum.simulation.training.settings import TrainingSettings

__all__ = ["GpuTrainer", "fast_trainer_type"]

MAX_BLOCK = 2**14
"""One Triton program holds a whole output layer, or a whole embedding row."""


def fast_trainer_type(model: nn.Module, settings: TrainingSettings) -> type[GpuTrainer] | None:
    """`GpuTrainer` if it computes what the plain loop would for this stock model, else None."""
    if not isinstance(model, TextCNN | BiRNN) or settings.optimizer != "adam":
        return None
    output_layer = max(model.num_classes, ALIGNMENT) * (model.hidden or 1)
    return GpuTrainer if max(output_layer, model.embedding.embedding_dim) <= MAX_BLOCK else None
