"""Scores remembered across rounds (Eq. 12), for clients that come and go. A low score is a good one.

With the same clients in every round, a total is its round's score plus `decay` times the last total.
Taken literally, that would reward a short record, so a gap in one is filled against the client:

- A missed round, whether skipped or rejected, is charged that round's worst score, up to twice its
  median. The cap keeps one client's 1e38 from ruining the record of everyone who was away.
- An unknown id starts from the worst total on record, so a new name sheds nothing.
- An id is forgotten, and becomes unknown, once 1% of its own scores is left in its total.
"""

import math
from collections.abc import Sequence
from typing import Any, TypedDict

import numpy as np

from dimkrum.rules.options import check_flag, check_number, check_whole
from dimkrum.updates import ClientId

MAX_SCORE = 1e300  # stands in for an overflow, and leaves room for the sums
MAX_ABSENT_ROUNDS = 1000


class ScoreMemory(TypedDict):
    """Plain data, which `remember` replaces and never changes."""

    totals: dict[ClientId, float]
    absences: dict[ClientId, int]  # rounds since a client was last seen, for those away now
    worst: float  # the total of an unknown id
    has_gaps: bool  # whether any total was ever filled in


def remember(
    memory: ScoreMemory | None, ids: Sequence[ClientId], scores: np.ndarray, decay: float
) -> tuple[np.ndarray, ScoreMemory]:
    """The totals of `ids` once this round's `scores` are added, and the new memory."""
    past, worst = (memory["totals"], memory["worst"]) if memory else ({}, 0.0)
    current = scores.tolist()
    present = [
        min(score + decay * past.get(id_, worst), MAX_SCORE) for id_, score in zip(ids, current, strict=True)
    ]
    totals = dict(zip(ids, present, strict=True))
    current.sort()
    charge = min(current[-1], 2 * current[len(current) // 2])

    absences, has_gaps = {}, memory is not None and memory["has_gaps"]
    if memory is not None and past.keys() != totals.keys():
        has_gaps = True
        for id_, total in past.items():
            away = memory["absences"].get(id_, 0) + 1
            if id_ not in totals and away <= MAX_ABSENT_ROUNDS and math.pow(decay, away) >= 0.01:
                totals[id_], absences[id_] = min(charge + decay * total, MAX_SCORE), away
    worst = min(max(charge + decay * worst, *present), MAX_SCORE)
    return np.array(present), {"totals": totals, "absences": absences, "worst": worst, "has_gaps": has_gaps}


def parse_memory(saved: Any) -> ScoreMemory:
    for total in (*saved["totals"].values(), saved["worst"]):
        check_number("a remembered score", total, most=MAX_SCORE)
    for away in saved["absences"].values():
        check_whole("an absence", away)
    check_flag("has_gaps", saved["has_gaps"])
    return saved  # type: ignore[no-any-return]
