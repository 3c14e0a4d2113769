"""The CPU fast path for the built-in text models: csrc/training runs one client on each thread.

Each `SimpleNamespace` is a struct of csrc/training/training.h.
"""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import torch
from torch import Tensor, nn

from dimkrum.ops.native import cpu_kernels
from dimkrum.simulation.models import BiGRU, BiLSTM, BiRNN, TextCNN
from dimkrum.simulation.training.base import Trainer
from dimkrum.simulation.training.idle_adam import MAX_TERMS, adam_tables
from dimkrum.simulation.training.settings import EMPTY, Constraints, TrainingSettings

_ENCODERS = (TextCNN, BiGRU, BiLSTM)

# Each distinct token of a batch is projected once, so large batches share more. An RNN's memory grows with
# every token of the batch, though.
_CNN_EVALUATION_BATCH = 8192
_RNN_EVALUATION_BATCH = 64


def fast_trainer_type(model: nn.Module, settings: TrainingSettings) -> type[Trainer] | None:
    return CpuTrainer if type(model) in _ENCODERS and settings.optimizer == "adam" else None


class CpuTrainer(Trainer):
    """The result does not depend on the number of threads."""

    name = "cpu"
    model: TextCNN | BiRNN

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
        kernels, model = cpu_kernels("training"), self._describe(weights)
        steps_taken = self.step_counts[clients].tolist()
        tables = self._tables(max(steps_taken) + labels.shape[1], self.settings.learning_rate)

        def train_row(row: int) -> None:
            limits = constraints[row]
            client = SimpleNamespace(
                update=out[row],
                first_moment=self.moments[0, clients[row]],
                second_moment=self.moments[1, clients[row]],
                anchor=limits.anchor,
                radius=limits.radius,
                gradient_mask=self._gradient_mask(limits),
                steps_taken=steps_taken[row],
                dropout_seed=seeds[row],
            )
            examples = _examples(inputs[row], labels[row])
            kernels.train(model, examples, tables, client, self.model.dropout, limits.penalty)

        # Clients with an anchor take longest, so they start first.
        _in_parallel(train_row, sorted(range(len(clients)), key=lambda row: constraints[row].anchor is None))

    def _logits(self, weights: Tensor, inputs: Tensor) -> Tensor:
        kernels, model = cpu_kernels("training"), self._describe(weights)
        logits = weights.new_empty(len(inputs), self.model.num_classes)
        batch_size = _CNN_EVALUATION_BATCH if isinstance(self.model, TextCNN) else _RNN_EVALUATION_BATCH
        share = -(-len(inputs) // torch.get_num_threads())

        def evaluate_share(first: int) -> None:
            tokens = _as_native(inputs[first : first + share], torch.int32)
            count, length = tokens.shape
            examples = SimpleNamespace(
                tokens=tokens, labels=None, count=count, length=length, batch_size=batch_size
            )
            kernels.evaluate(model, examples, logits[first].data_ptr())

        _in_parallel(evaluate_share, range(0, len(inputs), share))
        return logits

    def _tune_rows(
        self,
        weights: Tensor,
        rows: list[int],
        tokens: Tensor,
        labels: Tensor,
        learning_rate: float,
        keep_norm: bool,
    ) -> Tensor:
        tuned = weights.new_empty(len(rows), self.model.embedding.embedding_dim)
        cpu_kernels("training").tune_rows(
            self._describe(weights),
            _examples(tokens, labels),
            self._tables(len(labels), learning_rate),
            SimpleNamespace(
                tokens=torch.tensor(rows, dtype=torch.int64),
                count=len(rows),
                keep_norm=bool(keep_norm),
                values=tuned,
            ),
        )
        return tuned

    def _describe(self, weights: Tensor) -> SimpleNamespace:
        model, kernels = self.model, cpu_kernels("training")
        width, windows = (
            (model.filters, model.windows) if isinstance(model, TextCNN) else (model.state_size, ())
        )
        return SimpleNamespace(
            weights=weights,
            num_weights=len(weights),
            encoder=getattr(kernels.Encoder, type(model).__name__),
            is_float64=weights.dtype == torch.float64,
            in_16_bits=self.settings.precision == "bfloat16" and kernels.offers_16_bits(),
            vocab_size=model.embedding.num_embeddings,
            embedding_dim=model.embedding.embedding_dim,
            width=width,
            hidden=model.hidden or 0,
            num_classes=model.num_classes,
            windows=torch.tensor(windows, dtype=torch.int64),
            num_windows=len(windows),
        )

    def _tables(self, last_step: int, learning_rate: float) -> SimpleNamespace:
        tables = adam_tables(last_step, learning_rate, self.settings.dtype)
        return SimpleNamespace(**tables._asdict(), max_terms=MAX_TERMS)

    def _gradient_mask(self, constraints: Constraints) -> Tensor | None:
        """The client's mask and frozen rows together, as zeros and ones."""
        if constraints.gradient_mask is not None:
            mask = constraints.gradient_mask.to(self.settings.dtype)
        elif constraints.frozen_rows:
            mask = self.moments.new_ones(self.layout.size)
        else:
            return None
        self.layout.views(mask)[self.embedding_name][list(constraints.frozen_rows)] = 0
        return mask


def _examples(tokens: Tensor, labels: Tensor) -> SimpleNamespace:
    """For one client's (steps, batch, length) tokens."""
    count = int((labels != EMPTY).sum())
    _, batch_size, length = tokens.shape
    tokens, labels = _as_native(tokens, torch.int32), _as_native(labels, torch.int64)
    return SimpleNamespace(tokens=tokens, labels=labels, count=count, length=length, batch_size=batch_size)


def _as_native(tensor: Tensor, dtype: torch.dtype) -> Tensor:
    return tensor.to("cpu", dtype).contiguous()


def _in_parallel(job: Callable[[int], None], items: Iterable[int]) -> None:
    # On Ctrl-C, map cancels the jobs that have not started.
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(job, items))
