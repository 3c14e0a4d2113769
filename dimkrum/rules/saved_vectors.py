"""For rules whose state holds vectors, which make sense only for the model that they came from."""

import hashlib
from collections.abc import Iterable
from typing import Any

from torch import Tensor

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


def check_saved_vectors(state: Any, vectors: Iterable[object]) -> None:
    if not isinstance(state["model"], str):
        raise TypeError("the model's fingerprint must be a string")
    for vector in vectors:
        if not (
            isinstance(vector, Tensor)
            and vector.ndim == 1
            and vector.is_contiguous()
            and vector.isfinite().all()
        ):
            raise ValueError("remembered vectors must be flat, finite tensors")
