"""A round's updates, tensor by tensor: what Spotlight measures in them, and their bounded mean."""

from collections.abc import Sequence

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

        self._measure(matrix.work_dtype)
        least, most = FLOAT32_NORMS
        if not (self._norms.max() < most and np.median(self._norms.max(1)) > least):
            if faulty := ops.non_finite_rows(
                matrix if self._origin is None else matrix.with_rows(self._origin)
            ):
                raise ops.NonFiniteRows(faulty)
            self._measure(torch.float64)

    def log_powers(self, table: Tensor) -> Tensor:
        """(n, words): how strongly each client's update to the readers responds along each word."""
        matrix, width = self._matrix, table.shape[1]
        readers = [(*self._tensors(position), axis) for position, axis in self._readers.items()]
        heights = [clients[0].numel() // width for clients, _, _ in readers]
        norms = self._norms[:, list(self._readers)].max(1)

        def stacked(row: int) -> Tensor:
            out = torch.empty(sum(heights), width, dtype=self._dtype, device=matrix.device)
            for (clients, origin, axis), part in zip(readers, out.split(heights), strict=True):
                own = clients[row].movedim(axis, -1)
                part = part.view(own.shape).copy_(own)
                if origin is not None:
                    part -= origin.movedim(axis, -1).to(matrix.device)
            return out.div_(float(norms[row]) or 1).to(matrix.work_dtype)

        return log_powers(stacked, matrix.n, table, matrix.work_dtype, matrix.device, matrix.scratch_bytes)

    def bounded_mean(self, selected: list[int]) -> ops.Vector:
        """The mean of some clients, once each tensor and each row of the table is shrunk to its bound."""
        matrix, shares = self._matrix, np.zeros(self._matrix.n)
        shares[selected] = 1 / len(selected)
        vector = self._sum_beside_table(shares)
        usual = np.sort(self._norms, axis=0)[majority(matrix.n) - 1]
        factors = clip_factors(self._norms[selected], TENSOR_BOUND * usual)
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
