"""A data set that is ready to train on."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dimkrum.options import check_name
from dimkrum.simulation.data.corpus import Rows
from dimkrum.simulation.data.labels import as_number, class_name
from dimkrum.simulation.data.text import Tokenizer
from dimkrum.simulation.data.vectors import Vectors

PREPARATION_REVISIONS = {"text": 1, "images": 1}
"""Raise one when the same rows and settings come to give other examples, shards or batches."""

_MNIST_MEAN, _MNIST_STD = 0.1307, 0.3081
_IMAGE_SIDE = 32


@dataclass(frozen=True)
class Examples:
    """Word ids (rows, max_length) or normalised images (rows, 1, 32, 32), with int64 labels."""

    inputs: Tensor
    labels: Tensor

    def __getitem__(self, rows: Tensor) -> "Examples":
        return Examples(self.inputs[rows], self.labels[rows])


@dataclass(frozen=True)
class Split:
    """`Examples` at rest. Arrays travel to worker processes by value; tensors would need shared memory."""

    inputs: np.ndarray
    labels: np.ndarray

    @classmethod
    def of_images(cls, rows: Rows) -> "Split":
        pixels = np.frombuffer(b"".join(rows.items), np.uint8).reshape(-1, 1, 28, 28)
        scaled = torch.from_numpy(pixels / np.float32(255))
        images = torch.nn.functional.interpolate(scaled, _IMAGE_SIDE, mode="bilinear")
        return cls(images.sub_(_MNIST_MEAN).div_(_MNIST_STD).numpy(), rows.labels)

    def to(self, device: torch.device) -> Examples:
        return Examples(torch.tensor(self.inputs, device=device), torch.tensor(self.labels, device=device))


@dataclass(frozen=True)
class Dataset:
    source: str
    fingerprints: dict[str, str]
    """Of the corpus and its row order, and of the paraphrases and word vectors where they are used."""
    classes: tuple[str, ...]
    train: Split
    test: Split
    vocabulary: Tokenizer | None = None
    """None for images."""
    paraphrases: tuple[Split, Split] | None = None
    """For training and for testing, each with the label of its source."""
    vectors: Vectors | None = None

    def class_of(self, label: int | str) -> int:
        """The position of a class given by name, by number (1 for "01") or, failing both, by position."""
        name = class_name(str(label))
        if name not in self.classes and (number := as_number(name)) is not None:
            if equal := [own for own in self.classes if as_number(own) == number]:
                name = equal[0] if len(equal) == 1 else name
            elif name.isdecimal() and int(name) < len(self.classes):
                return int(name)
        check_name(name, self.classes, "label")
        return self.classes.index(name)

    def differences(self, described: Mapping[str, Any]) -> list[str]:
        """The parts whose fingerprint is not that in a record's `data`. It may lack some of them."""
        recorded = described["fingerprints"]
        return [part for part, own in self.fingerprints.items() if recorded.get(part, own) != own]

    def describe(self) -> dict[str, Any]:
        """What a run's record says about its data. "chance" is the ACC of the best constant answer."""
        return {
            "source": self.source,
            "fingerprints": self.fingerprints,
            "classes": list(self.classes),
            "chance": round(100 * float(np.bincount(self.test.labels).max()) / len(self.test.labels), 2),
            "train_rows": len(self.train.labels),
            "test_rows": len(self.test.labels),
        }
