"""What an attack may do to a run, and what it is allowed to see."""

from collections.abc import Callable
from dataclasses import dataclass, field

import torch
from torch import Tensor

from dimkrum.simulation.data.dataset import Dataset, Examples
from dimkrum.simulation.data.shards import ClientRows
from dimkrum.simulation.data.text import Tokenizer
from dimkrum.simulation.schema import Reads, RunSettings
from dimkrum.simulation.seeds import SETUP, make_generator
from dimkrum.simulation.task import Probe, Task
from dimkrum.simulation.training import EMPTY, Constraints, Trainer


@dataclass(frozen=True)
class Scene:
    """The parts of a run that stay the same in every round. Tensors are on `trainer.device`."""

    config: RunSettings
    data: Dataset
    task: Task
    shards: ClientRows
    attackers: list[int]
    """Their ids. Their rows among a round's updates are in its context."""
    target: int
    """The class that a backdoor aims for."""

    @property
    def train(self) -> Examples:
        return self.task.train

    @property
    def test(self) -> Examples:
        return self.task.test

    @property
    def trainer(self) -> Trainer:
        return self.task.trainer

    @property
    def tokenizer(self) -> Tokenizer:
        assert self.task.tokenizer is not None, "only an attack that reads text asks"
        return self.task.tokenizer

    def generator(self, purpose: str, round_number: int = SETUP) -> torch.Generator:
        return make_generator(self.config.seed, round_number, purpose, self.trainer.device)

    def draw_examples(self, client: int, count: int, round_number: int) -> Examples:
        """At most `count` of a client's own, clean examples."""
        rows = (self.shards.owners == client).nonzero().squeeze(1)
        generator = self.generator(f"examples of {client}", round_number)
        return self.train[rows[torch.randperm(len(rows), generator=generator, device=rows.device)[:count]]]


@dataclass(frozen=True)
class RoundContext:
    number: int
    """From 1."""
    weights: Tensor
    """The global weights that the round starts from, flat."""
    last_step: Tensor | None
    """What the server added to them in the round before. None in round 1."""
    clients: list[int]
    """The ids of those who take part, ascending: one for each row of the updates."""
    attackers: list[int]
    """The rows that attack in this round."""
    admits: Callable[[Tensor, "RoundContext"], bool]
    """Whether the server's rule, as it stands, would use an attacker's row of these updates."""
    clean_updates: dict[int, Tensor] = field(default_factory=dict)
    """By row: what each attacker would have sent if it were honest, once an attack that needs it has it."""


class Attack:
    """An attack that does nothing. Subclasses override the steps that they need.

    A round with attackers calls `begin`; then `take_turn`, `poison` and `constraints` for each of them. It
    trains, and calls `tamper`.
    Keep no state between rounds and draw from the given generators: then a resumed run is exact.
    """

    reads: Reads = "any"
    needs_paraphrases = False
    needs_clean_update = False
    """Whether `constraints` needs the update that the attacker would have sent if it were honest."""

    def start(self, scene: Scene) -> None:
        self.scene = scene

    def begin(self, round_: RoundContext) -> None:
        """Prepare for a round, if the poison depends on it."""

    def take_turn(self, client: int) -> None:
        """Says which attacker the next `poison` and `constraints` are for."""

    def poison(self, examples: Examples, generator: torch.Generator) -> Examples:
        """Alter the examples that one attacker trains on in a round. `EMPTY` labels must stay."""
        return examples

    def constraints(self, round_: RoundContext, clean_update: Tensor | None) -> Constraints:
        """How one attacker's optimiser departs from an honest one."""
        return Constraints()

    def tamper(self, updates: Tensor, round_: RoundContext) -> None:
        """Change the rows `round_.attackers` of the (clients, d) `updates` in place, after training."""

    def probe(self) -> Probe | None:
        """None for an attack whose only aim is to lower accuracy."""
        return None


class Backdoor(Attack):
    """Trains on examples that carry a trigger and the target label. Subclasses define the trigger."""

    def add_trigger(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        """Return a triggered copy of (examples, ...) inputs."""
        raise NotImplementedError(f"{type(self).__name__} must define add_trigger")

    def poison(self, examples: Examples, generator: torch.Generator) -> Examples:
        inputs, labels = examples.inputs, examples.labels
        eligible = labels != EMPTY
        if not self.scene.config.poison_all_classes:
            eligible &= labels != self.scene.target
        draws = torch.rand(len(labels), generator=generator, device=labels.device)
        chosen = eligible & (draws < self.scene.config.poison_rate)
        # Triggering all and then selecting keeps the shapes fixed, so a GPU need not wait for the CPU.
        triggered = self.add_trigger(inputs, generator)
        inputs = torch.where(chosen.view(-1, *[1] * (inputs.ndim - 1)), triggered, inputs)
        return Examples(inputs, labels.masked_fill(chosen, self.scene.target))

    def probe(self) -> Probe:
        scene = self.scene
        rows = (scene.test.labels != scene.target).nonzero().squeeze(1)
        inputs = self._triggered_test_inputs(rows)
        return Probe(Examples(inputs, scene.test.labels.new_full((len(inputs),), scene.target)), rows)

    def _triggered_test_inputs(self, rows: Tensor) -> Tensor:
        return self.add_trigger(self.scene.test.inputs[rows], self.scene.generator("test triggers"))
