"""TextCNN's encoder."""

from itertools import accumulate

import torch
import triton
from torch import Tensor

from dimkrum.simulation.models import TextCNN
from dimkrum.simulation.training.gpu.kernels.pool import pool_kernel, unpool_kernel
from dimkrum.simulation.training.gpu.network import Matrices
from dimkrum.simulation.training.gpu.packing import affine
from dimkrum.simulation.training.gpu.plan import Texts

_POOL_STARTS, _POOL_FILTERS, _POOL_WARPS = 8, 128, 2
_UNPOOL_PAIRS, _UNPOOL_SLOTS, _UNPOOL_WARPS = 8192, 256, 4  # pairs of examples that a program compares


class ConvolutionEncoder:
    def __init__(self, model: TextCNN) -> None:
        self.filters, self.windows = model.filters, model.windows
        self.num_features = self.filters * len(self.windows)
        device = model.embedding.weight.device
        self._first_tap = torch.tensor([0, *accumulate(self.windows)], dtype=torch.int32, device=device)
        columns = [
            (index * self.filters + filter_, tap)
            for index, window in enumerate(self.windows)
            for tap in range(window)
            for filter_ in range(self.filters)
        ]
        self._column_feature, self._column_tap = (
            torch.tensor(values, dtype=torch.int32, device=device) for values in zip(*columns, strict=True)
        )

    def matrices(self, positions: dict[str, Tensor]) -> Matrices:
        taps = [
            affine(weight, positions[f"convs.{index}.bias"] if tap == 0 else None)
            for index in range(len(self.windows))
            for tap, weight in enumerate(positions[f"convs.{index}.weight"].unbind(2))
        ]
        return {"input": torch.cat(taps)}

    def unrolled_length(self, longest: int) -> int:
        return 0  # each program loops over its own text

    def forward(
        self, texts: Texts, projected: Tensor, matrices: Matrices, features: Tensor, *, training: bool
    ) -> tuple[Tensor, int]:
        _, clients, batch, length = texts.slots.shape
        capacity, starts = projected.shape[1], torch.empty_like(features, dtype=torch.int32)
        num_blocks = len(self.windows) * triton.cdiv(self.filters, _POOL_FILTERS)
        pool_kernel[batch, num_blocks, clients](
            projected, texts.slots, texts.lengths, texts.step, texts.seeds, self._first_tap, features, starts,
            capacity, length, texts.dropout, self.filters, len(self.windows), sum(self.windows),
            max(self.windows), features.shape[2], _POOL_STARTS, _POOL_FILTERS, num_warps=_POOL_WARPS,
        )  # fmt: skip
        return starts, capacity

    def backward(
        self,
        texts: Texts,
        saved: tuple[Tensor, int],
        feature_gradients: Tensor,
        matrices: Matrices,
        gradients: Matrices,
    ) -> Tensor:
        starts, capacity = saved
        _, clients, batch, length = texts.slots.shape
        num_columns = len(self._column_tap)
        transposed = feature_gradients.new_empty(clients, num_columns, capacity)
        block_batch = triton.next_power_of_2(batch)
        block_columns = min(64, max(1, _UNPOOL_PAIRS // block_batch**2))
        unpool_kernel[triton.cdiv(num_columns, block_columns), clients](
            feature_gradients, starts, texts.slots, texts.step, self._column_feature, self._column_tap,
            transposed, capacity, batch, length, texts.dropout, num_columns, starts.shape[2],
            block_columns, block_batch, _UNPOOL_SLOTS, num_warps=_UNPOOL_WARPS,
        )  # fmt: skip
        return transposed.mT
