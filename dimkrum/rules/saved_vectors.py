"""For rules whose state holds vectors, which make sense only for the model that they came from."""

import hashlib
from collections.abc import Iterable
from itertools import chain
from typing import Any

from torch import Tensor

from dimkrum.ops import Matrix, Vector
from dimkrum.updates import Cohort


def model_fingerprint(cohort: Cohort, state: Any) -> str:
    """A digest of the matrix's columns. Raises if `state` was kept for other ones."""
    structure, layout = cohort.structure, cohort.matrix.layout
    columns = [structure.names[place] for place in cohort.roles.floats], layout.lengths, layout.dtypes
    fingerprint = hashlib.blake2b(ascii(columns).encode(), digest_size=8).hexdigest()
    if state is not None and state["model"] != fingerprint:
        raise ValueError(
            "updates differ in names, sizes, dtypes or ties from those the rule remembers; use a new rule"
        )
    return fingerprint


def remembered_row(matrix: Matrix, vector: Vector) -> Matrix:
    """A vector from a rule's state as a row like those of `matrix`. Kernels would read past a short one."""
    if [len(flat) for flat in vector] != [part.stop - part.start for part in matrix.layout.parts]:
        raise ValueError("the rule's state is damaged: a remembered vector has the wrong length")
    return matrix.of_vectors([flat.to(matrix.home).contiguous() for flat in vector])


def check_saved_vectors(state: Any, vectors: Iterable[Iterable[object]]) -> None:
    if not isinstance(state["model"], str):
        raise TypeError("the model's fingerprint must be a string")
    for flat in chain.from_iterable(vectors):
        if not (isinstance(flat, Tensor) and flat.ndim == 1 and flat.isfinite().all()):
            raise ValueError("remembered vectors must be flat, finite tensors")
