"""The evidence against each client, word by word, and what of it is carried from round to round.

A word's total is its round's evidence plus what was carried. A total that raises an alarm is carried on,
less an allowance, so an attacker that fades stays out until its trigger sinks into the crowd. Memory only
adds to a round's evidence. An unknown id starts with nothing, and an absent client's totals fade slowly.
"""

from collections import Counter
from collections.abc import Iterable, Mapping
from heapq import nlargest
from itertools import chain
from operator import itemgetter
from typing import Any

from dimkrum.options import check_number, check_whole
from dimkrum.rules.memory import MAX_ABSENT_DECAY
from dimkrum.updates import ClientId

# These three are multiples of the threshold.
ALLOWANCE = 0.3
MOST_CARRIED = 10.0  # so that one wild update is forgotten like any bad one
WATCH_LEVEL = 2.5
WATCH_WEIGHT = 5.0  # of the evidence for a word on which another client is past WATCH_LEVEL
# A remembered word counts for up to WATCH_WEIGHT times its evidence in this round, or this many times that in
# the history. A trigger of style can sink into the crowd for a round, and fades further once it is admitted.
HISTORY_WEIGHT = 3.0
MAX_WORDS = 5  # for each client

Totals = dict[int, float]  # row of the table -> evidence, strongest first
Ledger = dict[ClientId, Totals]  # plain data, which is replaced and never changed


def weigh(past: Ledger, now: Mapping[ClientId, Totals], threshold: float) -> Ledger:
    """The totals of the clients of this round. Colluders share a trigger, so a loud one exposes the rest."""
    alone = {id_: _add(past.get(id_, {}), evidence.items()) for id_, evidence in now.items()}
    caught = {id_: _above(totals, WATCH_LEVEL * threshold) for id_, totals in (past | alone).items()}
    watchers = Counter(chain.from_iterable(caught.values()))
    return {
        id_: _add(
            past.get(id_, {}),
            (
                (row, WATCH_WEIGHT * value if watchers[row] > (row in caught[id_]) else value)
                for row, value in evidence.items()
            ),
        )
        for id_, evidence in now.items()
    }


def carry(past: Ledger, present: Ledger, threshold: float) -> Ledger:
    allowance, most = ALLOWANCE * threshold, MOST_CARRIED * threshold
    kept = {
        id_: {row: MAX_ABSENT_DECAY * total for row, total in _above(totals, allowance).items()}
        for id_, totals in past.items()
        if id_ not in present
    }
    for id_, totals in present.items():
        kept[id_] = {row: min(total - allowance, most) for row, total in _above(totals, threshold).items()}
    return {id_: totals for id_, totals in kept.items() if totals}


def borne_out(totals: Totals, now: Totals, lasting: Totals) -> Totals:
    """The totals as far as this round or the history shows their words. One loud round shows in neither."""
    capped = {
        row: min(total, max(WATCH_WEIGHT * now.get(row, 0.0), HISTORY_WEIGHT * lasting.get(row, 0.0)))
        for row, total in totals.items()
    }
    return _strongest(now | capped)


def strongest_of(first: Totals, second: Totals) -> Totals:
    return _strongest({row: max(first.get(row, 0.0), second.get(row, 0.0)) for row in first | second})


def parse_ledger(saved: Any) -> Ledger:
    for totals in saved.values():
        check_whole("the number of a client's words", len(totals), 1)
        for row, total in totals.items():
            check_whole("a row", row)
            check_number("remembered evidence", total)
    return saved  # type: ignore[no-any-return]


def _add(carried: Totals, evidence: Iterable[tuple[int, float]]) -> Totals:
    totals = dict(carried)
    for row, value in evidence:
        totals[row] = totals.get(row, 0.0) + value
    return _strongest(totals)


def _strongest(totals: Totals) -> Totals:
    return dict(nlargest(MAX_WORDS, totals.items(), key=itemgetter(1)))


def _above(totals: Totals, level: float) -> Totals:
    return {row: total for row, total in totals.items() if total > level}
