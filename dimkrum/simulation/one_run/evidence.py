"""A rule's suspects and scores as a run record keeps them: briefly, since records are many."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from dimkrum.rules import Result, Rule, Suspect
from dimkrum.rules.steps import innermost

Suspects = dict[int, Suspect]

_WATCHFUL_RULES = ("dim-krum", "quorum-krum", "spotlight")  # those whose scores are evidence
_MAX_PLACES = 3  # tensors, and rows that have no words
_LARGEST = 1e300  # JSON has no infinity


def kept_scores(rule: Rule, result: Result, clients: Sequence[int]) -> list[float | None] | None:
    if innermost(rule).name not in _WATCHFUL_RULES:
        return None
    scores = (result.scores.get(client, math.nan) for client in clients)
    return [None if math.isnan(score) else _rounded(score) for score in scores]


def kept_suspects(result: Result, table: str | None, words: Sequence[str]) -> Suspects | None:
    """Rows of the model's `table` of embeddings become `words`, which most rules are not told."""
    kept = {}
    for client, suspect in result.suspects.items():
        if not suspect.words and suspect.tensors[:1] == (table,):
            suspect = replace(suspect, words=tuple(words[row] for row in suspect.rows if row < len(words)))
        kept[int(client)] = replace(
            suspect,
            strength=_rounded(suspect.strength),
            tensors=suspect.tensors[:_MAX_PLACES],
            rows=() if suspect.words else suspect.rows[:_MAX_PLACES],
        )
    return kept or None


def pack_suspects(rounds: Sequence[Suspects | None]) -> dict[str, Any]:
    """Causes, tensors and words recur in every round, so each stands once, in `texts`."""
    texts: dict[Any, int] = {}

    def places(*items: Any) -> list[int]:
        return [texts.setdefault(item, len(texts)) for item in items]

    packed = [
        [
            [client, why.strength, *places(why.cause), places(*why.tensors), why.rows, places(*why.words)]
            for client, why in (suspects or {}).items()
        ]
        for suspects in rounds
    ]
    return {"texts": list(texts), "rounds": packed}


def unpack_suspects(packed: Mapping[str, Any]) -> list[Suspects | None]:
    text = packed["texts"].__getitem__
    return [
        {
            client: Suspect(text(cause), strength, (*map(text, tensors),), (*rows,), (*map(text, words),))
            for client, strength, cause, tensors, rows, words in suspects
        }
        or None
        for suspects in packed["rounds"]
    ]


def _rounded(value: float) -> float:
    rounded = float(f"{max(-_LARGEST, min(value, _LARGEST)):.3g}")
    return int(rounded) if rounded.is_integer() and abs(rounded) < 1e6 else rounded  # "0" and not "0.0"
