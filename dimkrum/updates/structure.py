"""The names, shapes and dtypes of an update, found without reading its values."""

from collections import OrderedDict
from collections.abc import Callable, Mapping, Sequence
from itertools import chain
from operator import attrgetter
from typing import Any, Literal, NamedTuple

import numpy as np
import torch
from torch import Tensor

from dimkrum.updates.arrays import (
    TORCH_TYPES,
    Malformed,
    as_tensor,
    brief,
    describe_array,
    dtype_name,
    type_name,
)

Name = str | int  # a key of a state dict, or a position in a list of layers
Nesting = Literal["single array", "list of layers", "state dict"]

_shape = attrgetter("shape")


class Structure(NamedTuple):
    """What all clients of a round must share. Keys are sorted, so that their order changes no result."""

    nesting: Nesting
    names: tuple[Name, ...]
    shapes: tuple[tuple[int, ...], ...]
    dtypes: tuple[torch.dtype, ...]

    def difference_from(self, expected: "Structure") -> str:
        """The first way in which this structure departs from another."""
        if self.nesting != expected.nesting:
            return f"is a {self.nesting}, expected a {expected.nesting}"
        if self.names != expected.names:
            if self.nesting == "list of layers":
                return f"has {len(self.names)} layers, expected {len(expected.names)}"
            if missing := set(expected.names).difference(self.names):
                return f"lacks the key {brief(min(missing))}"
            return f"has the unexpected key {brief(min(set(self.names).difference(expected.names)))}"
        for name, own, wanted in zip(self.names, self.shapes, expected.shapes, strict=True):
            if own != wanted:
                shapes = f"has shape {brief(tuple(own))}, expected {brief(tuple(wanted))}"
                return _about(self.nesting, name, shapes)
        name, dtype, wanted_dtype = next(
            entry
            for entry in zip(self.names, self.dtypes, expected.dtypes, strict=True)
            if entry[1] != entry[2]
        )
        return _about(
            self.nesting, name, f"has dtype {dtype_name(dtype)}, expected {dtype_name(wanted_dtype)}"
        )


class Style(NamedTuple):
    """What may differ between clients, and is followed when the aggregate is handed back."""

    container: type | None  # dict, OrderedDict, list, tuple, or None for a single array
    keys: tuple[str, ...]
    is_numpy: bool

    def build(self, names: Sequence[Name], tensors: Sequence[Tensor]) -> Any:
        arrays: Sequence[Any] = [tensor.numpy() for tensor in tensors] if self.is_numpy else tensors
        if self.container is None:
            return arrays[0]
        if self.container in (list, tuple):
            return self.container(arrays)
        by_name = dict(zip(names, arrays, strict=True))
        return self.container(zip(self.keys, map(by_name.__getitem__, self.keys), strict=True))


class Form(NamedTuple):
    structure: Structure
    style: Style
    device: torch.device


class Batch(NamedTuple):
    """Updates of one form: each one's tensors, in the order of the names, and where those start in memory."""

    form: Form
    tensors: Sequence[Sequence[Tensor]]
    addresses: np.ndarray  # (updates, tensors) int64
    contiguous: bool  # whether all tensors are

    @classmethod
    def of(cls, form: Form, updates: Sequence[Sequence[Any]]) -> "Batch":
        """From arrays that `describe` returned."""
        tensors = [list(map(as_tensor, arrays)) for arrays in updates]
        contiguous = all(map(Tensor.is_contiguous, chain.from_iterable(tensors)))
        return cls(form, tensors, addresses_of(tensors), contiguous)

    def rows(self, rows: list[int]) -> "Batch":
        return Batch(self.form, [self.tensors[row] for row in rows], self.addresses[rows], self.contiguous)


def describe(update: Any) -> tuple[Form, list[Any]]:
    """The form of one update and its arrays. Raises `Malformed`, and nothing else."""
    try:
        nesting, container, keys, names, arrays = _open(update)
        dtypes, devices = [], set()
        for name, array in zip(names, arrays, strict=True):
            try:
                dtype, device = describe_array(array)
            except Malformed as fault:
                raise Malformed(_about(nesting, name, str(fault))) from None
            dtypes.append(dtype)
            devices.add(device)
    except Malformed:
        raise
    except Exception as error:  # a lazy mapping, such as an .npz file, reads its values only now
        raise Malformed(f"could not be read ({type_name(error)})") from None
    if len(devices) != 1:
        raise Malformed("has tensors on several devices" if devices else "holds no tensors")
    structure = Structure(nesting, names, tuple(map(_shape, arrays)), tuple(dtypes))
    style = Style(container, keys, TORCH_TYPES.isdisjoint(map(type, arrays)))
    return Form(structure, style, devices.pop()), arrays


def _open(update: Any) -> tuple[Nesting, type | None, tuple[str, ...], tuple[Name, ...], list[Any]]:
    """The nesting, the container to answer in, the keys as given, the names in order, and their values."""
    if isinstance(update, (list, tuple)):
        arrays = list(update)
        return (
            "list of layers",
            tuple if isinstance(update, tuple) else list,
            (),
            tuple(range(len(arrays))),
            arrays,
        )
    if isinstance(update, Tensor) or not isinstance(update, Mapping):
        return "single array", None, (), (0,), [update]
    keys = tuple(update)
    if not {str}.issuperset(map(type, keys)):
        raise Malformed("has a key that is not a string")
    container, names = OrderedDict if isinstance(update, OrderedDict) else dict, tuple(sorted(keys))
    return "state dict", container, keys, names, list(map(update.__getitem__, names))


def addresses_of(
    updates: Sequence[Sequence[Any]], address_of: Callable[[Any], int] = Tensor.data_ptr
) -> np.ndarray:
    shape = len(updates), len(updates[0])
    addresses = map(address_of, chain.from_iterable(updates))
    return np.fromiter(addresses, np.int64, shape[0] * shape[1]).reshape(shape)


def _about(nesting: Nesting, name: Name, phrase: str) -> str:
    if nesting == "single array":
        return phrase
    return f"{brief(name)} {phrase}" if nesting == "state dict" else f"layer {name} {phrase}"
