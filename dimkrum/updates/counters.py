"""Integer and boolean tensors, such as BatchNorm's counters.

No distance sees them, so a selected client could send anything there. Each value is therefore the
lower median over all valid clients, whatever the rule.
"""

from collections import defaultdict
from collections.abc import Sequence

import torch
from torch import Tensor

from dimkrum.ops.staging import copy_range

CHUNK_VALUES = 2**18


def median_counters(clients: Sequence[Sequence[Tensor]], places: Sequence[int]) -> dict[int, Tensor]:
    medians, scalars = {}, defaultdict(list)
    for place in places:
        if clients[0][place].ndim:
            medians[place] = _median_in_chunks([client[place] for client in clients])
        else:
            scalars[clients[0][place].dtype].append(place)
    for group in scalars.values():  # a model has dozens, which cost no more together than one alone
        stacked = torch.stack([client[place] for client in clients for place in group])
        medians.update(
            zip(group, _lower_median(stacked.view(len(clients), -1)).clone().unbind(), strict=True)
        )
    return medians


def _median_in_chunks(tensors: list[Tensor]) -> Tensor:
    median = tensors[0].new_empty(tensors[0].shape)
    flat, width = median.view(-1), max(CHUNK_VALUES // len(tensors), 1)
    for start in range(0, len(flat), width):
        out = flat[start : start + width]
        chunk = out.new_empty(len(tensors), len(out))
        for tensor, row in zip(tensors, chunk, strict=True):
            copy_range(tensor, start, row)
        # Masks and position tables are the same everywhere, and a comparison is far cheaper than a sort.
        out.copy_(chunk[0] if torch.equal(chunk[1:], chunk[:-1]) else _lower_median(chunk))
    return median


def _lower_median(rows: Tensor) -> Tensor:
    return rows.sort(0).values[(len(rows) - 1) // 2]
