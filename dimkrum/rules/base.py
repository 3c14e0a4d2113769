"""What all rules share: the call, the dropping of bad clients, seeds, and saved state."""

import hashlib
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar, NamedTuple

import numpy as np
import torch

from dimkrum import ops
from dimkrum.ops.matrix import MAX_CLIENTS, Progress
from dimkrum.ops.outputs import Workspace
from dimkrum.options import check_whole
from dimkrum.rules.suspects import Suspect
from dimkrum.storage import load_state, save_state
from dimkrum.updates import ClientId, Cohort, TooFewClientsError, read_cohort
from dimkrum.updates.cohort import NOT_FINITE
from dimkrum.updates.kinds import check_kind
from dimkrum.updates.structure import Name

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

STATE_VERSION = 1
MAX_CLIENTS_WITH_MANY_TABLES = 4096  # an (n, n) float64 table is then 128 MiB
YOUTH_ROUNDS = 5  # for which a model that starts from zero may look like its own updates


@dataclass(frozen=True, slots=True)
class Result:
    """What a rule made of one round.

    Attributes:
        update: The aggregate, in the structure, dtype and device that came in.
        selected: Ids of the clients that were used, in order. If none was, `update` changes no parameter.
        scores: Id -> score, for rules that have one.
        rejected: Id -> reason, for malformed clients only.
        suspects: Id -> why the rule distrusts this client now. Empty in a round that looks honest.
    """

    update: Any
    selected: list[ClientId]
    scores: dict[ClientId, float]
    rejected: dict[ClientId, str]
    suspects: dict[ClientId, Suspect] = field(default_factory=dict)


class Outcome(NamedTuple):
    """A `Result` in terms of the cohort's rows, with the state to keep if the round succeeds."""

    vector: ops.Vector
    selected: Sequence[int] | None = None  # ascending; None for all
    scores: np.ndarray | Sequence[float] | None = None
    state: Any = None
    suspects: Mapping[int, Suspect] | None = None
    shares: np.ndarray | None = None  # for a mean of the buffers, in place of their median


class Unfit(Exception):
    """Raised by a rule to have some clients dropped, and the round run again without them."""

    def __init__(self, reasons: Mapping[ClientId, str]):
        super().__init__(reasons)
        self.reasons = reasons


@dataclass(slots=True)
class Round:
    """One call of a rule: its `number` from 1, and the `state` that the last call left.

    `global_weights` are as the caller passed them. A rule that trains on the server keeps the outcome in
    `server_update`, since the round may be run again without some clients.
    """

    number: int
    final: bool
    state: Any
    key: int | None
    global_weights: Any = None
    server_update: Any = None

    def seed(self, cohort: Cohort, purpose: str) -> int:
        """The same on every rank. It is a hash, so clients who recover one seed learn no other."""
        if self.key is None:
            self.key = secrets.randbits(128)
        digest = hashlib.blake2b(f"{self.key} {self.number} {purpose}".encode(), digest_size=8).digest()
        return cohort.matrix.shards.agree(int.from_bytes(digest) >> 1)

    def noise(self, cohort: Cohort, scale: float, adaptive: bool = False) -> ops.Noise | None:
        """This round's noise, which spares the final round."""
        if self.final or not scale:
            return None
        return ops.Noise(float(scale), self.seed(cohort, "noise"), adaptive)


class Rule(ABC):
    """An aggregation rule. Call it once per round. A call that raises leaves its state unchanged.

    A subclass is a dataclass of its options, with a `name` and an `aggregate` method.
    """

    name: ClassVar[str]
    holds_many_tables: ClassVar[bool] = False  # of (n, n) float64, which `max_memory` leaves out
    rounds = 0  # completed so far
    _state: Any = None
    _key: int | None = None  # from which seeds derive; drawn when first needed, unless the rule has a seed
    _default_ids: int | None = None  # how many clients there were in the last call without ids
    _likely_masks: Sequence[Name] = ()  # those of the last round, which saves a pass that fails
    _checked_kind: str | None = None
    _young_until = 0

    @abstractmethod
    def aggregate(self, cohort: Cohort, round_: Round) -> Outcome:
        """The rule's mathematics. It changes nothing, and its first pass must check every row it uses."""

    @property
    def min_clients(self) -> int:
        return 1

    @property
    def max_clients(self) -> int:
        return MAX_CLIENTS_WITH_MANY_TABLES if self.holds_many_tables else MAX_CLIENTS

    @property
    def remembers_clients(self) -> bool:
        return False

    @cached_property
    def _workspace(self) -> Workspace:
        return Workspace()

    def parse_state(self, state: Any) -> Any:
        """An `Outcome.state` that comes from a file, checked. Any error means that it is damaged."""
        if state is not None:
            raise ValueError("it has a memory, and this rule's options keep none")

    def __call__(
        self,
        updates: Any,
        client_ids: Iterable[ClientId] | None = None,
        global_weights: Any = None,
        kind: str = "delta",
        final: bool = False,
        *,
        num_examples: Iterable[object] | None = None,
        buffers: Iterable[Name] | None = None,
        ties: Iterable[Iterable[Name]] | None = None,
        device: torch.device | str | None = None,
        group: "ProcessGroup | None" = None,
        max_memory: int | None = None,
        progress: Progress | None = None,
    ) -> Result:
        """Aggregate one round. Clients with the wrong structure or non-finite values are dropped.

        Args:
            updates: An (n, d) tensor or array, or n flat vectors, lists of layers or state dicts. They
                are read in place and never changed.
            client_ids: Ints or strings, by default `range(n)`. State is keyed by id, ties go to the
                smaller id, and the order of arrival changes nothing. A rule that remembers clients needs
                them once their number changes.
            global_weights: The model that the updates apply to, and the template that they are checked
                against. Without it, the template is the structure that most clients share.
            kind: "delta" for differences from the global model, "weights" for whole models. The result
                is of the same kind. With `global_weights`, updates of the other kind are refused.
            final: Whether this is the last round, which gets no noise.
            num_examples: The count that each client claims. Only `FedAvg` believes it.
            buffers: Keys, or positions of layers, that are not trained, beside running statistics. The rule
                does not see them, and each value is the median over the valid clients (`FedAvg`: the mean).
            ties: Groups of keys or positions that are one tensor, beside those that share storage.
            device: A GPU to stream host updates through.
            group: The ranks that each hold a slice of every client. All must call; each gets its slice.
            max_memory: Bytes of scratch memory allowed.
            progress: Called with the columns done and the columns in all, during each pass.

        Raises:
            TooFewClientsError: Too few clients are valid for this rule.
            ValueError: Among other mistakes, there are more than the rule's `max_clients`.
        """
        cohort = read_cohort(
            updates, client_ids, global_weights, kind, num_examples, buffers, ties, self._likely_masks,
            device=device, group=group, max_memory=max_memory, progress=progress,
        )  # fmt: skip
        if len(cohort.ids) > self.max_clients:
            raise ValueError(f"{self!r} takes at most {self.max_clients} clients; got {len(cohort.ids)}")
        default_ids = self._default_ids
        if client_ids is None:
            default_ids = len(cohort.ids) + len(cohort.rejected)
            if default_ids != self._default_ids:
                self._check_default_ids(default_ids)
        if global_weights is not None:
            self._check_kind(cohort, kind)
        key = getattr(self, "seed", None) if self._key is None else self._key
        round_ = Round(self.rounds + 1, final, self._state, None if key is None else int(key), global_weights)
        cohort, outcome = self._aggregate_valid(cohort, round_)
        ids = cohort.ids
        result = Result(
            cohort.restore(outcome.vector, outcome.shares),
            ids if outcome.selected is None else [ids[row] for row in outcome.selected],
            {} if outcome.scores is None else dict(zip(ids, map(float, outcome.scores), strict=True)),
            cohort.rejected,
            {ids[row]: why for row, why in sorted(outcome.suspects.items())} if outcome.suspects else {},
        )
        self.rounds, self._state, self._key = round_.number, outcome.state, round_.key
        self._default_ids = default_ids
        if cohort.roles.masks or self._likely_masks:
            self._likely_masks = [cohort.structure.names[place] for place in cohort.roles.masks]
        return result

    def _check_default_ids(self, count: int) -> None:
        if self._default_ids is not None and self.remembers_clients:
            raise ValueError(
                f"{self!r} remembers clients by id, and got {count} updates after {self._default_ids}; "
                "pass client_ids, or one client's record would go to another"
            )

    def _check_kind(self, cohort: Cohort, kind: str) -> None:
        """Reading values makes the host wait for a GPU, so there the first clear round settles it."""
        if kind != self._checked_kind or cohort.matrix.home.type == "cpu":
            verdict = check_kind(cohort, model_is_young=self.rounds < self._young_until)
            if verdict == "model is zero":
                self._young_until = self.rounds + YOUTH_ROUNDS
            elif verdict == "fits" and self.rounds >= self._young_until:
                self._checked_kind = kind

    def _aggregate_valid(self, cohort: Cohort, round_: Round) -> tuple[Cohort, Outcome]:
        """Start again after each fault, so that a clean round pays for no check."""
        may_hide_masks = True
        while len(cohort.ids) >= self.min_clients:
            if not cohort.matrix.total_d:  # nothing but buffers
                return cohort, Outcome([], state=round_.state)
            cohort.matrix.workspace = self._workspace
            try:
                return cohort, self.aggregate(cohort, round_)
            except Unfit as fault:
                cohort = cohort.without(fault.reasons)
            except ops.NonFiniteRows as fault:
                blamed = _to_blame(cohort, fault.rows)
                if may_hide_masks and not 0 < 2 * len(blamed) <= len(cohort.ids):
                    cohort, may_hide_masks = cohort.with_masks(), False
                elif blamed:
                    cohort = cohort.without(blamed)
                else:
                    raise ValueError(f"global_weights {NOT_FINITE}") from None
        raise TooFewClientsError(
            f"{self!r} needs at least {self.min_clients} valid clients; got {len(cohort.ids)}",
            cohort.rejected,
        )

    def state_dict(self) -> dict[str, Any]:
        """A snapshot, of plain data and tensors, from which a rule with these options continues exactly."""
        state = deepcopy(self._state)
        return {
            "version": STATE_VERSION,
            "rule": self.name,
            "rounds": self.rounds,
            "key": self._key,
            "default_ids": self._default_ids,
            "state": state,
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        if not isinstance(state, Mapping) or "version" not in state or "rule" not in state:
            raise ValueError("state must be what a rule's state_dict() returned")
        if state["version"] != STATE_VERSION:
            raise ValueError(
                f"state has version {state['version']!r}, and this dimkrum reads version {STATE_VERSION}"
            )
        if state["rule"] != self.name:
            raise ValueError(f"state is of the rule {state['rule']!r}, not of {self.name!r}")
        try:
            check_whole("rounds", state["rounds"])
            check_whole("key", state["key"], optional=True)
            check_whole("default_ids", state.get("default_ids"), optional=True)
            kept = None if state["state"] is None else self.parse_state(deepcopy(state["state"]))
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"state does not suit {self!r}: {error!r}") from None
        self.rounds, self._state, self._key = state["rounds"], kept, state["key"]
        self._default_ids, self._young_until = state.get("default_ids"), YOUTH_ROUNDS if self.rounds else 0

    def save(self, path: str | os.PathLike[str]) -> None:
        """Write `state_dict()` to a file, atomically and without pickle."""
        save_state(path, self.state_dict())

    def load(self, path: str | os.PathLike[str]) -> None:
        self.load_state_dict(load_state(path))


def _to_blame(cohort: Cohort, named: list[int]) -> dict[ClientId, str]:
    """The clients that are not finite. The rows that a pass `named` may be mixtures or the global weights."""
    everyone = list(range(len(cohort.ids)))
    for suspects in ([row for row in named if row < len(everyone)], everyone):
        if suspects and (found := ops.non_finite_rows(cohort.matrix.rows(suspects))):
            return {cohort.ids[suspects[index]]: NOT_FINITE for index in found}
    return {}
