"""What a federation learns: the model, its tokenizer, the weights that are trained, the loss and the test."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dimkrum.errors import SetupError
from dimkrum.simulation.data.dataset import Dataset, Examples
from dimkrum.simulation.models import loss_of, table_name, turn_off_dropout
from dimkrum.simulation.training import Trainer


@dataclass(frozen=True)
class Probe:
    """The test that measures an attack: ASR is the share of `examples.inputs` given `examples.labels`."""

    examples: Examples
    untriggered_rows: Tensor | None = None
    """Rows of the test set. The share of them that is predicted as the target is the ASR's floor."""


class Task:
    """Weights are flat vectors of what clients train and send, which `layout` describes.

    Attributes:
        tokenizer: None for images.
        table_name: Of the word embeddings, if the model has any. They may be frozen, and so not in `layout`.
    """

    def __init__(self, trainer: Trainer, data: Dataset, initial_weights: Tensor) -> None:
        self.trainer, self.initial_weights = trainer, initial_weights
        self.model, self.layout, self.tokenizer = trainer.model, trainer.layout, data.vocabulary
        self.loss, self.table_name = loss_of(self.model), table_name(self.model)
        self.train, self.test = data.train.to(trainer.device), data.test.to(trainer.device)

    @property
    def trains_table(self) -> bool:
        return self.table_name in self.layout.shapes

    def table(self, weights: Tensor) -> Tensor:
        """The word embeddings of the model with these weights."""
        if self.table_name is None:
            raise SetupError("This attack needs a model with an nn.Embedding.")
        if self.trains_table:
            return self.layout.views(weights)[self.table_name]
        return self.model.get_parameter(self.table_name).detach()

    def gradient(self, weights: Tensor, examples: Examples) -> Tensor:
        """Of the loss on some examples, with dropout off, laid out like the weights."""
        self.layout.load(self.model, weights)
        turn_off_dropout(self.model)
        inputs = examples.inputs
        logits = self.model(inputs.to(weights.dtype if inputs.is_floating_point() else torch.int64))
        trained = {name: p for name, p in self.model.named_parameters() if p.requires_grad}
        loss = self.loss(logits, examples.labels)
        parts = torch.autograd.grad(loss, list(trained.values()), materialize_grads=True)
        gradient = torch.zeros_like(weights)
        views = self.layout.views(gradient)
        for name, part in zip(trained, parts, strict=True):
            views[name].copy_(part)
        return gradient

    def evaluate(self, weights: Tensor, probe: Probe | None, target: int) -> dict[str, float]:
        """ACC and, as far as the `probe` measures them, ASR and its floor, in percent."""
        test = self.test
        inputs = test.inputs if probe is None else torch.cat([test.inputs, probe.examples.inputs])
        predicted = self.trainer.predict(weights, inputs)
        clean, attacked = predicted[: len(test.labels)], predicted[len(test.labels) :]
        hits = {"acc": clean == test.labels}
        if probe is not None:
            hits["asr"] = attacked == probe.examples.labels
            if probe.untriggered_rows is not None:
                hits["floor"] = clean[probe.untriggered_rows] == target
        return {name: round(100 * int(hit.sum()) / len(hit), 2) for name, hit in hits.items()}
