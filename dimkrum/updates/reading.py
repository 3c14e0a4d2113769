"""From a caller's arguments to a matrix of the well-formed clients."""

import zlib
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dimkrum.ops import Matrix, non_finite_rows
from dimkrum.ops.shards import Shards
from dimkrum.updates.arguments import listed_updates, per_client, sorted_ids, stacked_updates, tensor_names
from dimkrum.updates.arrays import AsTensors
from dimkrum.updates.cohort import NOT_FINITE, ClientId, Cohort, TooFewClientsError
from dimkrum.updates.masks import find_masks
from dimkrum.updates.roles import Roles, assign_roles, shared_storage
from dimkrum.updates.screening import read_template, screen
from dimkrum.updates.statistics import keras_variances
from dimkrum.updates.structure import Batch, Name, Structure, Style
from dimkrum.updates.variances import Signs


class _Call(NamedTuple):
    """A rule's arguments beside the updates, checked."""

    ids: list[ClientId]
    order: Sequence[int]  # the place at which each id arrived
    num_examples: dict[ClientId, object] | None
    whole_weights: bool
    template: Batch | None
    buffers: tuple[Name, ...]
    ties: tuple[tuple[Name, ...], ...]
    placement: dict[str, Any]


def read_matrix(updates: Any) -> Matrix:
    """The updates in the order given, all of which must be well formed."""
    if isinstance(updates, (Tensor, np.ndarray)):
        return Matrix.from_stacked(stacked_updates(updates))
    batch, faults = screen(listed_updates(updates), None)
    if batch is None or faults:
        raise ValueError(f"updates[{min(faults)}] cannot be used: {faults[min(faults)]}")
    return _float_matrix(batch, assign_roles(batch.form.structure, shared_storage(batch), (), ()))


def read_cohort(
    updates: Any,
    client_ids: Iterable[ClientId] | None,
    global_weights: Any,
    kind: str,
    num_examples: Iterable[object] | None,
    buffers: Iterable[Name] | None,
    ties: Iterable[Iterable[Name]] | None,
    likely_masks: Sequence[Name] = (),
    **placement: Any,
) -> Cohort:
    """The well-formed clients. `placement` goes to `Matrix.using`; with a group, this is collective.

    Of the parameters, only `likely_masks` are searched for masks, since that reads their values.
    """
    if kind not in ("delta", "weights"):
        raise ValueError(f'kind must be "delta" or "weights"; got {kind!r}')
    is_stacked = isinstance(updates, (Tensor, np.ndarray))
    clients: Any = stacked_updates(updates) if is_stacked else listed_updates(updates)
    n = clients.shape[0] if is_stacked else len(clients)
    ids, order = sorted_ids(client_ids, n)
    claims = None if num_examples is None else per_client(num_examples, n, "num_examples")
    call = _Call(
        ids,
        order,
        None if claims is None else {id_: claims[place] for id_, place in zip(ids, order, strict=True)},
        kind == "weights",
        None if global_weights is None else read_template(global_weights),
        tensor_names(buffers, "buffers"),
        () if ties is None else tuple(tensor_names(group, "each group of ties") for group in ties),
        placement,
    )
    if is_stacked and not call.buffers:
        cohort = _stacked_cohort(clients, isinstance(updates, np.ndarray), call)
    else:
        cohort = _listed_cohort(list(updates) if is_stacked else clients, call, likely_masks)
    matrix, roles = cohort.matrix, cohort.roles
    if not (matrix.total_d or matrix.shards.any(bool(roles.buffers or roles.masks))):
        raise ValueError("updates hold no floating-point values")
    return cohort


@lru_cache(maxsize=16)
def _row_form(d: int, dtype: torch.dtype, is_numpy: bool) -> tuple[Structure, Style, Roles]:
    structure = Structure("single array", (0,), ((d,),), (dtype,))
    return structure, Style(None, (), is_numpy), assign_roles(structure, (), (), ())


def _stacked_cohort(stacked: Tensor, is_numpy: bool, call: _Call) -> Cohort:
    (structure, style, roles), global_tensors = _row_form(stacked.shape[1], stacked.dtype, is_numpy), None
    if call.template is not None:
        if call.template.form.structure != structure:
            difference = call.template.form.structure.difference_from(structure)
            raise ValueError(f"global_weights must match a row of updates, but {difference}")
        global_tensors = call.template.tensors[0]
    if call.ties:
        roles = assign_roles(structure, (), (), call.ties)
    _agree(call, {})
    matrix = Matrix.from_stacked(stacked).using(**call.placement)
    if not isinstance(call.order, range):
        matrix = matrix.rows(call.order)
    return Cohort(
        matrix,
        call.ids,
        {},
        call.num_examples,
        call.whole_weights,
        structure,
        style,
        roles,
        global_tensors,
        lambda: _stacked_cohort(stacked, is_numpy, call),
    )


def _listed_cohort(clients: list[Any], call: _Call, likely_masks: Sequence[Name]) -> Cohort:
    template = call.template
    batch, faults = screen(
        [clients[place] for place in call.order], None if template is None else template.form
    )
    rejected = {call.ids[place]: reason for place, reason in faults.items()}
    if batch is None:
        raise TooFewClientsError("updates hold no valid client", _agree(call, rejected))
    (structure, style, _), global_tensors = batch.form, None
    if template is not None:
        style, global_tensors = style._replace(keys=template.form.style.keys), template.tensors[0]
    signs = None
    if call.whole_weights or template is not None:
        signs = Signs(None if call.whole_weights else global_tensors)
    roles, broken = _find_roles(batch, call, signs, likely_masks)

    ids = [id_ for id_ in call.ids if id_ not in rejected]
    sent = dict(zip(ids, batch.tensors, strict=True))
    rejected.update((ids[row], reason) for row, reason in _bad_values(batch, roles, signs))
    rejected.update((ids[row], NOT_FINITE) for row in broken)
    if len(rejected := _agree(call, rejected)) == len(clients):
        raise TooFewClientsError("updates hold no valid client", rejected)
    if len(rejected) > len(faults):
        rows = [row for row, id_ in enumerate(ids) if id_ not in rejected]
        batch, ids = batch.rows(rows), [ids[row] for row in rows]
    matrix = _float_matrix(batch, roles).using(**call.placement)
    return Cohort(
        matrix,
        ids,
        rejected,
        call.num_examples,
        call.whole_weights,
        structure,
        style,
        roles,
        global_tensors,
        lambda: _listed_cohort(clients, call, structure.names),
        sent,
        signs,
    )


def _find_roles(
    batch: Batch, call: _Call, signs: Signs | None, likely_masks: Sequence[Name]
) -> tuple[Roles, list[int]]:
    """The roles, and the rows whose buffers are not finite, which no rule's pass will find."""
    structure, clients, shared = batch.form.structure, batch.tensors, shared_storage(call.template or batch)
    model = None if call.template is None else call.template.tensors[0]
    variances = keras_variances(structure) if structure.nesting == "list of layers" else ()
    if variances and signs is not None:
        variances = tuple(sorted(set(variances).difference(signs.mostly_negative(clients, variances))))
    masks: tuple[int, ...] = ()
    if likely_masks and structure.nesting != "single array":
        likely = set(likely_masks)
        masks = find_masks(clients, model, (at for at, name in enumerate(structure.names) if name in likely))
    roles = assign_roles(structure, shared, call.buffers, call.ties, variances, masks)
    broken = _not_finite(clients, roles.buffers)
    if 2 * len(broken) > len(clients):
        masks += find_masks(clients, model, roles.buffers)
        roles = assign_roles(structure, shared, call.buffers, call.ties, variances, masks)
        broken = _not_finite(clients, roles.buffers)
    return roles, broken


def _not_finite(clients: Sequence[Sequence[Tensor]], places: Sequence[int]) -> list[int]:
    return non_finite_rows(Matrix.from_clients(_pick(clients, places))) if places else []


def _pick(clients: Sequence[Sequence[Any]], places: Sequence[int]) -> Sequence[Sequence[Any]]:
    if type(clients[0]) is AsTensors:
        return list(map(AsTensors, _pick([own.arrays for own in clients], places)))  # type: ignore[attr-defined]
    if len(places) > 1:
        return list(map(itemgetter(*places), clients))
    return [[tensors[place] for place in places] for tensors in clients]


def _float_matrix(batch: Batch, roles: Roles) -> Matrix:
    tensors, addresses = batch.tensors, batch.addresses
    if len(roles.floats) < addresses.shape[1]:
        tensors, addresses = _pick(tensors, roles.floats), addresses[:, list(roles.floats)]
    if batch.contiguous:
        return Matrix(tensors, addresses.T, roles.layout, batch.form.device, strided=False)
    return Matrix.from_clients(tensors, addresses)


def _bad_values(batch: Batch, roles: Roles, signs: Signs | None) -> Iterator[tuple[int, str]]:
    """Faults that the rule's own pass would miss: a negative variance, or NaN in a tied tensor's copy."""
    negative = []
    if roles.variances and signs is not None:
        negative = np.flatnonzero(signs.negative(batch.tensors, roles.variances).any(1)).tolist()
    # If most clients do it, as when they add noise to every tensor, only the aggregate's sign matters.
    if 2 * len(negative) <= len(batch.tensors):
        yield from ((row, "has a negative running_var") for row in negative)
    unshared = [
        copy
        for copy, original in roles.ties
        if batch.form.structure.dtypes[copy].is_floating_point
        and original not in roles.masks
        and (batch.addresses[:, copy] != batch.addresses[:, original]).any()
    ]
    yield from ((row, NOT_FINITE) for row in _not_finite(batch.tensors, unshared))


def _agree(call: _Call, rejected: dict[ClientId, str]) -> dict[ClientId, str]:
    """Drop a client on every rank if any rank must. The reasons come back in the order of the ids."""
    ids, group = call.ids, call.placement.get("group")
    if group is None:
        return rejected and {id_: rejected[id_] for id_ in ids if id_ in rejected}
    shards = Shards(group)
    rosters = shards.gather(torch.tensor([len(ids), zlib.crc32(ascii(ids).encode())], device="cpu"))
    if (rosters != rosters[0]).any():
        raise ValueError("every rank of group must pass the same clients, with the same client_ids")
    votes = shards.sum(torch.tensor([int(id_ in rejected) for id_ in ids], device="cpu")).tolist()
    return {
        id_: rejected.get(id_, "is malformed on another rank")
        for id_, vote in zip(ids, votes, strict=True)
        if vote
    }
