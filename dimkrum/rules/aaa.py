"""Attack-adaptive aggregation (Wan and Chen, 2021): a small trained network attends to the honest clients."""

import os
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from dimkrum import ops
from dimkrum.options import check_number, check_whole
from dimkrum.rules.base import Outcome, Round, Rule
from dimkrum.rules.offsets import Offsets
from dimkrum.storage import load_state, save_state
from dimkrum.updates import Cohort, read_cohort
from dimkrum.updates.structure import Name

NETWORK_VERSION = 1
COMPONENTS = 10  # per tensor
PASSES = 5
SHARPNESS = 10.0
TRAINING_CUTOFF = 0.01


@dataclass(eq=False)
class AAA(Rule):
    """Weights clients by a network's attention, which `result.scores` holds.

    Record `AAA.features` in rounds whose attackers are known, and give them to `AAA.train`. A network
    fits one architecture.

    Attributes:
        network: What `AAA.train` returned, or the file that `save_network` wrote.
        cutoff: Attention up to this becomes 0 (epsilon). It must be well below 1 / n.
    """

    name = "aaa"
    holds_many_tables = True
    network: Mapping[str, Any] | str | os.PathLike[str] = field(repr=False)
    cutoff: float = 0.005

    def __post_init__(self) -> None:
        check_number("cutoff", self.cutoff, most=1)
        saved = load_state(self.network) if isinstance(self.network, (str, os.PathLike)) else self.network
        if not isinstance(saved, Mapping) or saved.keys() != {"version", "first", "second"}:
            raise ValueError("network must be what AAA.train returned, or a file from AAA.save_network")
        if saved["version"] != NETWORK_VERSION:
            raise ValueError(
                f"network has version {saved['version']!r}, and this dimkrum reads version {NETWORK_VERSION}"
            )
        self._saved = dict(saved)
        self._layers = [saved[name].detach().to("cpu", torch.float64) for name in ("first", "second")]

    def save_network(self, path: str | os.PathLike[str]) -> None:
        save_state(path, self._saved)

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        features = _features(cohort)
        if (width := self._layers[0].shape[1]) != features.shape[1]:
            raise ValueError(
                f"network was trained on another model: it takes {width} features, "
                f"and these updates give {features.shape[1]}"
            )
        attention = _attend(self._layers, features, self.cutoff)[0].numpy()
        shares = attention / attention.sum() if attention.any() else attention
        vector = Offsets(cohort.matrix, cohort.origin("AAA")).sum(shares)
        return Outcome(vector, shares.nonzero()[0].tolist(), shares)

    @staticmethod
    def features(
        updates: Any,
        global_weights: Any = None,
        kind: str = "delta",
        *,
        buffers: Iterable[Name] | None = None,
        ties: Iterable[Iterable[Name]] | None = None,
    ) -> Tensor:
        """(n, D) float64 on the CPU: what the network sees of one round, whose clients must all be valid."""
        cohort = read_cohort(updates, None, global_weights, kind, None, buffers, ties).with_masks()
        for place, reason in cohort.rejected.items():
            raise ValueError(f"updates[{place}] cannot be used: {reason}")
        return _features(cohort)

    @staticmethod
    @torch.inference_mode(False)  # which also turns gradients on
    def train(
        features: Tensor,
        benign: Tensor,
        epochs: int = 500,
        seed: int | None = None,
        *,
        hidden: int = 32,
        batch_size: int = 32,
        learning_rate: float = 1e-4,
    ) -> dict[str, Any]:
        """A network that draws the query to the mean of the benign clients' features.

        Args:
            features: (rounds, n, D), stacked from `AAA.features`.
            benign: (rounds, n) booleans, with at least one True in each round.
        """
        check_whole("epochs", epochs)
        check_whole("seed", seed, optional=True)
        check_whole("hidden", hidden, 1)
        check_whole("batch_size", batch_size, 1)
        check_number("learning_rate", learning_rate, positive=True)
        features, honest = (
            torch.as_tensor(values, dtype=torch.float32, device="cpu").detach()
            for values in (features, benign)
        )
        if (
            features.ndim != 3
            or not features.numel()
            or honest.shape != features.shape[:2]
            or not honest.any(1).all()
        ):
            raise ValueError(
                "features must be (rounds, n, D), and benign (rounds, n) with a benign client in each round; "
                f"got shapes {tuple(features.shape)} and {tuple(honest.shape)}"
            )
        if not features.isfinite().all():
            raise ValueError("features must be finite in float32")
        honest = honest[..., None]
        targets, width = (features * honest).sum(1) / honest.sum(1), features.shape[2]
        generator = torch.Generator("cpu")
        generator.seed() if seed is None else generator.manual_seed(int(seed))
        layers = [
            features.new_empty(rows, columns)
            .uniform_(-(columns**-0.5), columns**-0.5, generator=generator)
            .requires_grad_()
            for rows, columns in ((2 * width, width), (hidden, 2 * width))
        ]
        optimizer = torch.optim.Adam(layers, learning_rate)
        # Attention does not depend on the clients' order, so there is no need to permute them.
        for _ in range(epochs):
            for batch in torch.randperm(len(features), generator=generator, device="cpu").split(batch_size):
                optimizer.zero_grad()
                functional.l1_loss(
                    _attend(layers, features[batch], TRAINING_CUTOFF)[1], targets[batch]
                ).backward()
                optimizer.step()
        return {"version": NETWORK_VERSION, "first": layers[0].detach(), "second": layers[1].detach()}


def _features(cohort: Cohort) -> Tensor:
    """Each client's coordinates on the leading singular vectors of each parameter tensor's updates.

    With fewer clients than components the rest are 0, so a network still fits after a client is dropped.
    """
    matrix, origin = cohort.matrix, cohort.origin("AAA")
    clients = [matrix.tensors(row) for row in range(matrix.n)]
    products, widths = [], []
    for index in range(len(cohort.roles.floats)):
        tensor = cohort.matrix_of([[tensors[index]] for tensors in clients])
        own = Offsets(
            tensor, None if origin is None else ops.Matrix.from_clients([[origin.tensors(0)[index]]])
        ).products()
        ops.refuse_huge_rows(tensor, own)
        products.append(own)
        widths.append(min(COMPONENTS, tensor.total_d))
    squares, vectors = np.linalg.eigh(np.array(products))
    # A singular vector's sign is arbitrary. This choice does not depend on the clients' order.
    signs = np.sign(np.take_along_axis(vectors, abs(vectors).argmax(1, keepdims=True), 1))
    coordinates = (vectors * signs * np.sqrt(squares.clip(0))[:, None])[..., ::-1]
    padded = np.pad(coordinates, ((0, 0), (0, 0), (0, COMPONENTS)))
    return torch.from_numpy(
        np.concatenate([own[:, :width] for own, width in zip(padded, widths, strict=True)], 1)
    )


def _attend(layers: list[Tensor], features: Tensor, cutoff: float) -> tuple[Tensor, Tensor]:
    """The last attention, (..., n), and the last query, (..., D), for features of shape (..., n, D)."""

    def encode(values: Tensor) -> Tensor:
        return functional.normalize(functional.leaky_relu(values @ layers[0].T) @ layers[1].T, dim=-1)

    keys, query = encode(features), features.quantile(0.5, dim=-2, keepdim=True)
    for _ in range(PASSES):
        attention = (SHARPNESS * encode(query) @ keys.mT).softmax(-1)
        attention = attention * (attention > cutoff)
        query = attention @ features
    return attention.squeeze(-2), query.squeeze(-2)
