"""The (n, d) matrix of updates that every primitive takes, read where the clients' tensors lie."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import chain
from operator import index
from typing import TYPE_CHECKING, Any, Self

import numpy as np
import torch
from torch import Tensor

from dimkrum.ops.block import Block
from dimkrum.ops.layout import Layout, Part, lay_out
from dimkrum.ops.outputs import this_thread
from dimkrum.ops.shards import UNSHARDED, Shards
from dimkrum.ops.staging import Download, Stage, UploadStage, copy_range

if TYPE_CHECKING:
    from torch.distributed import ProcessGroup

CPU = torch.device("cpu")
MAX_CLIENTS = 8192  # an (n, n) float64 result is then 512 MiB
MAX_COLUMNS = 2**38  # the exact sums have room for this many terms
MIN_MEMORY = 2**20
PROGRESS_BYTES = 2**28  # input between two reports of progress
STAGING_BYTES = 2**26  # enough to hide the cost of starting a copy

# A vector of length d: one flat tensor for each part of the layout.
Vector = list[Tensor]
# Called with the columns done and the columns in all, during each pass over the updates.
Progress = Callable[[int, int], None]


class Matrix:
    """n clients by d columns, with no copy made. Start from `from_stacked` or `from_clients`.

    Primitives loop over `blocks()` and then call `shards.sum`, so the same code serves tensors in memory,
    mapped files, host tensors streamed to a GPU, and slices on several ranks.

    Attributes:
        d: Columns held here. `total_d` counts those of all ranks, and `first_column` those of earlier ranks.
        home: Where the tensors are, and where vectors are returned. `device` is where kernels run.
        work_dtype: float64 if any tensor is, else float32.
        max_memory: Bytes of scratch allowed: by default 5% of the input, but from 32 to 512 MiB. Staging
            takes at most a quarter of it, so a primitive may plan with `scratch_bytes`.
        workspace: Where results and scratch come from.
        is_streamed: Whether `blocks()` cuts the parts into pieces.
    """

    # What most matrices keep. A GPU is idle while one is being made, so each microsecond shows.
    first_column = 0
    shards = UNSHARDED
    is_streamed = False
    _strided = False
    _has_own_budget = False
    _blocks: list[Block] | None = None
    _progress: Progress | None = None

    def __init__(
        self, clients: Sequence[Any], pointers: np.ndarray, layout: Layout, home: torch.device, strided: bool
    ) -> None:
        self._clients = clients  # [source][tensor]
        self._pointers = pointers  # (tensors, n); 0 where a tensor is strided
        self.n = n = pointers.shape[1]
        self._sources: Sequence[int] = range(n)  # row -> source
        self.layout, self.work_dtype, self._row_bytes = layout, layout.work_dtype, layout.row_bytes
        self.d = self.total_d = layout.d
        self.home = self.device = home
        self.max_memory = _default_budget(n * layout.row_bytes)
        self.workspace = this_thread.workspace
        if strided:
            self._set_streaming(True)
        if self.d > MAX_COLUMNS:
            raise ValueError(f"updates may hold at most 2**38 values for each client; got {self.d}")

    @classmethod
    def from_stacked(cls, stacked: Tensor) -> Self:
        """The rows of an (n, d) tensor."""
        n, d = stacked.shape
        check_client_count(n)
        row_stride, column_stride = stacked.stride()
        strided = column_stride != 1 and d > 1
        first, step = (0, 0) if strided else (stacked.data_ptr(), row_stride * stacked.itemsize)
        pointers = np.arange(first, first + n * step, step, np.int64) if step else np.full(n, first)
        clients = _LazyClients(n, lambda row: [stacked[row]])
        return cls(clients, pointers[None], lay_out((d,), (stacked.dtype,)), stacked.device, strided)

    @classmethod
    def from_clients(cls, clients: Sequence[Sequence[Tensor]], addresses: np.ndarray | None = None) -> Self:
        """One list of dense tensors for each client.

        Kernels trust the caller that all lists match the first in shapes, dtypes and device.
        `addresses` is their (n, tensors) `data_ptr()`, if the caller has it already.
        """
        check_client_count(len(clients))
        first, tensors = clients[0], list(chain.from_iterable(clients))
        layout = lay_out(tuple(map(Tensor.numel, first)), tuple([tensor.dtype for tensor in first]))
        if addresses is None:
            addresses = np.fromiter(map(Tensor.data_ptr, tensors), np.int64, len(tensors))
        pointers = addresses.ravel()
        strided = not all(map(Tensor.is_contiguous, tensors))
        if strided:
            pointers = pointers * [tensor.is_contiguous() for tensor in tensors]
        home = first[0].device if first else CPU
        return cls(clients, pointers.reshape(len(clients), len(first)).T, layout, home, strided)

    def using(
        self,
        *,
        device: torch.device | str | None = None,
        group: "ProcessGroup | None" = None,
        max_memory: int | None = None,
        progress: Progress | None = None,
    ) -> Self:
        """The same matrix with the caller's choices of where and how to work. Collective with `group`."""
        if device is None and group is None and max_memory is None and progress is None:
            return self
        matrix = self._copy()
        if progress is not None:
            if not callable(progress):
                raise TypeError(f"progress must be a function of (done, total); got {progress!r}")
            matrix._progress, matrix.is_streamed = progress, True
        if device is not None:
            matrix.device = _work_device(device, self.home)
            matrix._set_streaming(self._strided)
        if max_memory is not None:
            matrix.max_memory, matrix._has_own_budget = _checked_budget(max_memory), True
        if group is not None:
            matrix._join(Shards(group))
        return matrix

    def _join(self, shards: Shards) -> None:
        own = [
            self.n,
            self.max_memory * self._has_own_budget,
            self.d,
            self._row_bytes,
            self.work_dtype.itemsize,
        ]
        counts, budgets, widths, row_bytes, itemsizes = shards.gather(
            torch.tensor(own, device="cpu")
        ).T.tolist()
        if len(set(counts)) > 1 or len(set(budgets)) > 1:
            raise ValueError(
                f"every rank of group must pass the same clients and max_memory; "
                f"got {counts} clients and max_memory {[budget or None for budget in budgets]}"
            )
        self.shards, self._row_bytes = shards, sum(row_bytes)
        self.total_d, self.first_column = sum(widths), sum(widths[: shards.rank])
        self.work_dtype = torch.float64 if max(itemsizes) == 8 else torch.float32
        if not self._has_own_budget:
            self.max_memory = _default_budget(self.n * self._row_bytes)

    def _set_streaming(self, strided: bool) -> None:
        self._strided = strided
        self.is_streamed = strided or self.device != self.home or self._progress is not None

    def _copy(self) -> Self:
        matrix = object.__new__(type(self))
        matrix.__dict__.update(self.__dict__, _blocks=None)
        return matrix

    @property
    def scratch_bytes(self) -> int:
        return self.max_memory * 3 // 4

    @property
    def idle_bytes(self) -> int:
        """What a primitive may leave allocated while others run: staging's quarter, if it is unused."""
        return 0 if self._strided or self.device != self.home else self.max_memory // 4

    def rows(self, rows: Sequence[int]) -> Self:
        """The matrix of these rows, in this order, under the same memory budget."""
        matrix = self._copy()
        matrix._has_own_budget = True
        matrix._sources = [self._sources[row] for row in rows]
        matrix._pointers, matrix.n = self._pointers.take(rows, axis=1), len(rows)
        return matrix

    def with_rows(self, other: "Matrix") -> Self:
        """This matrix above the rows of `other`, such as the global weights, which has the same layout."""
        if other.layout[:2] != self.layout[:2] or other.home != self.home:
            raise ValueError("added rows must have the lengths, dtypes and device of the updates")
        matrix = self._copy()
        matrix._clients = [own.tensors(row) for own in (self, other) for row in range(own.n)]
        matrix.n = self.n + other.n
        matrix._sources = range(matrix.n)
        matrix._pointers = np.concatenate((self._pointers, other._pointers), axis=1)
        matrix._set_streaming(self._strided or other._strided)
        return matrix

    def of_vectors(self, vectors: Vector, rows: int = 1) -> Self:
        """A matrix with this layout and these settings, of the `rows` vectors that `map_columns` wrote."""
        stacks = [flat.view(rows, -1) for flat in vectors]
        matrix = self._copy()
        matrix._clients = _LazyClients(rows, lambda row: self.split([stack[row] for stack in stacks]))
        matrix.n, matrix._sources = rows, range(rows)
        matrix._set_streaming(False)
        matrix._pointers = np.ones((len(self.layout.lengths), rows), np.int64)
        for part, stack in zip(self.layout.parts, stacks, strict=True):
            if stack.dtype != part.dtype:
                raise ValueError(f"vectors must have the updates' dtype, {part.dtype}; got {stack.dtype}")
            offsets = part.starts[:-1, None] - part.start + np.arange(rows) * stack.stride(0)
            matrix._pointers[part.tensors] = stack.data_ptr() + offsets * part.dtype.itemsize
        return matrix

    def at_home(self) -> Self:
        """The same matrix, worked on where it lies and with no progress: for reading a few columns."""
        matrix = self._copy()
        matrix.device, matrix._progress = self.home, None
        matrix._set_streaming(self._strided)
        return matrix

    def unsharded(self) -> Self:
        """The columns held here, as if no other rank had any."""
        matrix = self._copy()
        matrix.shards, matrix.first_column, matrix.total_d = UNSHARDED, 0, self.d
        return matrix

    def tensors(self, row: int) -> Sequence[Tensor]:
        """One client's tensors, as they were given."""
        return self._clients[self._sources[row]]  # type: ignore[no-any-return]

    def blocks(self) -> Iterable[Block]:
        """One pass over the columns held here. A block is valid until the next one is taken."""
        if self._blocks is None:
            if self.is_streamed:
                return chain.from_iterable(map(self._stream, self.layout.parts))
            self._blocks = list(map(self._whole_block, self.layout.parts))
        return self._blocks

    def _whole_block(self, part: Part) -> Block:
        starts = part.starts + self.first_column if self.first_column else part.starts
        pointers = (
            self._pointers if len(part.tensors) == len(self._pointers) else self._pointers[part.tensors]
        )
        return Block(starts, pointers, part.dtype, self.device)

    def _stream(self, part: Part) -> Iterator[Block]:
        itemsize, uploads = part.dtype.itemsize, self.device != self.home
        stage, budget = None, PROGRESS_BYTES
        if uploads or self._strided:
            # A GPU needs six buffers: two on each side for the upload, and two for results on their way back.
            budget = min(STAGING_BYTES, self.max_memory // (24 if uploads else 4))
        width = min(max(budget // (self.n * itemsize), 1), part.stop - part.start)
        if uploads or self._strided:
            stage = (UploadStage if uploads else Stage)(self.n, width, part.dtype, self.device)
        for start in range(part.start, part.stop, width):
            stop = min(start + width, part.stop)
            tensors, starts, skipped = _overlap(part, start, stop)
            bases = self._pointers[tensors]
            pointers = bases + skipped[:, None] * itemsize
            if stage is not None:
                copied = (bases == 0) | uploads
                self._fill(stage.claim(), tensors, starts - start, skipped, copied)
                offsets = (starts[:-1, None] - start + np.arange(self.n) * width) * itemsize
                pointers = np.where(copied, stage.publish().data_ptr() + offsets, pointers)
            yield Block(starts + self.first_column, pointers, part.dtype, self.device)
            if self._progress is not None:
                self._progress(stop, self.d)

    def _fill(
        self, out: Tensor, tensors: np.ndarray, starts: np.ndarray, skipped: np.ndarray, wanted: np.ndarray
    ) -> None:
        for segment, row in np.argwhere(wanted).tolist():
            source = self.tensors(row)[tensors[segment]]
            copy_range(source, int(skipped[segment]), out[row, starts[segment] : starts[segment + 1]])

    def dense(self, start: int = 0, stop: int | None = None) -> Tensor:
        """A copy of some of the columns held here, (n, stop - start), in `work_dtype` on `device`."""
        stop = self.d if stop is None else min(stop, self.d)
        out = torch.empty(self.n, stop - start, dtype=self.work_dtype, device=self.device)
        for part in self.layout.parts:
            if part.start < stop and start < part.stop:
                tensors, starts, skipped = _overlap(part, max(start, part.start), min(stop, part.stop))
                self._fill(out, tensors, starts - start, skipped, np.ones((len(tensors), self.n), bool))
        return out

    def empty_vector(self, rows: int | None = None) -> Vector:
        """Room on `home` for one vector or, with `rows`, for that many: each part is then (rows, width)."""
        height, empty = () if rows is None else (rows,), self.workspace.empty_result
        return [empty((*height, part.stop - part.start), part.dtype, self.home) for part in self.layout.parts]

    def map_columns(self, kernel: Callable[..., object], vector: Vector, *more: object) -> Vector:
        """Fill an `empty_vector` by `kernel(block, out, *more)`, where `out` is its window, on `device`."""
        if not self.is_streamed:
            for block, out in zip(self.blocks(), vector, strict=True):
                kernel(block, out, *more)
            return vector
        last_download = None
        for block in self.blocks():
            out = self.window(vector, block)
            if self.device == self.home:
                kernel(block, out, *more)
                continue
            on_device = torch.empty_like(out, device=self.device)
            kernel(block, on_device, *more)
            # Each block is collected a turn late, so the host fills the next while the GPU works on this one.
            previous, last_download = last_download, Download(on_device, out)
            if previous is not None:
                previous.finish()
        if last_download is not None:
            last_download.finish()
        return vector

    def window(self, vector: Vector, block: Block) -> Tensor:
        """The view of `vector` under the columns of `block`."""
        part, flat = next(
            pair for pair in zip(self.layout.parts, vector, strict=True) if pair[0].dtype == block.dtype
        )
        start, width = block.start - self.first_column - part.start, block.stop - block.start
        return flat if width == part.stop - part.start else flat[..., start : start + width]

    def split(self, vector: Vector) -> list[Tensor]:
        """Flat views of `vector`, one for each tensor of a client, in the order given."""
        if len(self.layout.lengths) == len(vector) == 1:
            return vector.copy()
        if len(vector) == 1 and len(self.layout.parts[0].tensors) == len(self.layout.lengths):
            return list(vector[0].split_with_sizes(self.layout.lengths))
        pieces: dict[int, Tensor] = {}
        for part, flat in zip(self.layout.parts, vector, strict=True):
            views = flat.split_with_sizes(np.diff(part.starts).tolist()) if len(part.tensors) > 1 else [flat]
            pieces.update(zip(part.tensors.tolist(), views, strict=True))
        return [
            pieces[position] if position in pieces else torch.empty(0, dtype=dtype, device=self.home)
            for position, dtype in enumerate(self.layout.dtypes)
        ]


class _LazyClients(Sequence[Any]):
    """Each client's list of views. Views cost microseconds, so they are made on demand."""

    def __init__(self, n: int, views: Callable[[int], list[Tensor]]):
        self._n, self._views = n, views

    def __len__(self) -> int:
        return self._n

    def __getitem__(self, row: Any) -> Any:
        return self._views(row)


def _overlap(part: Part, start: int, stop: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """The tensors under some columns, the bounds of their segments, and the values skipped in each."""
    first, last = np.searchsorted(part.starts, (start, stop - 1), side="right") - 1
    whole = part.starts[first : last + 2]
    starts = whole.clip(start, stop)
    return part.tensors[first : last + 1], starts, (starts - whole)[:-1]


def check_client_count(n: int) -> None:
    if not 1 <= n <= MAX_CLIENTS:
        raise ValueError(f"updates must hold from 1 to {MAX_CLIENTS} clients; got {n}")


def _default_budget(input_bytes: int) -> int:
    return 2**25 if input_bytes < 20 * 2**25 else min(input_bytes // 20, 2**29)


def _checked_budget(max_memory: int) -> int:
    try:
        budget = index(max_memory)
    except TypeError:
        raise TypeError(f"max_memory must be a whole number of bytes; got {max_memory!r}") from None
    if budget < MIN_MEMORY:
        raise ValueError(f"max_memory must be at least {MIN_MEMORY} bytes (1 MiB); got {budget}")
    return budget


def _work_device(wanted: torch.device | str, home: torch.device) -> torch.device:
    try:
        device = torch.device(wanted)
    except (RuntimeError, TypeError):
        raise ValueError(f'device must name a torch device here, such as "cuda:0"; got {wanted!r}') from None
    if device.type == home.type and (device.type == "cpu" or device.index in (None, home.index)):
        return home
    if home.type != "cpu" or device.type != "cuda":
        raise ValueError(f"device={device} cannot work on updates on {home}: only host updates are streamed")
    if (device.index or 0) >= (count := torch.cuda.device_count()):
        raise ValueError(
            f"device={device} was asked for, but torch sees {count or 'no'} GPU{'s' * (count > 1)}"
        )
    return device if device.index is not None else torch.device("cuda", torch.cuda.current_device())
