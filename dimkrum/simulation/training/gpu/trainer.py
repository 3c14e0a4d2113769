"""The GPU trainer: deals a round's clients into stacks, and moves their state in and out."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext

import numpy as np
import torch
from torch import Tensor, nn

from dimkrum.simulation.models import BiRNN, TextCNN
from dimkrum.simulation.training.gpu.convolution import ConvolutionEncoder
from dimkrum.simulation.training.gpu.graphs import side_by_side
from dimkrum.simulation.training.gpu.network import Encoder, Network
from dimkrum.simulation.training.gpu.recurrence import RecurrentEncoder
from dimkrum.simulation.training.gpu.stack import Stack
from dimkrum.simulation.training.idle_adam import adam_tables
from dimkrum.simulation.training.plain import PlainTrainer
from dimkrum.simulation.training.settings import EMPTY, Constraints, TrainingSettings

NUM_STREAMS = 2
"""Stacks run side by side, so that one's small kernels hide behind another's Adam step."""
MAX_STACK = 8
"""Clients in a stack. More clients than the stacks hold take turns, which bounds memory."""
MAX_PLAN_ENTRIES = 2**23
"""Longer rounds are planned in stretches, of at most this many tokens or vocabulary flags for each client."""
MAX_BATCH = 128
"""The pool's gradient compares all pairs of examples, so larger batches take the plain loop."""
_KEPT_STACKS = 6


class GpuTrainer(PlainTrainer):
    """Trains the paper's text models with Adam, in Triton kernels and batched matrix products."""

    name = "gpu"

    def __init__(
        self, model: nn.Module, num_clients: int, settings: TrainingSettings, device: torch.device | str
    ) -> None:
        super().__init__(model, num_clients, settings, device)
        assert isinstance(self.model, TextCNN | BiRNN)
        encoder: Encoder = (
            ConvolutionEncoder(self.model)
            if isinstance(self.model, TextCNN)
            else RecurrentEncoder(self.model, settings)
        )
        operand_dtype = torch.bfloat16 if settings.precision == "bfloat16" else settings.dtype
        self._network = Network(self.model, encoder, self.layout, operand_dtype)
        self._stacks: dict[tuple[int, torch.Size], Stack] = {}
        self._adam_tables: dict[float, Tensor] = {}

    def _train(
        self,
        weights: Tensor,
        inputs: Tensor,
        labels: Tensor,
        clients: list[int],
        seeds: list[int],
        constraints: list[Constraints],
        out: Tensor,
    ) -> None:
        if labels.shape[2] > MAX_BATCH:
            self.name = PlainTrainer.name
            super()._train(weights, inputs, labels, clients, seeds, constraints, out)
            return
        self.name = GpuTrainer.name
        with self._on_device():
            tokens, labels = inputs.to(self.device), labels.to(self.device)
            packed_weights = self._network.packing.pack_weights(weights)
            for start in range(0, len(clients), NUM_STREAMS * MAX_STACK):
                turn = slice(start, start + NUM_STREAMS * MAX_STACK)
                self._train_together(
                    packed_weights, tokens[turn], labels[turn], clients[turn], seeds[turn], constraints[turn],
                    out[turn],
                )  # fmt: skip
            out -= weights

    def _train_together(
        self,
        packed_weights: Tensor,
        tokens: Tensor,
        labels: Tensor,
        clients: list[int],
        seeds: list[int],
        constraints: list[Constraints],
        trained: Tensor,
    ) -> None:
        packing = self._network.packing
        groups = np.array_split(range(len(clients)), min(NUM_STREAMS, len(clients)))
        shares = [slice(group[0], group[-1] + 1) for group in groups]
        stacks = {self._stack(index, tokens[share]): share for index, share in enumerate(shares)}
        for stack, share in stacks.items():
            stack.load(packed_weights, constraints[share])
            for row, client in enumerate(clients[share]):
                for moment, packed in zip(self.moments[:, client], stack.state[1:], strict=True):
                    packing.pack(moment, out=packed[row])

        for stretch in self._stretches(tokens):
            schedule = self._schedule(self.settings.learning_rate, self.step_counts[clients], stretch)
            # Each stretch counts its steps from 0, so it needs its own dropout seeds.
            offset_seeds = [seed + (stretch.start << 32) for seed in seeds]
            extents = []
            for stack, share in stacks.items():
                batches = tokens[share, stretch], labels[share, stretch]
                extents.append(stack.prepare(*batches, offset_seeds[share], schedule[share]))
                stack.reach_first_uses()
            extents_by_step = torch.stack(extents, dim=1).tolist()
            with side_by_side([stack.graphs for stack in stacks]):
                for step_extents in extents_by_step:
                    for stack, extent in zip(stacks, step_extents, strict=True):
                        stack.train(*extent)

        for stack, share in stacks.items():
            for row, (client, weights) in enumerate(zip(clients[share], trained[share], strict=True)):
                for flat, packed in zip((weights, *self.moments[:, client]), stack.state, strict=True):
                    packing.unpack(packed[row], out=flat)

    def _logits(self, weights: Tensor, inputs: Tensor) -> Tensor:
        with self._on_device():
            return self._network.logits(weights, inputs.to(self.device))

    def _tune_rows(
        self,
        weights: Tensor,
        rows: list[int],
        tokens: Tensor,
        labels: Tensor,
        learning_rate: float,
        keep_norm: bool,
    ) -> Tensor:
        num_steps = int((labels != EMPTY).any(dim=1).sum())
        if labels.shape[1] > MAX_BATCH or not rows or not num_steps:
            return super()._tune_rows(weights, rows, tokens, labels, learning_rate, keep_norm)
        packing = self._network.packing
        distinct_rows = sorted(set(rows))
        with self._on_device():
            tokens, labels = (each[None, :num_steps].to(self.device) for each in (tokens, labels))
            stack = self._stack(0, tokens)
            stack.load(packing.pack_weights(weights))
            stack.choose_tuned(distinct_rows)
            for moment in stack.state[1:]:
                moment.zero_()
            for stretch in self._stretches(tokens):
                schedule = self._schedule(learning_rate, torch.tensor([0]), stretch)
                extents = stack.prepare(tokens[:, stretch], labels[:, stretch], [0], schedule).tolist()
                with side_by_side([stack.graphs]):
                    for num_distinct, longest in extents:
                        stack.tune(num_distinct, longest, len(distinct_rows), keep_norm)
            return packing.table(stack.state[0][0])[rows, : packing.embedding_dim]

    def _stretches(self, tokens: Tensor) -> list[slice]:
        _, steps, batch, length = tokens.shape
        size = max(1, MAX_PLAN_ENTRIES // max(batch * length, self._network.packing.vocab_size))
        return [slice(start, min(start + size, steps)) for start in range(0, steps, size)]

    def _stack(self, stream_index: int, tokens: Tensor) -> Stack:
        """A stack for (clients, steps, batch, length) tokens. The last few are kept, with their graphs."""
        key = (stream_index, tokens[:, self._stretches(tokens)[0]].shape)
        stack = self._stacks.pop(key, None) or Stack(self._network, key[1], self.settings.dtype)
        self._stacks[key] = stack
        if len(self._stacks) > _KEPT_STACKS:
            del self._stacks[next(iter(self._stacks))]
        return stack

    def _schedule(self, learning_rate: float, step_counts: Tensor, stretch: slice) -> Tensor:
        """Each client's rows of Adam's tables for a stretch of the round, as the Adam kernels read them."""
        last_step = int(step_counts.max()) + stretch.stop
        if last_step >= len(self._adam_tables.get(learning_rate, ())):
            tables = adam_tables(last_step, learning_rate, self.settings.dtype)
            self._adam_tables[learning_rate] = torch.column_stack(tables).to(self.device)
        steps = step_counts[:, None] + torch.arange(stretch.start, stretch.stop + 1)
        return self._adam_tables[learning_rate][steps.to(self.device, non_blocking=True)]

    @contextmanager
    def _on_device(self) -> Iterator[None]:
        """Triton launches on the current device, whichever its arguments are on."""
        current = torch.cuda.device(self.device) if self.device.type == "cuda" else nullcontext()
        with current, self._matmul_precision(), torch.no_grad():
            yield
