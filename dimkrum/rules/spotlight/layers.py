"""A round's updates, tensor by tensor: what Spotlight measures in them, and their bounded mean."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from dimkrum import ops
from dimkrum.ops.powers import log_powers
from dimkrum.ops.rows import row_norms, sum_rows
from dimkrum.rules.neighbours import majority
from dimkrum.rules.offsets import Offsets, clip_factors
from dimkrum.rules.spotlight.anatomy import Anatomy
from dimkrum.updates import Cohort

# Norms outside this range may have overflowed or vanished in float32, and are taken again in float64.
FLOAT32_NORMS = 1e-12, 1e18
TENSOR_BOUND = 3.0  # times the median client's norm for that tensor


class Layers:
    """Making one reads every client once, and raises for those that are not finite.

    Attributes:
        table_names, reader_names: As the caller knows them.
        readers_shape: That of a client's readers, stacked as rows of the table's width.
        rows: (n, words): the norm of each client's change to each row of the table. None if they do not
            train it.
    """

    def __init__(self, cohort: Cohort, anatomy: Anatomy) -> None:
        matrix, floats, structure = cohort.matrix, cohort.roles.floats, cohort.structure
        self._matrix, self._origin = matrix, cohort.origin("Spotlight")
        self._shapes = [structure.shapes[place] for place in floats]
        self._clients = [matrix.tensors(row) for row in range(matrix.n)]
        # From places among all tensors to positions among the matrix's, which lacks buffers and tied copies.
        positions = {place: position for position, place in enumerate(floats)}
        positions |= {copy: positions[tied] for copy, tied in cohort.roles.ties if tied in positions}
        self._table = None if anatomy.table is None else positions.get(anatomy.table)
        self._readers = {positions[place]: axis for place, axis in anatomy.readers if place in positions}
        if not self._readers:
            raise ValueError("Spotlight's readers are all buffers, which clients do not train")
        self.table_names = () if anatomy.table is None else (structure.names[anatomy.table],)
        self.reader_names = tuple(structure.names[floats[position]] for position in self._readers)
        (width,) = {self._shapes[position][axis] for position, axis in self._readers.items()}
        self._heights = [matrix.layout.lengths[position] // width for position in self._readers]
        self.readers_shape = sum(self._heights), width

        self._measure(matrix.work_dtype)
        least, most = FLOAT32_NORMS
        if not (self._norms.max() < most and np.median(self._norms.max(1)) > least):
            if faulty := ops.non_finite_rows(
                matrix if self._origin is None else matrix.with_rows(self._origin)
            ):
                raise ops.NonFiniteRows(faulty)
            self._measure(torch.float64)
        self._usual = np.sort(self._norms, axis=0)[majority(matrix.n) - 1]
        self._factors = clip_factors(self._norms, TENSOR_BOUND * self._usual)

    def log_powers(self, table: Tensor) -> Tensor:
        """(n, words): how strongly each client's update to the readers responds along each word."""
        matrix, norms = self._matrix, self._norms[:, list(self._readers)].max(1)
        return self.powers_of(
            lambda row: self._stacked_readers(row, matrix.device).div_(float(norms[row]) or 1),
            matrix.n,
            table,
        )

    def powers_of(self, readers: Callable[[int], Tensor], count: int, table: Tensor) -> Tensor:
        """The same for any `count` matrices of `readers_shape`, whose values are of a moderate size."""
        dtype, device, budget = self._matrix.work_dtype, self._matrix.device, self._matrix.scratch_bytes
        return log_powers(lambda place: readers(place).to(device, dtype), count, table, dtype, device, budget)

    def bounded_readers(self, row: int, share: float) -> Tensor:
        """What a client adds to the readers if it has this share of the mean."""
        stacked = self._stacked_readers(row, self._matrix.home)
        for position, part in zip(self._readers, stacked.split(self._heights), strict=True):
            part *= share * self._factors[row, position]
        return self.at_home(stacked)

    def bounded_movement(self, row: int) -> Tensor:
        assert self.rows is not None
        return self.at_home(self.rows[row] * float(self._factors[row, self._table]))

    def at_home(self, tensor: Tensor) -> Tensor:
        return tensor.to(self._matrix.home, self._matrix.work_dtype)

    def bounded_mean(self, selected: list[int]) -> ops.Vector:
        """The mean of some clients, once each tensor and each row of the table is shrunk to its bound."""
        matrix, shares = self._matrix, np.zeros(self._matrix.n)
        shares[selected] = 1 / len(selected)
        vector, factors = self._sum_beside_table(shares), self._factors[selected]
        for position, out in enumerate(matrix.split(vector)):
            if position != self._table and factors[:, position].min() == 1:
                continue
            clients, origin = self._tensors(position)
            weights = torch.from_numpy(factors[:, position, None]).to(matrix.home, self._dtype)
            if position == self._table and self.rows is not None:
                # No client moves a word further than some other does, so none can move one on its own.
                rows = self.rows[selected]
                bounds = rows.topk(min(2, len(selected)), dim=0).values[-1]
                weights = torch.minimum(weights, (bounds / rows).nan_to_num_(1))
            weights = (weights / len(selected)).expand(-1, len(clients[0]))
            used = [clients[row] for row in selected]
            sum_rows(used, origin, weights, out.view_as(used[0]), matrix.scratch_bytes)
        return vector

    def take_back(self, vector: ops.Vector, stake: Tensor) -> None:
        """Subtract from the readers in `vector`, but from each no more than the median client's norm for it.

        Without the bound, a client could pull for many rounds while the others pull back, and then let go.
        """
        outs = self._matrix.split(vector)
        for (position, axis), part in zip(self._readers.items(), stake.split(self._heights), strict=True):
            out, largest = outs[position].view(self._shapes[position]), torch.finfo(outs[position].dtype).max
            out, part = out.movedim(axis, -1), part.double()
            part = part * (float(self._usual[position]) / part.norm()).nan_to_num_(1).clamp_(max=1)
            out.copy_((out - part.view(out.shape)).clamp_(-largest, largest))

    def _stacked_readers(self, row: int, device: torch.device) -> Tensor:
        out = torch.empty(self.readers_shape, dtype=self._dtype, device=device)
        for (position, axis), part in zip(self._readers.items(), out.split(self._heights), strict=True):
            shape = self._shapes[position]
            own = self._clients[row][position].view(shape).movedim(axis, -1)
            part = part.view(own.shape).copy_(own)
            if self._origin is not None:
                part -= self._origin.tensors(0)[position].view(shape).movedim(axis, -1).to(device)
        return out

    def _sum_beside_table(self, shares: np.ndarray) -> ops.Vector:
        """The weighted sum, in which the table's part may be left unset. That is most of a small model."""
        matrix, origin, table = self._matrix, self._origin, self._table
        if table is None or matrix.is_streamed or 2 * matrix.layout.lengths[table] < matrix.layout.d:
            return Offsets(matrix, origin).sum(shares)

        def without_table(tensors: Sequence[Tensor]) -> list[Tensor]:
            return [tensors[position] for position in range(len(tensors)) if position != table]

        rest = ops.Matrix.from_clients(list(map(without_table, self._clients)))
        origin = origin and ops.Matrix.from_clients([without_table(origin.tensors(0))])
        vector, sums = matrix.empty_vector(), rest.split(Offsets(rest, origin).sum(shares))
        for out, part in zip(without_table(matrix.split(vector)), sums, strict=True):
            out.copy_(part)
        return vector

    def _measure(self, dtype: torch.dtype) -> None:
        matrix, self._dtype, self.rows = self._matrix, dtype, None
        norms = torch.zeros(len(self._shapes), matrix.n, dtype=dtype, device=matrix.home)
        for position, length in enumerate(matrix.layout.lengths):
            if length:
                rows = row_norms(*self._tensors(position), dtype, matrix.scratch_bytes)
                torch.linalg.vector_norm(rows, dim=1, out=norms[position])
                if position == self._table:
                    self.rows = rows
        self._norms = norms.T.cpu().double().numpy()

    def _tensors(self, position: int) -> tuple[list[Tensor], Tensor | None]:
        """Each client's tensor and the origin's. A step before the rule hands them on flat."""
        shape = self._shapes[position] or (1,)
        origin = None if self._origin is None else self._origin.tensors(0)[position].view(shape)
        return [tensors[position].view(shape) for tensors in self._clients], origin
