"""The plain loop: one client after another, with autograd and `torch.optim`. It defines the result."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from dimkrum.simulation.models import loss_of, turn_off_dropout
from dimkrum.simulation.training.base import Trainer
from dimkrum.simulation.training.settings import ADAM_BETAS, ADAM_EPSILON, EMPTY, Constraints

EVALUATION_BATCH = 256


class PlainTrainer(Trainer):
    """Trains any module that maps a batch of inputs to logits.

    Fast trainers extend it, and inherit whatever they do not speed up.
    """

    name = "plain"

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
        self.model.train()
        # Integer buffers are not among the weights, so they must not pass from one client to the next.
        counters = [(b, b.clone()) for b in self.model.buffers() if not b.is_floating_point()]
        for row, client in enumerate(clients):
            self.layout.load(self.model, weights)
            with self._seeded(seeds[row]), self._matmul_precision():
                self._train_client(client, inputs[row], labels[row], constraints[row])
            torch.sub(self.layout.flatten(self.model), weights, out=out[row])
            for buffer, initial in counters:
                buffer.copy_(initial)

    def _train_client(self, client: int, inputs: Tensor, labels: Tensor, constraints: Constraints) -> None:
        parameters = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        optimizer = self._optimizer(client, parameters)
        anchor, radius, mask = (
            {} if vector is None else self.layout.views(vector)
            for vector in (constraints.anchor, constraints.radius, constraints.gradient_mask)
        )
        frozen_in = self.embedding_name if constraints.frozen_rows else None

        for loss in self._losses(inputs, labels):
            if constraints.penalty:
                distance = sum((p - anchor[name]).square().sum() for name, p in parameters.items())
                loss = loss + constraints.penalty * distance
            loss.backward()
            for name, parameter in parameters.items():
                if parameter.grad is not None and mask:
                    parameter.grad *= mask[name]
                if parameter.grad is not None and name == frozen_in:
                    parameter.grad[list(constraints.frozen_rows)] = 0
            optimizer.step()
            optimizer.zero_grad()
            if radius:
                for name, parameter in parameters.items():
                    parameter.detach().clamp_(anchor[name] - radius[name], anchor[name] + radius[name])

    def _optimizer(self, client: int, parameters: dict[str, nn.Parameter]) -> torch.optim.Optimizer:
        """An optimiser whose state tensors are views of the client's `moments`."""
        settings = self.settings
        moments = self.layout.views(self.moments[:, client])
        optimizer: torch.optim.Optimizer
        if settings.optimizer == "sgd":
            optimizer = torch.optim.SGD(parameters.values(), settings.learning_rate, settings.momentum)
            for name, parameter in parameters.items():
                optimizer.state[parameter] = {"momentum_buffer": moments[name][0]}
        else:
            optimizer = torch.optim.Adam(
                parameters.values(), settings.learning_rate, ADAM_BETAS, ADAM_EPSILON
            )
            for name, parameter in parameters.items():
                first, second = moments[name]
                step = self.step_counts[client].float()
                optimizer.state[parameter] = {"step": step, "exp_avg": first, "exp_avg_sq": second}
        return optimizer

    def _losses(self, inputs: Tensor, labels: Tensor) -> Iterator[Tensor]:
        """The loss of each batch that holds an example, at the model's weights of that moment."""
        sizes = (labels != EMPTY).sum(dim=1).tolist()
        inputs, labels = self._as_model_input(inputs), labels.to(self.device, torch.int64)
        for step, size in enumerate(sizes):
            if size:
                yield loss_of(self.model)(self._forward(inputs[step, :size]), labels[step, :size])

    @torch.no_grad()
    def _logits(self, weights: Tensor, inputs: Tensor) -> Tensor:
        self.layout.load(self.model, weights)
        self.model.eval()
        with self._matmul_precision():
            return torch.cat([self._forward(self._as_model_input(b)) for b in inputs.split(EVALUATION_BATCH)])

    def _tune_rows(
        self,
        weights: Tensor,
        rows: list[int],
        tokens: Tensor,
        labels: Tensor,
        learning_rate: float,
        keep_norm: bool,
    ) -> Tensor:
        self.layout.load(self.model, weights)
        turn_off_dropout(self.model)
        table = self.model.get_parameter(self.embedding_name)
        tuned = table.detach()[rows]
        norms = tuned.norm(dim=1, keepdim=True)
        optimizer = torch.optim.Adam([tuned], learning_rate, ADAM_BETAS, ADAM_EPSILON)
        with self._matmul_precision():
            for loss in self._losses(tokens, labels):
                tuned.grad = torch.autograd.grad(loss, table)[0][rows]
                optimizer.step()
                if keep_norm:
                    tuned.copy_(nn.functional.normalize(tuned, dim=1) * norms)
                table.detach()[rows] = tuned
        return tuned.detach()

    def _as_model_input(self, inputs: Tensor) -> Tensor:
        return inputs.to(self.device, self.settings.dtype if inputs.is_floating_point() else torch.int64)

    def _forward(self, batch: Tensor) -> Tensor:
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.settings.precision == "bfloat16"):
            return self.model(batch).to(self.settings.dtype)

    @contextmanager
    def _seeded(self, seed: int) -> Iterator[None]:
        """Seed dropout without disturbing the caller's random numbers."""
        on_gpu = self.device.type == "cuda"
        with torch.random.fork_rng([self.device] if on_gpu else []):
            generator = (
                torch.cuda.default_generators[self.device.index] if on_gpu else torch.default_generator
            )
            generator.manual_seed(seed)
            yield

    @contextmanager
    def _matmul_precision(self) -> Iterator[None]:
        """Allow TF32 only where the settings do; left alone, cuDNN would use it for float32."""
        # Not `allow_tf32`, which raises once a caller has set `fp32_precision`.
        cudnn: Any = torch.backends.cudnn
        libraries = (torch.backends.cuda.matmul, cudnn.conv, cudnn.rnn)
        before = [library.fp32_precision for library in libraries]
        for library in libraries:
            library.fp32_precision = "tf32" if self.settings.precision in ("tf32", "bfloat16") else "ieee"
        try:
            yield
        finally:
            for library, precision in zip(libraries, before, strict=True):
                library.fp32_precision = precision
