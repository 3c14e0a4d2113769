"""Where a suspect differs most from a trusted client. Only a round that has suspects pays for it."""

import math
from collections import Counter
from collections.abc import Mapping
from dataclasses import replace

import numpy as np

from dimkrum import ops
from dimkrum.rules.suspects import Suspect
from dimkrum.updates import Cohort

GAPS = 256  # the largest differences, which stand for all
MOST_LOCATED, MOST_TENSORS, MOST_ROWS = 8, 3, 5
LEAST_SHARE = 0.2  # of the strongest tensor's or row's squared differences


def located(cohort: Cohort, suspects: Mapping[int, Suspect], trusted: int) -> dict[int, Suspect]:
    """The suspects, with tensors and rows for the strongest. With a group, those of this rank's slice."""
    if not suspects:
        return {}
    found = dict(suspects)
    strongest = sorted(suspects, key=lambda row: -suspects[row].strength)[:MOST_LOCATED]
    searched = ops.largest_gaps(cohort.matrix.rows([*strongest, trusted]), GAPS)
    for row, (columns, gaps) in zip(strongest, searched, strict=True):
        found[row] = _with_places(cohort, suspects[row], columns, gaps)
    return found


def _with_places(cohort: Cohort, suspect: Suspect, columns: np.ndarray, gaps: np.ndarray) -> Suspect:
    if not len(gaps):
        return suspect
    structure, parts = cohort.structure, cohort.matrix.layout.parts
    starts = np.concatenate([part.starts[:-1] for part in parts])
    places = np.array(cohort.roles.floats)[np.concatenate([part.tensors for part in parts])]
    segments, weights = np.searchsorted(starts, columns, "right") - 1, np.square(gaps / gaps[0])
    tensors = _strongest(places[segments], weights, MOST_TENSORS)
    inside = places[segments] == tensors[0]
    rows = (columns - starts[segments])[inside] // math.prod(structure.shapes[tensors[0]][1:])
    names = () if structure.nesting == "single array" else tuple(structure.names[at] for at in tensors)
    return replace(suspect, tensors=names, rows=_strongest(rows, weights[inside], MOST_ROWS))


def _strongest(keys: np.ndarray, weights: np.ndarray, most: int) -> tuple[int, ...]:
    totals: Counter[int] = Counter()
    for key, weight in zip(keys.tolist(), weights.tolist(), strict=True):
        totals[key] += weight
    ranked = totals.most_common(most)
    return tuple(key for key, total in ranked if total >= LEAST_SHARE * ranked[0][1])
