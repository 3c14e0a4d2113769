"""The public entry to the pairwise top-K distances."""

from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from dimkrum.ops import topk
from dimkrum.ops.matrix import Progress
from dimkrum.updates import read_matrix

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup


def topk_distances(
    updates: Any,
    rho: float = 1e-3,
    k: int | None = None,
    backend: str = "auto",
    max_memory: int | None = None,
    *,
    device: torch.device | str | None = None,
    group: "ProcessGroup | None" = None,
    progress: Progress | None = None,
) -> Tensor:
    """For each pair of clients, the mean of their K largest absolute differences (Eq. 10-11).

    Each difference is rounded once, to float32 (float64 for float64 input), and the result is within a
    relative 1e-12 of a full sort's. The same input gives the same bits. Integer tensors are left out,
    and tied ones count once.

    Args:
        updates: An (n, d) tensor or array, or n flat vectors, lists of layers or state dicts of one
            structure. They are read in place and never changed.
        rho: K = max(1, floor(rho * d)), over the whole model.
        k: K itself, in place of `rho`.
        backend: "auto", "cuda", "triton", "cpu" or "reference". A named one that cannot run raises.
        max_memory: Bytes of scratch memory allowed.
        device: A GPU to stream host updates through.
        group: The ranks that each hold a slice of every client. All must call, and all get the result.
        progress: Called with the columns done and the columns in all.

    Returns:
        (n, n) float64, on the updates' device. A pair is +inf if either client is not finite, or if a
        difference overflows.
    """
    topk.check_options(rho, k, backend)
    matrix = read_matrix(updates).using(device=device, group=group, max_memory=max_memory, progress=progress)
    return topk.topk_distances(matrix, topk.top_count(matrix.total_d, rho, k), backend)
