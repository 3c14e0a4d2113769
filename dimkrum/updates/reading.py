"""From a caller's arguments to a matrix: the caller's mistakes raise, and a client's get it dropped."""

import zlib
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from torch import Tensor

from dimkrum.ops import Matrix, non_finite_rows
from dimkrum.ops.matrix import MAX_CLIENTS
from dimkrum.ops.shards import Shards
from dimkrum.updates.arrays import Malformed, as_tensor, describe_array, dtype_name, type_name
from dimkrum.updates.cohort import NOT_FINITE, ClientId, Cohort, TooFewClientsError
from dimkrum.updates.roles import Roles, assign_roles, shared_storage
from dimkrum.updates.screening import read_template, screen
from dimkrum.updates.structure import Batch, Form, Name, Structure, Style


def read_matrix(updates: Any) -> Matrix:
    """The updates in the order given, all of which must be well formed."""
    if isinstance(updates, (Tensor, np.ndarray)):
        return Matrix.from_stacked(_stacked(updates))
    batch, faults = screen(_listed(updates), None)
    if batch is None or faults:
        raise ValueError(f"updates[{min(faults)}] cannot be used: {faults[min(faults)]}")
    return _float_matrix(batch, assign_roles(batch.form.structure, shared_storage(batch), (), ()))


def read_cohort(
    updates: Any,
    client_ids: Iterable[ClientId] | None,
    global_weights: Any,
    kind: str,
    num_examples: Iterable[object] | None,
    buffers: Iterable[Name],
    ties: Iterable[Iterable[Name]],
    **placement: Any,
) -> Cohort:
    """The well-formed clients. `placement` goes to `Matrix.using`; with a group, this is collective."""
    if kind not in ("delta", "weights"):
        raise ValueError(f'kind must be "delta" or "weights"; got {kind!r}')
    stacked = _stacked(updates) if isinstance(updates, (Tensor, np.ndarray)) else None
    clients = _listed(updates) if stacked is None else ()
    n = len(clients) if stacked is None else stacked.shape[0]
    ids, order = _sorted_ids(client_ids, n)
    claims = None if num_examples is None else _per_client(num_examples, n, "num_examples")
    counts = None if claims is None else {id_: claims[place] for id_, place in zip(ids, order, strict=True)}
    template = None if global_weights is None else read_template(global_weights)
    named = _names(buffers, "buffers"), tuple([_names(group, "each group of ties") for group in ties])
    everyone, group = ids, placement.get("group")

    if stacked is not None:
        form = _row_form(stacked, isinstance(updates, np.ndarray), template)
        roles, matrix = assign_roles(form.structure, (), *named), Matrix.from_stacked(stacked)
        matrix = matrix if client_ids is None else matrix.rows(order)
        batch, rejected, sent = None, {}, {}
    else:
        batch, faults = screen([clients[place] for place in order], template and template.form)
        rejected = {ids[place]: faults[place] for place in sorted(faults)}
        if batch is None:
            _agree(group, everyone, rejected)
            raise TooFewClientsError("updates hold no valid client", rejected)
        ids = [id_ for id_ in ids if id_ not in rejected]
        form = batch.form
        if template is not None:
            form = form._replace(style=form.style._replace(keys=template.form.style.keys))
        roles = assign_roles(form.structure, shared_storage(template or batch), *named)
        matrix, sent = _float_matrix(batch, roles), dict(zip(ids, batch.tensors, strict=True))

    global_tensors = template and _pick(template.tensors, roles.floats)[0]
    cohort = Cohort(matrix, ids, rejected, counts, kind == "weights", form, roles, sent, global_tensors)
    if batch is not None or group is not None:
        rejected = _agree(group, everyone, {**rejected, **(_bad_values(cohort, batch) if batch else {})})
        if len(rejected) == n:
            raise TooFewClientsError("updates hold no valid client", rejected)
        if len(rejected) > len(cohort.rejected):
            cohort = cohort.without(rejected)
    cohort.matrix = cohort.matrix.using(**placement)
    if not cohort.matrix.total_d:
        raise ValueError("updates hold no floating-point values")
    return cohort


def _stacked(updates: Tensor | np.ndarray) -> Tensor:
    try:
        dtype, _ = describe_array(updates)
    except Malformed as fault:
        raise TypeError(f"updates {fault}") from None
    if not dtype.is_floating_point:
        raise TypeError(f"updates must be float32, float16, bfloat16 or float64; got {dtype_name(dtype)}")
    if updates.ndim != 2:
        raise ValueError(
            f"updates must be (clients, values), or a list with one update per client; "
            f"got shape {tuple(updates.shape)}"
        )
    _check_count(updates.shape[0])
    return as_tensor(updates)


def _row_form(stacked: Tensor, is_numpy: bool, template: Batch | None) -> Form:
    structure = Structure("single array", (0,), ((stacked.shape[1],),), (stacked.dtype,))
    if template is not None and template.form.structure != structure:
        raise ValueError(
            "global_weights must match a row of updates, but "
            f"{template.form.structure.difference_from(structure)}"
        )
    return Form(structure, Style(None, (), is_numpy), stacked.device)


def _listed(updates: Any) -> list[Any]:
    if isinstance(updates, (Mapping, str, bytes)) or not isinstance(updates, Iterable):
        raise TypeError(
            f"updates must be an (n, d) matrix, or a list of the clients' updates; got {type_name(updates)}"
        )
    clients = list(updates)
    _check_count(len(clients))
    return clients


def _check_count(n: int) -> None:
    if not 1 <= n <= MAX_CLIENTS:
        raise ValueError(f"updates must hold from 1 to {MAX_CLIENTS} clients; got {n}")


def _per_client(values: Any, n: int, argument: str) -> list[Any]:
    if isinstance(values, (Tensor, np.ndarray)):
        values = values.tolist()
    if isinstance(values, (Mapping, set, frozenset, str, bytes)) or not isinstance(values, Iterable):
        raise TypeError(f"{argument} must be a sequence in the order of updates; got {type_name(values)}")
    if len(listed := list(values)) != n:
        raise ValueError(f"{argument} must have one entry for each of the {n} updates; got {len(listed)}")
    return listed


def _sorted_ids(client_ids: Iterable[ClientId] | None, n: int) -> tuple[list[ClientId], Sequence[int]]:
    """The ids in order, ints before strings, and the place at which each arrived."""
    if client_ids is None:
        return list(range(n)), range(n)
    ids = _per_client(client_ids, n, "client_ids")
    if not {int, str}.issuperset(map(type, ids)):
        ids = list(map(_plain_id, ids))
    if len(set(ids)) < n:
        raise ValueError(f"client_ids must differ; {Counter(ids).most_common(1)[0][0]!r} is repeated")
    order = sorted(range(n), key=lambda place: (type(ids[place]) is str, ids[place]))
    return [ids[place] for place in order], order


def _plain_id(id_: object) -> ClientId:
    if isinstance(id_, str):
        return str(id_)
    if isinstance(id_, Integral) and not isinstance(id_, bool):
        return int(id_)
    raise TypeError(f"client_ids must be ints or strings; got {id_!r}")


def _names(names: Iterable[Name], argument: str) -> tuple[Name, ...]:
    if isinstance(names, (str, int)):
        raise TypeError(f"{argument} must be a list of names; got {names!r}")
    return tuple(names)


def _pick(clients: Sequence[Sequence[Tensor]], places: Sequence[int]) -> Sequence[Sequence[Tensor]]:
    if len(places) > 1:
        return list(map(itemgetter(*places), clients))
    return [[tensors[place] for place in places] for tensors in clients]


def _float_matrix(batch: Batch, roles: Roles) -> Matrix:
    if len(roles.floats) == batch.addresses.shape[1]:
        return Matrix.from_clients(batch.tensors, batch.addresses)
    return Matrix.from_clients(_pick(batch.tensors, roles.floats), batch.addresses[:, list(roles.floats)])


def _bad_values(cohort: Cohort, batch: Batch) -> dict[ClientId, str]:
    """Faults that the rule's own pass would miss: a negative variance, or NaN in a tied tensor's copy."""
    reasons, matrix = {}, cohort.matrix
    if (
        cohort.roles.variances
        and (variances := cohort.variances(list(map(matrix.tensors, range(matrix.n))))) is not None
    ):
        for row in (variances < 0).any(1).nonzero().flatten().tolist():
            reasons[cohort.ids[row]] = "has a negative running_var"
    unshared = [
        copy
        for copy, original in cohort.roles.ties
        if batch.form.structure.dtypes[copy].is_floating_point
        and (batch.addresses[:, copy] != batch.addresses[:, original]).any()
    ]
    if unshared:
        for row in non_finite_rows(Matrix.from_clients(_pick(batch.tensors, unshared))):
            reasons[cohort.ids[row]] = NOT_FINITE
    return reasons


def _agree(group: Any, ids: list[ClientId], rejected: dict[ClientId, str]) -> dict[ClientId, str]:
    """Drop a client on every rank if any rank must."""
    if group is None:
        return rejected
    shards = Shards(group)
    rosters = shards.gather(torch.tensor([len(ids), zlib.crc32(ascii(ids).encode())]))
    if (rosters != rosters[0]).any():
        raise ValueError("every rank of group must pass the same clients, with the same client_ids")
    votes = shards.sum(torch.tensor([int(id_ in rejected) for id_ in ids])).tolist()
    return {
        id_: rejected.get(id_, "is malformed on another rank")
        for id_, vote in zip(ids, votes, strict=True)
        if vote
    }
