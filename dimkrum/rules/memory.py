"""What rules remember of clients. Under it, a client's past can only add to the evidence of a round.

A record is the evidence against one client, and most clients have none. It fades in every round, whether
the client is there or not, and is dropped once it is faint. That bounds the state when ids churn.
"""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from dimkrum.options import check_flag, check_number
from dimkrum.rules.neighbours import majority, relative
from dimkrum.updates import ClientId

MAX_SCORE = 1e300  # stands in for an overflow, and leaves room for the sums
MAX_RATIO = 10.0  # of a score to the usual one, so that one update of 1e38 is forgotten like any bad one
FAINT = 1e-3
MAX_ABSENT_DECAY = 0.99

Records = dict[ClientId, float]


def add_evidence(
    records: Records | None, ids: Sequence[ClientId], evidence: np.ndarray, decay: float
) -> tuple[np.ndarray, Records]:
    """This round's `evidence` plus `decay` times the records of `ids`, and the new records."""
    past, fading = dict(records or {}), min(decay, MAX_ABSENT_DECAY)
    totals = evidence + decay * np.array([past.pop(id_, 0.0) for id_ in ids])
    kept = {id_: fading * total for id_, total in past.items() if total >= FAINT}
    kept.update((id_, total) for id_, total in zip(ids, totals.tolist(), strict=True) if total >= FAINT)
    return totals, kept


def parse_records(saved: Any) -> Records:
    for total in saved.values():
        check_number("a remembered score", total, most=MAX_SCORE)
    return dict(saved)


def add_scores(
    state: Any, ids: list[ClientId], scores: list[float], decay: float, rounds: int
) -> tuple[list[float], dict[str, Any]]:
    """The scores of `ids` with their past added, and the new state. A low score is a good one.

    While the clients stay the same this is Eq. 12, and the state holds "totals". Totals over different
    rounds cannot be compared, so from the first change on it holds "records": by how much each client's
    scores have exceeded the usual one, as a multiple of it.
    """
    records = None
    if state is None or not decay:
        totals = scores
    elif list(past := state.get("totals", ())) == ids and "has_gaps" not in state:
        totals = [score + decay * total for score, total in zip(scores, past.values(), strict=True)]
    else:
        size = majority(len(ids))
        usual, excess = sorted(scores)[size - 1], relative(np.array(scores), size, MAX_RATIO) - 1
        evidence, records = add_evidence(records_in(state, decay, rounds), ids, excess, decay)
        totals = [
            score + usual * own for score, own in zip(scores, (evidence - excess).tolist(), strict=True)
        ]
    if max(totals) > MAX_SCORE:
        totals = [min(total, MAX_SCORE) for total in totals]
    return totals, {"totals": dict(zip(ids, totals, strict=True))} if records is None else {
        "records": records
    }


def records_in(state: Mapping[str, Any], decay: float, rounds: int) -> Records:
    """The state's records, or those that its totals over `rounds` rounds amount to."""
    if "records" in state:
        return state["records"]  # type: ignore[no-any-return]
    totals = np.array(list(state["totals"].values()))
    span = rounds if decay == 1 else (1 - decay**rounds) / (1 - decay)
    excess = span * np.maximum(relative(totals, majority(len(totals)), MAX_RATIO) - 1, 0)
    return dict(zip(state["totals"], excess.tolist(), strict=True))


def parse_scores(saved: Any) -> dict[str, Any]:
    """Version 0.1 filled the gaps in its totals, and said so in "has_gaps"."""
    if "records" in saved:
        return {"records": parse_records(saved["records"])}
    if not (totals := parse_records(saved["totals"])):
        raise ValueError("it has totals for no client")
    check_flag("has_gaps", saved.get("has_gaps", False))
    return {"totals": totals, "has_gaps": True} if saved.get("has_gaps") else {"totals": totals}
