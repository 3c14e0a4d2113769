"""The trainer interface: argument checks and optimiser state, shared by every implementation."""

import copy
import dataclasses
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn

from dimkrum.simulation.models import BiRNN, TextCNN, table_name
from dimkrum.simulation.training.layout import WeightLayout
from dimkrum.simulation.training.settings import EMPTY, Constraints, TrainingSettings

STATE_VERSION = 1


class Trainer(ABC):
    """Trains clients from the global weights, and holds the optimiser state of each.

    Weights and updates are flat vectors, described by `layout`, on `device` and of `settings.dtype`.
    Inputs and labels may lie on any device; token ids may be int16, int32 or int64.

    Between calls, the whole state is `moments` and `step_counts`, with the meaning that `torch.optim` gives
    them. So one implementation can resume from another's `state_dict`.
    """

    name: str
    """Says which implementation trained the last round; record it with results."""

    def __init__(
        self, model: nn.Module, num_clients: int, settings: TrainingSettings, device: torch.device | str
    ) -> None:
        self.settings, self.num_clients = settings, num_clients
        self.device = torch.empty(0, device=device).device  # "cuda" becomes "cuda:0"
        # Frozen weights are never written, so the copy shares their memory.
        frozen = {id(p): nn.Parameter(p.detach(), False) for p in model.parameters() if not p.requires_grad}
        self.model = copy.deepcopy(model, frozen).to(self.device, settings.dtype)
        self.layout = WeightLayout(self.model)
        self._initial_weights = self.layout.flatten(self.model)
        num_moments = 2 if settings.optimizer == "adam" else 1
        self.moments = self._initial_weights.new_zeros(num_moments, num_clients, self.layout.size)
        """Adam's first and second moments, or SGD's momentum. Only ever changed in place."""
        self.step_counts = torch.zeros(num_clients, dtype=torch.int64)
        """The optimiser steps that each client has taken. On the CPU."""

    def initial_weights(self) -> Tensor:
        """The weights of the model that the trainer was made from."""
        return self._initial_weights.clone()

    def train(
        self,
        weights: Tensor,
        inputs: Tensor,
        labels: Tensor,
        *,
        round_index: int,
        clients: Sequence[int] | None = None,
        constraints: Mapping[int, Constraints] | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Train one round from `weights`, and return the (len(clients), d) updates: trained minus global.

        Args:
            inputs: (len(clients), steps, batch, ...): row i holds the batches of `clients[i]`, in order.
            labels: (len(clients), steps, batch). Slots after a client's last example are labelled `EMPTY`.
                A step's loss is `loss_of(model)` over its examples; a step with none is not taken.
            clients: whose optimiser state and dropout seed each row uses. Default: everyone, in order.
            constraints: by client, for those that do not train honestly.
            out: a contiguous tensor to write the updates to, which saves allocating one.
        """
        clients = list(range(self.num_clients) if clients is None else clients)
        constraints = constraints or {}
        if len(set(clients)) != len(clients) or not all(0 <= c < self.num_clients for c in clients):
            raise ValueError(f"clients is {clients}; they must be distinct and below {self.num_clients}")
        if not set(constraints) <= set(clients):
            raise ValueError(f"constraints name clients {sorted(constraints)}, but {clients} are training")
        if (
            labels.ndim != 3
            or 0 in labels.shape
            or len(labels) != len(clients)
            or inputs.shape[:3] != labels.shape
        ):
            raise ValueError(
                f"inputs are {tuple(inputs.shape)} and labels {tuple(labels.shape)}; "
                f"both must start with ({len(clients)} clients, steps, batch), none of them 0"
            )
        if out is None:
            out = self.moments.new_empty(len(clients), self.layout.size)
        self._check("weights", weights, (self.layout.size,))
        self._check("out", out, (len(clients), self.layout.size))
        _check_apart(out, "weights", weights)
        for constraint in constraints.values():
            for name, dtype in (("anchor", None), ("radius", None), ("gradient_mask", torch.bool)):
                if (vector := getattr(constraint, name)) is not None:
                    self._check(name, vector, (self.layout.size,), dtype)
                    _check_apart(out, name, vector)
            self._check_rows("frozen_rows", constraint.frozen_rows)
        self._check_inputs(inputs, leading_dims=3)
        self._check_labels(labels.flatten(1))

        if not self.settings.keep_optimizer_state:
            for client in clients:
                self.moments[:, client] = 0
                self.step_counts[client] = 0
        seeds = [self.settings.dropout_seed(round_index, client) for client in clients]
        by_row = [constraints.get(client, Constraints()) for client in clients]
        self._train(weights, inputs, labels, clients, seeds, by_row, out)
        self.step_counts[clients] += (labels != EMPTY).any(dim=2).sum(dim=1).cpu()
        return out

    def predict(self, weights: Tensor, inputs: Tensor) -> Tensor:
        """The class predicted for each of (examples, ...) inputs, as int64 on `device`."""
        return self.logits(weights, inputs).argmax(dim=1)

    def logits(self, weights: Tensor, inputs: Tensor) -> Tensor:
        """The (examples, classes) logits of any positive number of inputs, with dropout off."""
        self._check("weights", weights, (self.layout.size,))
        if len(inputs) == 0:
            raise ValueError("inputs holds no examples")
        self._check_inputs(inputs, leading_dims=1)
        return self._logits(weights, inputs)

    def tune_rows(
        self,
        weights: Tensor,
        rows: Sequence[int],
        tokens: Tensor,
        labels: Tensor,
        *,
        learning_rate: float,
        keep_norm: bool = True,
    ) -> Tensor:
        """Tune some embedding rows alone, as the EP attack does, and return them: (len(rows), dim).

        A fresh Adam takes one step for each of the (steps, batch, length) `tokens` and (steps, batch)
        `labels`, with dropout off. With `keep_norm`, each row is scaled back to its first norm after every
        step. Neither `weights` nor any client's optimiser state changes.
        """
        self._check("weights", weights, (self.layout.size,))
        if tokens.ndim != 3 or tokens.shape[:2] != labels.shape or 0 in labels.shape:
            raise ValueError(
                f"tokens are {tuple(tokens.shape)} and labels {tuple(labels.shape)}; "
                "they must be (steps, batch, length) and (steps, batch), none of them 0"
            )
        self._check_rows("rows", rows)
        self._check_inputs(tokens, leading_dims=2)
        self._check_labels(labels.flatten()[None])
        return self._tune_rows(weights, list(rows), tokens, labels, learning_rate, keep_norm)

    @property
    def embedding_name(self) -> str:
        """The name, in `layout`, of the model's table of word embeddings."""
        name = table_name(self.model)
        if name not in self.layout.shapes:
            raise ValueError(
                f"{type(self.model).__name__} trains no nn.Embedding, so no rows to freeze or tune"
            )
        return str(name)

    def reset(self, seed: int) -> None:
        """Forget every client's optimiser state and reseed dropout, to start another run."""
        self.settings = dataclasses.replace(self.settings, seed=seed)
        self.moments.zero_()
        self.step_counts.zero_()

    def state_dict(self) -> dict[str, Any]:
        """What a resumed run needs. As with `nn.Module.state_dict`, the tensors are not copies."""
        if not self.settings.keep_optimizer_state:
            return {"version": STATE_VERSION}
        return {"version": STATE_VERSION, "moments": self.moments, "step_counts": self.step_counts}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if state.get("version") != STATE_VERSION:
            raise ValueError(f"the trainer state has version {state.get('version')}, not {STATE_VERSION}")
        if self.settings.keep_optimizer_state:
            if "moments" not in state or state["moments"].shape != self.moments.shape:
                raise ValueError("the trainer state is for another model, optimiser or number of clients")
            self.moments.copy_(state["moments"])
            self.step_counts.copy_(state["step_counts"])

    def _check(
        self, name: str, tensor: Tensor, shape: tuple[int, ...], dtype: torch.dtype | None = None
    ) -> None:
        found = (tuple(tensor.shape), tensor.dtype, str(tensor.device))
        wanted = (shape, dtype or self.settings.dtype, str(self.device))
        if found != wanted:
            raise ValueError(f"{name} has shape, dtype and device {found}; the trainer needs {wanted}")
        if not tensor.is_contiguous():
            raise ValueError(f"{name} must be contiguous")

    # Kernels index memory by token and label, so the next three checks come before any of them runs.

    def _check_rows(self, name: str, rows: Sequence[int]) -> None:
        if len(rows):
            _check_range(name, torch.tensor(rows), self.layout.shapes[self.embedding_name][0])

    def _check_inputs(self, inputs: Tensor, leading_dims: int) -> None:
        if not isinstance(self.model, TextCNN | BiRNN):
            return
        shortest = max(self.model.windows) if isinstance(self.model, TextCNN) else 1
        if inputs.ndim != leading_dims + 1 or inputs.shape[-1] < shortest:
            raise ValueError(
                f"the tokens are {tuple(inputs.shape)}; this model needs {leading_dims + 1} dimensions, "
                f"the last padded to at least {shortest}"
            )
        _check_range("token ids", inputs, self.model.embedding.num_embeddings)

    def _check_labels(self, labels: Tensor) -> None:
        """`labels` has one row for each client."""
        filled = labels != EMPTY
        if (filled[:, 1:] & ~filled[:, :-1]).any():
            raise ValueError("labels has an example after an EMPTY slot; empty slots must come last")
        if num_classes := getattr(self.model, "num_classes", None):
            _check_range("labels", labels * filled, num_classes)

    @abstractmethod
    def _train(
        self,
        weights: Tensor,
        inputs: Tensor,
        labels: Tensor,
        clients: list[int],
        seeds: list[int],
        constraints: list[Constraints],
        out: Tensor,
    ) -> None:
        """Fill `out` and advance `moments`, but not `step_counts`. The lists have one entry for each row."""

    @abstractmethod
    def _logits(self, weights: Tensor, inputs: Tensor) -> Tensor: ...

    @abstractmethod
    def _tune_rows(
        self,
        weights: Tensor,
        rows: list[int],
        tokens: Tensor,
        labels: Tensor,
        learning_rate: float,
        keep_norm: bool,
    ) -> Tensor: ...


def _check_range(name: str, indices: Tensor, limit: int) -> None:
    if indices.is_floating_point():
        raise ValueError(f"{name} are {indices.dtype}; they must be integers")
    if indices.numel():
        lowest, highest = torch.stack(indices.aminmax()).tolist()
        if lowest < 0 or highest >= limit:
            raise ValueError(f"{name} run from {lowest} to {highest}; this model takes 0 to {limit - 1}")


def _check_apart(out: Tensor, name: str, vector: Tensor) -> None:
    if -vector.nbytes < vector.data_ptr() - out.data_ptr() < out.nbytes:
        raise ValueError(f"out overlaps {name}, which is read while out is written; pass a copy")
