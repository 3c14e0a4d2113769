"""The shortcut for the usual round, where all updates are well formed, of one form, and of one library.

It can only accept. Whatever it does not accept gets its verdict from `describe`, at many times the cost.
"""

from abc import ABC, abstractmethod
from collections import OrderedDict
from collections.abc import Callable, Sequence
from functools import lru_cache
from itertools import chain, starmap
from operator import attrgetter, itemgetter
from typing import Any

import numpy as np
from torch import Tensor
from torch._C._dynamo.guards import TensorGuards

from dimkrum.updates.arrays import NUMPY_TYPES, TORCH_TYPES, AsTensors
from dimkrum.updates.structure import Batch, Form, addresses_of, describe

_PLAIN_TYPES = frozenset((*TORCH_TYPES, list, tuple, dict, OrderedDict))
_is_nested = attrgetter("is_nested")
_outline = attrgetter("shape", "strides", "dtype")
_numpy_address = attrgetter("ctypes.data")


class _Pattern(ABC):
    """What one update looked like. It holds none of its arrays."""

    def __init__(self, form: Form):
        self._form, self._arrays_of = form, _reader(form)

    @staticmethod
    def of(update: Any) -> "_Pattern | None":
        form, arrays = describe(update)
        if TORCH_TYPES.issuperset(map(type, arrays)) and not any(map(Tensor.is_neg, arrays)):
            return _TorchPattern(form, arrays)
        if NUMPY_TYPES.issuperset(map(type, arrays)) and all(map(_is_plain, arrays)):
            return _NumpyPattern(form, arrays)
        return None

    def batch(self, updates: Sequence[Any]) -> Batch | None:
        keys = self._form.style.keys
        # A majority settles the order of the keys.
        if len(keys) > 1 and not all(tuple(update) == keys for update in updates[: len(updates) // 2 + 1]):
            return None
        try:
            rows = list(map(self._arrays_of, updates))
        except KeyError:
            return None
        return self._batch_of(rows)

    @abstractmethod
    def _batch_of(self, rows: list[Sequence[Any]]) -> Batch | None:
        """From each update's arrays, in the order of the names."""


class _TorchPattern(_Pattern):
    def __init__(self, form: Form, tensors: list[Tensor]):
        super().__init__(form)
        self._contiguous = all(map(Tensor.is_contiguous, tensors))
        # The check with which torch.compile reuses its code. In one C++ loop it compares the tensors' types,
        # layouts, devices, dtypes, shapes and strides with the first update's.
        self._matches = TensorGuards(*tensors, dynamic_dims_sizes=None, dynamic_dims_strides=None).check  # type: ignore[call-arg]

    def _batch_of(self, rows: list[Sequence[Any]]) -> Batch | None:
        if type(rows[0][0]) not in TORCH_TYPES:  # another pattern may fit
            return None
        # `_matches` would abort the process on a tensor without strides. Such a one is nested, or has no
        # address, and then this raises.
        addresses = addresses_of(rows)
        if any(map(_is_nested, chain.from_iterable(rows))) or not all(starmap(self._matches, rows)):
            return None
        if not addresses.all() and any(
            rows[row][place].numel() for row, place in np.argwhere(addresses == 0)
        ):
            return None
        return Batch(self._form, rows, addresses, self._contiguous)


class _NumpyPattern(_Pattern):
    def __init__(self, form: Form, arrays: list[np.ndarray]):
        super().__init__(form)
        self._outlines = list(map(_outline, arrays))
        self._item_bytes = np.array([array.itemsize for array in arrays])
        self._has_values = np.array([array.size > 0 for array in arrays])

    def _batch_of(self, rows: list[Sequence[Any]]) -> Batch | None:
        for row in rows:
            if not NUMPY_TYPES.issuperset(map(type, row)) or list(map(_outline, row)) != self._outlines:
                return None
        addresses = addresses_of(rows, _numpy_address) * self._has_values  # as in torch, 0 without values
        if (addresses % self._item_bytes).any():
            return None
        return Batch(self._form, list(map(AsTensors, rows)), addresses, contiguous=True)


def _is_plain(array: np.ndarray) -> bool:
    return array.flags.c_contiguous and array.dtype.isnative


def batch_if_alike(updates: Sequence[Any]) -> Batch | None:
    first = updates[0]
    if type(first) not in _PLAIN_TYPES or len(set(map(type, updates))) > 1:
        return None
    try:
        length = 1 if type(first) in TORCH_TYPES else len(first)
        if type(first) not in TORCH_TYPES and len(set(map(len, updates))) > 1:
            return None
        recent = _recent_patterns(type(first), length)  # type: ignore[arg-type]
        for pattern in recent:
            if batch := pattern.batch(updates):
                return batch
        if (fresh := _Pattern.of(first)) and (batch := fresh.batch(updates)):
            recent[:] = fresh, *recent[:1]  # one for the updates, and one for global weights that differ
            return batch
    except Exception:  # `describe` will name the fault
        pass
    return None


@lru_cache(maxsize=8)
def _recent_patterns(container: type, length: int) -> list[_Pattern]:
    """A server sees the same model in every round."""
    return []


def _reader(form: Form) -> Callable[[Any], Sequence[Tensor]]:
    names = form.structure.names
    if form.style.container is None:
        return lambda update: (update,)
    return itemgetter(*names) if len(names) > 1 else lambda update: (update[names[0]],)
