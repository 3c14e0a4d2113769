"""Where each tensor of a model lies in its flat weight vector."""

import torch
from torch import Tensor, nn


class WeightLayout:
    """A model's trained parameters and floating-point saved buffers, end to end in `state_dict` order.

    A tied tensor appears once, under its first name. Frozen parameters and integer buffers are left out.
    """

    def __init__(self, model: nn.Module) -> None:
        self.shapes: dict[str, torch.Size] = {}
        self.slices: dict[str, slice] = {}
        self.size = 0
        seen = {id(parameter) for parameter in model.parameters() if not parameter.requires_grad}
        for name, tensor in model.state_dict(keep_vars=True).items():
            if isinstance(tensor, Tensor) and tensor.is_floating_point() and id(tensor) not in seen:
                seen.add(id(tensor))
                self.shapes[name] = tensor.shape
                self.slices[name] = slice(self.size, self.size + tensor.numel())
                self.size += tensor.numel()

    def views(self, flat: Tensor) -> dict[str, Tensor]:
        """Named views of a (..., size) tensor. Leading dimensions are kept and nothing is copied."""
        return {
            name: flat[..., where].view((*flat.shape[:-1], *self.shapes[name]))
            for name, where in self.slices.items()
        }

    def by_client(self, updates: Tensor) -> list[dict[str, Tensor]]:
        """Named views of each row of a (clients, size) tensor."""
        layers = self.views(updates)
        return [dict(zip(layers, tensors, strict=True)) for tensors in zip(*layers.values(), strict=True)]

    def flatten(self, model: nn.Module) -> Tensor:
        """A copy of the model's weights, as one vector."""
        state = model.state_dict()
        return torch.cat([state[name].reshape(-1) for name in self.shapes])

    def load(self, model: nn.Module, flat: Tensor) -> None:
        """Copy a weight vector into the model."""
        state = model.state_dict()
        for name, view in self.views(flat).items():
            state[name].copy_(view)
