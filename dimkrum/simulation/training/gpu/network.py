"""Forward and backward passes of a text model for several clients at once, without autograd.

Every model starts with a linear map of each token's embedding, so that map is applied once to each distinct
token of a batch. An encoder turns those projected tokens into features, and the head classifies them.
"""

from typing import Any, Protocol

import torch
import triton
from torch import Tensor

from dimkrum.simulation.models import PAD, BiRNN, TextCNN, text_lengths
from dimkrum.simulation.training.gpu.kernels.loss import loss_gradient_kernel
from dimkrum.simulation.training.gpu.packing import Packing, affine, input_width, round_up
from dimkrum.simulation.training.gpu.plan import Texts, TokenPlan
from dimkrum.simulation.training.layout import WeightLayout

Matrices = dict[str, Tensor]

EVALUATION_BATCH = 8192


class Encoder(Protocol):
    num_features: int

    def matrices(self, positions: dict[str, Tensor]) -> Matrices:
        """The flat positions of its packed matrices. The one named "input" projects tokens."""

    def unrolled_length(self, longest: int) -> int:
        """What to pass as `Texts.longest`. Coarse, because each value has its own CUDA graph."""

    def forward(
        self, texts: Texts, projected: Tensor, matrices: Matrices, features: Tensor, *, training: bool
    ) -> Any:
        """Write the features, after dropout, and return what `backward` needs."""

    def backward(
        self, texts: Texts, saved: Any, feature_gradients: Tensor, matrices: Matrices, gradients: Matrices
    ) -> Tensor:
        """Return the gradient of `projected`, and write those of its matrices other than "input"."""


class Network:
    """`operand_dtype` is the type of everything that enters or leaves a matrix product."""

    def __init__(
        self, model: TextCNN | BiRNN, encoder: Encoder, layout: WeightLayout, operand_dtype: torch.dtype
    ) -> None:
        self.encoder, self.operand_dtype = encoder, operand_dtype
        self.hidden, self.num_classes, self.dropout = model.hidden or 0, model.num_classes, model.dropout
        self.device = model.embedding.weight.device
        positions = layout.views(torch.arange(layout.size, dtype=torch.int32, device=self.device))
        matrices = encoder.matrices(positions)
        heights = {"hidden": input_width(self.hidden)} if self.hidden else {}
        for name, height in (heights | {"output": round_up(self.num_classes)}).items():
            matrices[name] = affine(positions[f"head.{name}.weight"], positions[f"head.{name}.bias"], height)
        self.packing = Packing(positions["embedding.weight"], matrices)

    def new_features(self, clients: int, batch: int) -> Tensor:
        size = self.encoder.num_features
        features = torch.zeros(
            clients, batch, input_width(size), dtype=self.operand_dtype, device=self.device
        )
        features[..., size].fill_(1)
        return features

    def backpropagate(
        self,
        plan: TokenPlan,
        texts: Texts,
        embedded: Tensor,
        features: Tensor,
        matrices: Matrices,
        gradients: Matrices,
    ) -> Tensor:
        """Write the matrices' `gradients` for the plan's current step, and return that of `embedded`."""
        projected = torch.bmm(embedded, matrices["input"].mT)
        saved = self.encoder.forward(texts, projected, matrices, features, training=True)
        del projected  # its gradient can take its memory, which is still in the cache
        feature_gradients = self._backpropagate_head(plan, features, matrices, gradients)
        projected_gradients = self.encoder.backward(texts, saved, feature_gradients, matrices, gradients)
        embedded_gradients = torch.bmm(projected_gradients, matrices["input"])
        torch.bmm(projected_gradients.mT, embedded, out=gradients["input"])
        return embedded_gradients

    def _backpropagate_head(
        self, plan: TokenPlan, features: Tensor, matrices: Matrices, gradients: Matrices
    ) -> Tensor:
        clients, batch, _ = features.shape
        first_layer, output = "hidden" if self.hidden else "output", matrices["output"]
        class_width, hidden_width = output.shape[1], input_width(self.hidden)
        activations = torch.bmm(features, matrices[first_layer].mT)
        logit_gradients = features.new_empty(clients, batch, class_width)
        activation_gradients = torch.empty_like(activations) if self.hidden else logit_gradients
        loss_gradient_kernel[batch, clients](
            activations, output, plan.labels, plan.sizes, plan.step, logit_gradients, activation_gradients,
            output.stride(0), self.num_classes, self.hidden, hidden_width, class_width,
            triton.next_power_of_2(hidden_width), triton.next_power_of_2(class_width),
        )  # fmt: skip
        if self.hidden:
            torch.bmm(logit_gradients.mT, activations, out=gradients["output"])
        torch.bmm(activation_gradients.mT, features, out=gradients[first_layer])
        return torch.bmm(activation_gradients, matrices[first_layer])

    def logits(self, weights: Tensor, tokens: Tensor) -> Tensor:
        """With the whole vocabulary projected, token ids serve as slots and no plan is needed."""
        packing = self.packing
        packed = packing.pack_weights(weights).to(self.operand_dtype)
        table, matrices = packing.table(packed), packing.matrices(packed[None, packing.matrix_start :])
        table[PAD].zero_()
        table[:, packing.embedding_dim].fill_(1)
        projected = torch.bmm(table[None], matrices["input"].mT)
        zero = torch.zeros(1, dtype=torch.int64, device=self.device)
        lengths = text_lengths(tokens)
        longest = self.encoder.unrolled_length(int(lengths.max()))
        logits = []
        for batch, sizes in zip(tokens.split(EVALUATION_BATCH), lengths.split(EVALUATION_BATCH), strict=True):
            texts = Texts(batch.int().contiguous()[None, None], sizes.int(), zero, zero, 0.0, longest)
            inputs = self.new_features(1, len(batch))
            self.encoder.forward(texts, projected, matrices, inputs, training=False)
            if self.hidden:
                inputs = torch.bmm(inputs, matrices["hidden"].mT).relu_()
                inputs[..., self.hidden].fill_(1)
            logits.append(torch.bmm(inputs, matrices["output"].mT)[0, :, : self.num_classes])
        return torch.cat(logits).to(weights.dtype)
