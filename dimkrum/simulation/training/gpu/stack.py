"""Several clients that take their steps together, in buffers whose addresses CUDA graphs can hold."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from dimkrum.simulation.training.gpu.graphs import StepGraphs
from dimkrum.simulation.training.gpu.kernels import adam
from dimkrum.simulation.training.gpu.kernels.tokens import embed_kernel
from dimkrum.simulation.training.gpu.network import Network
from dimkrum.simulation.training.gpu.plan import Texts, TokenPlan, capacity_for
from dimkrum.simulation.training.settings import Constraints

_EMBED_SLOTS = 4  # divides every capacity
# Four float32 values to a thread. With more, the narrower gradients pass through shared memory.
_ADAM_BLOCK, _ADAM_WARPS, _ROW_WARPS = 1024, 8, 4


class PackedConstraints(NamedTuple):
    """`Constraints` for each client. Vectors are only read where the client's `kind` calls for them."""

    kind: Tensor
    penalty: Tensor
    allowed: Tensor
    anchor: Tensor
    radius: Tensor


class Stack:
    """Call `load`; for each stretch of steps `prepare`, `reach_first_uses` and `train`; then read `state`.

    To tune embedding rows instead, call `load` and `choose_tuned`, then `prepare` and `tune`.
    """

    def __init__(self, network: Network, shape: torch.Size, dtype: torch.dtype) -> None:
        """`shape` is the most that `prepare` will get: (clients, steps, batch, length)."""
        clients, steps, batch, _ = shape
        packing, device = network.packing, network.device
        self.network, self.packing = network, packing
        self.plan = TokenPlan(shape, packing.vocab_size, device)
        self.graphs = StepGraphs(device)
        self.state = tuple(torch.zeros(clients, packing.size, dtype=dtype, device=device) for _ in range(3))
        """Packed weights, first moments and second moments."""
        weights = self.state[0]
        self._schedule = weights.new_zeros(clients, steps + 1, adam.SCHEDULE_WIDTH.value)
        self._features = network.new_features(clients, batch)
        self._gradients = weights.new_zeros(clients, packing.matrix_size, dtype=network.operand_dtype)
        self._operands = None if network.operand_dtype == dtype else torch.zeros_like(self._gradients)
        self._constraints: PackedConstraints | None = None
        self._is_constrained = False
        self._tuned: dict[int, tuple[Tensor, Tensor]] = {}
        block_width = triton.next_power_of_2(packing.embedding_width)
        self._row_sizes = (packing.embedding_dim, packing.embedding_width, block_width)

    def load(self, packed_weights: Tensor, constraints: Sequence[Constraints] = ()) -> None:
        self.state[0].copy_(packed_weights)
        if self._operands is not None:
            self._operands.copy_(packed_weights[self.packing.matrix_start :])
        kinds = [_kind(constraint) for constraint in constraints]
        self._is_constrained = any(kind != adam.FREE.value for kind in kinds)
        if self._is_constrained:
            self._load_constraints(constraints, kinds)

    def _load_constraints(self, constraints: Sequence[Constraints], kinds: list[int]) -> None:
        weights = self.state[0]
        packed = self._constraints = self._constraints or PackedConstraints(
            weights.new_empty(len(weights), dtype=torch.int32),
            weights.new_empty(len(weights)),
            *(torch.empty_like(weights, dtype=dtype) for dtype in (torch.bool, None, None)),
        )
        packed.kind.copy_(torch.tensor(kinds))
        packed.penalty.copy_(torch.tensor([each.penalty for each in constraints], dtype=weights.dtype))
        for row, constraint in enumerate(constraints):
            if kinds[row] == adam.FREE.value:
                continue
            for buffer, vector, default in (
                (packed.allowed, constraint.gradient_mask, True),
                (packed.anchor, constraint.anchor, 0),
                (packed.radius, constraint.radius, torch.inf),
            ):
                if vector is None:
                    buffer[row].fill_(default)
                else:
                    self.packing.pack(vector, out=buffer[row])
            self.packing.table(packed.allowed[row])[list(constraint.frozen_rows)] = False

    def prepare(self, tokens: Tensor, labels: Tensor, seeds: list[int], schedule: Tensor) -> Tensor:
        """Plan the next steps. Returns the extents of each, for `train` or `tune`."""
        self._schedule[:, : schedule.shape[1]] = schedule
        return self.plan.fill(tokens, labels, seeds)

    def reach_first_uses(self) -> None:
        """Take each embedding row through its idle steps before the plan first uses it."""
        weights = self.state[0]
        adam.reach_first_use_kernel[self.packing.vocab_size, len(weights)](
            self.state, self._constraints if self._is_constrained else None, self.plan.first_idle,
            self._schedule, weights.stride(0), self._schedule.stride(0), *self._row_sizes,
            num_warps=_ROW_WARPS, enable_fp_fusion=True,
        )  # fmt: skip

    def train(self, num_distinct: int, longest: int) -> None:
        """Take the next planned step."""
        self.graphs.run(self._train, *self._shape(num_distinct, longest), self._is_constrained)

    def choose_tuned(self, rows: list[int]) -> None:
        """Name the rows that `tune` changes. Their present norms are those that it can keep."""
        weights, count = self.state[0], len(rows)
        if count not in self._tuned:
            self._tuned[count] = (weights.new_empty(count, dtype=torch.int64), weights.new_empty(count))
        tokens, norms = self._tuned[count]
        tokens.copy_(torch.tensor(rows))
        norms.copy_(self.packing.table(weights[0])[tokens].norm(dim=1))

    def tune(self, num_distinct: int, longest: int, num_rows: int, keep_norm: bool) -> None:
        """Take the next planned step of a lone client for the chosen rows alone, with dropout off."""
        self.graphs.run(self._tune, *self._shape(num_distinct, longest), num_rows, keep_norm)

    def _shape(self, num_distinct: int, longest: int) -> tuple[int, int]:
        return capacity_for(num_distinct), self.network.encoder.unrolled_length(longest)

    def _train(self, capacity: int, longest: int, is_constrained: bool) -> None:
        plan, packing, schedule = self.plan, self.packing, self._schedule
        clients, constraints = len(schedule), self._constraints if is_constrained else None
        row_gradients = self._backpropagate(capacity, longest, self.network.dropout)
        adam.row_adam_kernel[capacity, clients](
            self.state, constraints, row_gradients, plan.distinct, plan.idle, schedule, plan.step,
            packing.size, schedule.stride(0), plan.max_distinct, *self._row_sizes,
            num_warps=_ROW_WARPS, enable_fp_fusion=True,
        )  # fmt: skip
        adam.matrix_adam_kernel[triton.cdiv(packing.matrix_size, _ADAM_BLOCK), clients](
            self.state, constraints, self._gradients, self._operands, packing.is_weight, schedule,
            plan.num_steps, plan.step, packing.size, schedule.stride(0), packing.matrix_start,
            packing.matrix_size, _ADAM_BLOCK, num_warps=_ADAM_WARPS, enable_fp_fusion=True,
        )  # fmt: skip
        plan.step.add_(1)

    def _tune(self, capacity: int, longest: int, num_rows: int, keep_norm: bool) -> None:
        plan, (tokens, norms) = self.plan, self._tuned[num_rows]
        row_gradients = self._backpropagate(capacity, longest, dropout=0.0)
        adam.tune_row_kernel[(num_rows,)](
            self.state, row_gradients, plan.distinct, tokens, norms if keep_norm else None, self._schedule,
            plan.step, capacity, plan.max_distinct, *self._row_sizes, BLOCK_SLOTS=2048,
            enable_fp_fusion=True,
        )  # fmt: skip
        plan.step.add_(1)

    def _backpropagate(self, capacity: int, longest: int, dropout: float) -> Tensor:
        plan, packing, weights = self.plan, self.packing, self.state[0]
        dim, width, block_width = self._row_sizes
        embedded = self._gradients.new_empty(len(weights), capacity, width)
        embed_kernel[capacity // _EMBED_SLOTS, len(weights)](
            weights, plan.distinct, plan.step, embedded, packing.size, plan.max_distinct,
            dim, width, _EMBED_SLOTS, block_width,
        )  # fmt: skip
        texts = Texts(plan.slots, plan.lengths, plan.step, plan.seeds, float(dropout), longest)
        operands = weights[:, packing.matrix_start :] if self._operands is None else self._operands
        matrices, gradients = packing.matrices(operands), packing.matrices(self._gradients)
        return self.network.backpropagate(plan, texts, embedded, self._features, matrices, gradients)


def _kind(constraint: Constraints) -> int:
    if constraint.penalty or constraint.radius is not None:
        return adam.ANCHORED.value
    return (
        adam.MASKED if constraint.frozen_rows or constraint.gradient_mask is not None else adam.FREE
    ).value
