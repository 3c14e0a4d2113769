"""Spotlight: look at each update along the embeddings of the words, where a text backdoor stands out."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, ClassVar

import numpy as np
import torch
from torch import Tensor

from dimkrum.options import check_flag, check_number, check_whole
from dimkrum.rules.base import Outcome, Round, Rule
from dimkrum.rules.neighbours import majority
from dimkrum.rules.spotlight import ledger
from dimkrum.rules.spotlight.anatomy import Anatomy, check_table_shape, find_anatomy
from dimkrum.rules.spotlight.evidence import word_evidence
from dimkrum.rules.spotlight.histories import Histories, parse_histories
from dimkrum.rules.spotlight.layers import Layers
from dimkrum.rules.suspects import Suspect
from dimkrum.updates import Cohort
from dimkrum.updates.arrays import as_tensor, brief
from dimkrum.updates.structure import Name

# Evidence weighs this much more in round 1, and the excess halves in each round. An attacker that is let in
# then fades at once, and honest clients are at their most alike.
HEAD_START = 0.3

TUNED = "it tunes the model to a few words"
INSISTS = "round after round, it tunes the model to the same few words"
MOVED = "it moves a few words' embeddings far"


@dataclass(eq=False)
class Spotlight(Rule):
    """The mean of the clients that tune the model to no word of their own. For models that read text.

    A client's score is the evidence for its most suspect word. Those above `threshold` are suspects, and are
    left out as long as a majority remains. If its history shows the words too, what a client has added to the
    readers is taken back. See docs/spotlight.md.

    Args:
        table: The key or position of the word embeddings, which by default are found. Or the tensor
            itself, if it is frozen and clients do not send it.
        words: The vocabulary, in the order of the table's rows, so that suspects name words.
        readers: The keys or positions of the weights that take embeddings as input. By default they are
            found: LoRA's A matrices, or else the first convolutions, recurrent layer or attention layer.
        threshold: Lower catches quieter attackers, and raises more false alarms.
        history: The share of a client's summed updates to the readers that is kept for its next round. The
            sum exposes quiet attackers, and is then taken back. 0 keeps none.
        max_histories: Beyond this many, or a round's clients, those of the clients longest away are dropped.
        forgive: A word that raised an alarm keeps its client out only while that client's update or history
            still shows it. If False, or with no history, it does so until it has faded from memory.
    """

    name = "spotlight"
    added_options: ClassVar = {"history": 0.0, "max_histories": 100, "forgive": False}
    table: str | int | Tensor | None = field(default=None, repr=False)
    words: Sequence[str] | None = field(default=None, repr=False)
    readers: Sequence[str | int] | None = None
    threshold: float = 1.0
    history: float = 0.93
    max_histories: int = 100
    forgive: bool = True

    def __post_init__(self) -> None:
        check_number("threshold", self.threshold, positive=True)
        check_number("history", self.history, most=1)
        check_whole("max_histories", self.max_histories, 1)
        check_flag("forgive", self.forgive)
        if isinstance(self.table, Tensor | np.ndarray):
            self.table = as_tensor(self.table).detach()
            check_table_shape(self.table.shape if self.table.is_floating_point() else (), "table")
        elif not isinstance(self.table, str | int | None):
            raise TypeError(f"table must be a key, a position or a tensor; got {brief(self.table)}")
        if self.readers is not None and not _is_list_of(self.readers, str | int):
            raise TypeError(f"readers must be a list of keys or positions; got {brief(self.readers)}")
        if self.words is not None and not _is_list_of(self.words, str):
            raise TypeError(f"words must be a list of strings in the table's order; got {brief(self.words)}")

    @property
    def remembers_clients(self) -> bool:
        return True

    def parse_state(self, state: Any) -> Any:
        return {
            "ledger": ledger.parse_ledger(state["ledger"]),
            "histories": parse_histories(state["histories"]),
        }

    @torch.no_grad()
    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        anatomy, table = self._locate(cohort)
        layers, past = Layers(cohort, anatomy), round_.state or {"ledger": {}, "histories": {}}
        histories = Histories(past["histories"] if self.history else {}, cohort.ids, layers, self.history)
        powers = layers.log_powers(table)
        evidence = word_evidence(powers, layers.rows)
        evidence.values.mul_(1 + HEAD_START * 0.5 ** (round_.number - 1))
        now = evidence.by_client()
        totals = ledger.weigh(past["ledger"], dict(zip(cohort.ids, now, strict=True)), self.threshold)

        # The ledger does not carry lasting evidence, which already counts earlier rounds.
        recent = words = list(totals.values())
        insisting: set[int] = set()
        if (lasting := histories.evidence(table, powers)) is not None:
            insisting = {row for row, own in enumerate(lasting.values[:, 0].tolist()) if own > self.threshold}
            summed = lasting.by_client()
            if self.forgive:
                for row in histories.known:
                    recent[row] = ledger.borne_out(recent[row], now[row], summed[row])
            words = list(map(ledger.strongest_of, recent, summed))
        scores = np.array([max(own.values()) for own in words])
        count = max(majority(len(scores)), int((scores <= self.threshold).sum()))
        selected = sorted(scores.argsort(kind="stable")[:count].tolist())

        suspects = {}
        if distrusted := np.flatnonzero(scores > self.threshold).tolist():
            is_in_table = evidence.is_in_table[:, 0].tolist()
            for row in distrusted:
                why = TUNED, layers.reader_names
                if max(recent[row].values()) <= self.threshold:
                    why = INSISTS, layers.reader_names
                elif is_in_table[row] and next(iter(words[row])) == next(iter(now[row])):
                    why = MOVED, layers.table_names
                suspects[row] = self._suspect(words[row], *why)

        vector = layers.bounded_mean(selected)
        # Taking back jolts the model, so one round's alarm, which an honest client may raise, is not enough.
        taken_back = insisting.difference(selected)
        if (stake := histories.stake_of(taken_back)) is not None:
            layers.take_back(vector, stake)
        state = {
            "ledger": ledger.carry(past["ledger"], totals, self.threshold),
            "histories": histories.after(selected, taken_back, self.max_histories) if self.history else {},
        }
        return Outcome(vector, selected, scores, state, suspects)

    def _locate(self, cohort: Cohort) -> tuple[Anatomy, Tensor]:
        """Where the table and its readers lie in the updates, and the global model's table."""
        if cohort.matrix.shards.group is not None:
            raise ValueError("Spotlight needs whole tensors, so it cannot work with group=")
        readers = None if self.readers is None else tuple(self.readers)
        if isinstance(self.table, Tensor):
            table = self.table
            anatomy = find_anatomy(cohort.structure, None, tuple(table.shape), readers)
        else:
            anatomy = find_anatomy(cohort.structure, self.table, None, readers)
            if cohort.global_tensors is None or anatomy.table is None:
                raise ValueError("Spotlight needs global_weights, the model that the updates apply to")
            table = cohort.global_tensors[anatomy.table]
        if self.words is not None and len(self.words) > len(table):
            raise ValueError(f"there are {len(self.words)} words, but the table has only {len(table)} rows")
        if not torch.stack(table.aminmax()).isfinite().all():
            raise ValueError("the global table of word embeddings has values that are not finite")
        return anatomy, table

    def _suspect(self, totals: ledger.Totals, cause: str, tensors: tuple[Name, ...]) -> Suspect:
        rows = tuple(row for row, total in totals.items() if total > self.threshold)
        words = self.words or ()
        # A table may have spare rows, past the vocabulary.
        named = tuple(words[row] if row < len(words) else f"<row {row}>" for row in rows) if words else ()
        return Suspect(cause, max(totals.values()) / self.threshold, tensors, rows, named)


def _is_list_of(items: object, kind: Any) -> bool:
    return isinstance(items, list | tuple) and bool(items) and all(isinstance(item, kind) for item in items)
