"""Rules that bound how far one client can pull: centred clipping and FLAME."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

from dimkrum import ops
from dimkrum.options import check_number, check_whole
from dimkrum.rules.base import Outcome, Round, Rule
from dimkrum.rules.neighbours import majority
from dimkrum.rules.offsets import Offsets, clip_factors, cosines, distances_to_sum, model_products
from dimkrum.rules.saved_vectors import check_saved_vectors, model_fingerprint, remembered_row, stored_vector
from dimkrum.updates import Cohort


@dataclass(eq=False)
class CenteredClipping(Rule):
    """Steps from the last aggregate by the mean of the clients' clipped pulls (Karimireddy et al., 2021).

    Attributes:
        radius: The longest pull (tau). It must suit the size of the honest updates.
        iterations: Steps per round (L). They run on inner products, so they cost no further reads.
    """

    name = "centered-clipping"
    radius: float = 10.0
    iterations: int = 3

    def __post_init__(self) -> None:
        check_number("radius", self.radius, positive=True)
        check_whole("iterations", self.iterations, 1)

    def parse_state(self, state: Any) -> Any:
        check_saved_vectors(state, [state["step"]])
        return state

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        matrix, origin = cohort.matrix, cohort.origin("CenteredClipping")
        model, start = model_fingerprint(cohort, round_.state), origin
        if round_.state is not None:
            start = remembered_row(cohort, matrix, round_.state["step"])
            if origin is not None:
                start = matrix.of_vectors(ops.weighted_sum(start.with_rows(origin), [1, 1]))

        offsets = Offsets(matrix, start)
        products, weights = offsets.products(), np.zeros(matrix.n)
        for _ in range(self.iterations):
            pulls = clip_factors(distances_to_sum(products, weights), self.radius) / matrix.n
            weights = weights * (1 - pulls.sum()) + pulls
        vector = offsets.sum(weights)

        if origin is None:
            step = [flat.clone() for flat in vector]  # the caller may change its own
        else:
            step = ops.weighted_sum(matrix.of_vectors(vector).with_rows(origin), [1, -1], check=False)
        return Outcome(vector, state={"model": model, "step": stored_vector(cohort, step)})


@dataclass(eq=False)
class FLAME(Rule):
    """The majority cluster of the models, clipped to the median norm, with noise (Nguyen et al., 2022).

    It needs `global_weights`.

    Attributes:
        noise: The noise's standard deviation, as a multiple of the median norm of the updates (lambda).
        seed: Makes the noise repeat.
    """

    name = "flame"
    holds_many_tables = True
    noise: float = 1e-3
    seed: int | None = None

    def __post_init__(self) -> None:
        check_number("noise", self.noise)
        check_whole("seed", self.seed, optional=True)

    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        matrix, n, start = cohort.matrix, cohort.matrix.n, cohort.global_row("FLAME")
        products, norms = model_products(matrix, start, cohort.whole_weights)
        selected = majority_cluster(1 - cosines(products))

        limit, weights = float(np.median(norms)), np.zeros(n)
        weights[selected] = clip_factors(norms[selected], limit) / len(selected)
        offsets = Offsets(matrix, start if cohort.whole_weights else None)
        return Outcome(offsets.sum(weights, round_.noise(cohort, self.noise * limit)), selected)


def majority_cluster(distances: np.ndarray) -> list[int]:
    """The first group to hold a majority as clients are linked, nearest pairs first.

    This is what HDBSCAN finds with min_samples 1 and a min_cluster_size above n / 2, since no second
    cluster can then exist.
    """
    n = len(distances)
    labels, last = np.arange(n), np.inf
    for length, row, partner in sorted(_spanning_tree(distances)):
        if length > last:
            break
        labels[labels == labels[partner]] = labels[row]
        if np.count_nonzero(labels == labels[row]) >= majority(n):
            last = length  # links that tie with this one still count
    return np.flatnonzero(labels == np.bincount(labels).argmax()).tolist()


def _spanning_tree(distances: np.ndarray) -> Iterator[tuple[float, int, int]]:
    """The length and ends of each link of a minimum spanning tree, by Prim's algorithm."""
    outside, partners, lengths = (
        np.arange(len(distances)) > 0,
        np.zeros(len(distances), int),
        distances[0].copy(),
    )
    for _ in range(len(distances) - 1):
        row = int(np.where(outside, lengths, np.inf).argmin())
        yield lengths[row], row, partners[row]
        outside[row] = False
        partners[distances[row] < lengths] = row
        np.minimum(lengths, distances[row], out=lengths)
