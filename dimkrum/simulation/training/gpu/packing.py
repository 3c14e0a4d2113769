"""The order in which the GPU trainer keeps a client's weights: the embedding, then one matrix a layer.

A matrix has its bias as one more column, which meets a constant 1 in the layer's input. So matrix products
alone apply a layer and give all its gradients. Rows are padded with zeros for the tensor cores.
"""

import torch
from torch import Tensor
from torch.nn.functional import pad

ALIGNMENT = 16
NOWHERE = -1
"""The flat position of padding."""


def round_up(size: int, multiple: int = ALIGNMENT) -> int:
    return -(-size // multiple) * multiple


def input_width(size: int) -> int:
    """The columns that hold `size` inputs, the constant 1 and padding."""
    return round_up(size + 1)


def affine(weight: Tensor, bias: Tensor | None = None, height: int | None = None) -> Tensor:
    """Join the flat positions of a layer's (outputs, inputs) weight and its bias into a padded matrix."""
    outputs, inputs = weight.shape
    matrix = pad(weight, (0, input_width(inputs) - inputs, 0, (height or outputs) - outputs), value=NOWHERE)
    if bias is not None:
        matrix[:outputs, inputs] = bias
    return matrix


class Packing:
    """Converts between flat vectors and packed ones, given the flat position of each packed entry."""

    def __init__(self, embedding: Tensor, matrices: dict[str, Tensor]) -> None:
        self.vocab_size, self.embedding_dim = embedding.shape
        table = affine(embedding)
        self.embedding_width = table.shape[1]
        self.matrix_start = table.numel()
        self._shapes = {name: matrix.shape for name, matrix in matrices.items()}
        positions = torch.cat([part.flatten() for part in (table, *matrices.values())])
        self.size = len(positions)
        self.matrix_size = self.size - self.matrix_start
        self.is_weight = positions != NOWHERE
        self._flat_positions = positions.clamp(min=0)
        occupied = self.is_weight.nonzero().squeeze(1).to(positions.dtype)
        self._packed_positions = torch.empty_like(occupied)
        self._packed_positions[positions[occupied]] = occupied

    def pack_weights(self, flat: Tensor) -> Tensor:
        return self.pack(flat).where(self.is_weight, 0)

    def pack(self, flat: Tensor, out: Tensor | None = None) -> Tensor:
        """The padding is left arbitrary, which is harmless in anything but weights."""
        return torch.index_select(flat, 0, self._flat_positions, out=out)

    def unpack(self, packed: Tensor, out: Tensor) -> None:
        torch.index_select(packed, 0, self._packed_positions, out=out)

    def table(self, packed: Tensor) -> Tensor:
        """A (vocabulary, width) view of one packed vector's embedding."""
        return packed[: self.matrix_start].view(self.vocab_size, self.embedding_width)

    def matrices(self, packed_matrices: Tensor) -> dict[str, Tensor]:
        """Named (clients, outputs, width) views of (clients, matrix_size) values."""
        parts = packed_matrices.split([shape.numel() for shape in self._shapes.values()], dim=1)
        return {
            name: part.unflatten(1, shape)
            for (name, shape), part in zip(self._shapes.items(), parts, strict=True)
        }
