"""How strongly each client's weights respond along each row of a table, by Capon's (1969) estimator.

Let G be the Gram matrix of a client's weights, scaled so that its nonzero eigenvalues have a geometric mean
of 1. The power along a unit row e is 1 / e'(G + LOADING I)^-1 e. Unlike e'Ge, it is high only if all of e
lies in strong directions, so a loud word does not light up the words that merely resemble it.

A Cholesky factor makes that the length of F e for a triangular F, so the work is one product with the table.
"""

from collections.abc import Callable
from functools import cache
from itertools import pairwise
from types import SimpleNamespace

import torch
from torch import Tensor

from dimkrum.ops import native

LOADING = 3.0
JITTER = 1e-4  # of the mean eigenvalue: far above rounding, so that every Gram matrix has a Cholesky factor
# The host cuts a triangular product into bands of about this many rows, which skips a third of the work.
HOST_BAND = 96
HOST_RUN = 512  # rows of the table at a time, whose products then stay in a core's cache
MOST_FUSED_WIDTH = 1024  # past it, a panel of words and the filters outgrow the caches

AddSquares = Callable[[Tensor, Tensor], None]
"""Given rows of the table, adds each one's squared length under each filter to a (rows, filters) tensor."""


def log_powers(
    weights: Callable[[int], Tensor],
    n: int,
    table: Tensor,
    dtype: torch.dtype,
    device: torch.device,
    budget: int,
) -> Tensor:
    """(n, rows of `table`): the logarithm of each client's power along each row, and NaN for a row of zeros.

    `weights(i)` is client i's matrix, as wide as the table, of `dtype` on `device` and with a norm of about 1
    or 0. The product with a float32 table is taken in bfloat16 where the hardware has it, which moves a
    logarithm by about 1e-3, or with AVX2 in 16-bit integers, which are more exact. The least scratch is one
    client's matrix and six of (width, width).
    """
    words, width = table.shape
    fast = product_dtype(dtype, device)
    is_fused = device.type == "cpu" and fast == torch.float32 and width <= MOST_FUSED_WIDTH
    squares = torch.zeros(words, n, dtype=dtype, device=device)
    lengths = torch.empty(words, 1, dtype=dtype, device=device)
    batch = max(1, budget // (6 * width * width * dtype.itemsize))
    with torch.autocast(device.type, enabled=False):
        for first in range(0, n, batch):
            clients = range(first, min(first + batch, n))
            add_squares = (_fused if is_fused else _by_bands)(_filters(weights, clients, width).to(fast))
            # The fused kernel stores no products.
            height = _run_height(0 if is_fused else len(clients), width, dtype, fast, device, budget // 2)
            for start in range(0, words, height):
                run = slice(start, start + height)
                rows = table[run].to(device, dtype)
                torch.linalg.vector_norm(rows, dim=1, keepdim=True, out=lengths[run])
                add_squares(rows.to(fast), squares[run, first : clients.stop])
            del add_squares
    return squares.div_(lengths.square_()).log_().neg_().T.contiguous()


def _by_bands(filters: Tensor) -> AddSquares:
    edges = band_edges(filters.shape[-1], filters.device)
    bands = [filters[:, top:end, :end].reshape(-1, end) for top, end in pairwise(edges)]

    def add_squares(rows: Tensor, out: Tensor) -> None:
        for band in bands:
            products = (rows[:, : band.shape[1]] @ band.T).view(*out.shape, -1)
            part = torch.linalg.vector_norm(products, dim=2, dtype=out.dtype)
            del products
            out.addcmul_(part, part)

    return add_squares


def _fused(filters: Tensor) -> AddSquares:
    """It takes `filters` over. The structs are those of csrc/words/words.h."""
    kernels, (count, width, _) = native.cpu_kernels("words"), filters.shape
    units = filters.new_empty(count, width)
    own = SimpleNamespace(values=filters.contiguous(), count=count, width=width, units=units)
    kernels.pack(own)

    def add_squares(rows: Tensor, out: Tensor) -> None:
        table = SimpleNamespace(rows=rows.contiguous(), count=len(rows), squares=out.new_empty(out.shape))
        kernels.filtered_squares(own, table, torch.get_num_threads())
        out += table.squares

    return add_squares


def band_edges(width: int, device: torch.device) -> list[int]:
    count = max(1, min(width // HOST_BAND, 8)) if device.type == "cpu" else 1
    return [*(width * band // count // 32 * 32 for band in range(count)), width]


def _run_height(
    n: int, width: int, dtype: torch.dtype, fast: torch.dtype, device: torch.device, budget: int
) -> int:
    """How many rows of the table to take at a time. The host widens products before it takes their norms."""
    both = dtype.itemsize + fast.itemsize
    if device.type == "cpu":
        return max(1, min(budget // (width * (n + 2) * both), HOST_RUN * torch.get_num_threads()))
    return max(1, budget // (width * (n * fast.itemsize + 2 * both)))


@cache
def product_dtype(dtype: torch.dtype, device: torch.device) -> torch.dtype:
    if device.type == "cuda":
        has_bfloat16 = torch.cuda.get_device_capability(device)[0] >= 8
    else:
        has_bfloat16 = torch.backends.mkldnn.is_available() and torch.cpu._is_avx512_bf16_supported()
    return torch.bfloat16 if dtype == torch.float32 and has_bfloat16 else dtype


def _filters(weights: Callable[[int], Tensor], clients: range, width: int) -> Tensor:
    """For each client, the lower triangular F with F'F = (G + LOADING I)^-1."""
    grams, smaller = _grams(weights, clients, width)
    jitter = JITTER * smaller.diagonal(dim1=1, dim2=2).mean(1, keepdim=True).clamp(min=1e-20)
    smaller.diagonal(dim1=1, dim2=2).add_(jitter)
    pivots = torch.linalg.cholesky_ex(smaller).L.diagonal(dim1=1, dim2=2)
    grams /= pivots.log().mean(1).mul(2).exp()[:, None, None]
    grams.diagonal(dim1=1, dim2=2).add_(LOADING)
    identity = torch.eye(width, dtype=grams.dtype, device=grams.device)
    return torch.linalg.solve_triangular(torch.linalg.cholesky_ex(grams).L, identity, upper=False)


def _grams(weights: Callable[[int], Tensor], clients: range, width: int) -> tuple[Tensor, Tensor]:
    """The Gram matrices of the columns, and the smaller of each two, which has its nonzero eigenvalues."""
    # They are allocated once: small results kept between large matrices would fragment the host's heap.
    for position, client in enumerate(clients):
        matrix = weights(client)
        if not position:
            grams = smaller = matrix.new_empty(len(clients), width, width)
            if len(matrix) < width:
                smaller = matrix.new_empty(len(clients), len(matrix), len(matrix))
        _gram(matrix, grams[position])
        if smaller is not grams:
            smaller[position] = matrix @ matrix.T
        del matrix
    return grams, smaller


def _gram(matrix: Tensor, out: Tensor) -> None:
    """The host takes a quarter of it from its symmetry."""
    half = matrix.shape[1] // 32 * 16 if matrix.is_cpu else 0
    out[:, half:] = matrix.T @ matrix[:, half:]
    if half:
        out[:half, :half] = matrix[:, :half].T @ matrix[:, :half]
        out[half:, :half] = out[:half, half:].T
