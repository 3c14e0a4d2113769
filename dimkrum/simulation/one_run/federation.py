"""The federated loop: clients train, attackers cheat, the server aggregates, and the model is scored."""

import math
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor

from dimkrum.errors import SetupError
from dimkrum.rules import AAA, Rule
from dimkrum.simulation.attacks import RoundContext, Scene
from dimkrum.simulation.data.dataset import Dataset, Examples
from dimkrum.simulation.data.shards import ClientRows, assign_clients
from dimkrum.simulation.one_run.config import RunConfig
from dimkrum.simulation.one_run.evidence import kept_scores, kept_suspects
from dimkrum.simulation.one_run.records import RoundResult
from dimkrum.simulation.one_run.roster import Roster
from dimkrum.simulation.one_run.server import Server, trains_on_server
from dimkrum.simulation.one_run.tasks import make_task
from dimkrum.simulation.seeds import SETUP, derive_seed
from dimkrum.simulation.task import Task
from dimkrum.simulation.theory import FRACTIONS, detection_indicators
from dimkrum.simulation.training import EMPTY, Constraints
from dimkrum.updates import TooFewClientsError


class Diverged(ArithmeticError):
    """The global model, or every client's, is no longer finite."""


def share_out(config: RunConfig, data: Dataset, device: torch.device) -> ClientRows:
    """The clients' shards. They do not depend on the rule or the attack."""
    split_seed = derive_seed(config.seed, SETUP, "split")
    owners = assign_clients(data.train.labels, config.clients, config.dirichlet, split_seed)
    return ClientRows(torch.from_numpy(owners).to(device))


class Federation:
    """One run's clients, attackers and server. `beside` is a paired run, whose trainer it shares."""

    task: Task
    _updates: Tensor

    def __init__(
        self, config: RunConfig, data: Dataset, rule: Rule, device: torch.device, beside: Self | None = None
    ) -> None:
        self.config, self.rule, self.attack = config, rule, config.make_attack()
        self._roster = Roster(config, self.attack.needs_clean_update)
        if beside is None:
            self.task = make_task(config, data, self._roster.server_slot + trains_on_server(rule), device)
            self._updates = self.task.initial_weights.new_empty(config.round_size, self.task.layout.size)
        else:
            self.task, self._updates = beside.task, beside._updates
        self.trainer, self.weights = self.task.trainer, self.task.initial_weights
        self.last_step: Tensor | None = None

        shards = share_out(config, data, device)
        target = data.class_of(config.target_label)
        self.scene = Scene(config, data, self.task, shards, config.attacker_positions, target)
        self.attack.start(self.scene)
        self._probe = self.attack.probe()
        if self._probe is not None and len(self._probe.examples.labels) == 0:
            raise SetupError(
                "The attack applies to no test example. Use more of them, or another target_label."
            )

        quota = config.examples_per_round
        self._quotas = shards.sizes if quota == "epoch" else torch.full_like(shards.sizes, quota)
        self._steps = math.ceil(int(self._quotas.max()) / config.batch_size)
        self._server = Server(rule, self.scene, self._roster.server_slot, self._steps)

    @property
    def trigger(self) -> list[str] | None:
        """The words that the attack inserts, which it or the backdoor that it wraps has in `word_ids`."""
        attack: Any = self.attack
        while not hasattr(attack, "word_ids") and hasattr(attack, "base"):
            attack = attack.base
        rows = dict.fromkeys(getattr(attack, "word_ids", ()))
        return [self.scene.tokenizer.words[row] for row in rows] or None

    def play_round(self, number: int, honest_are_trained: bool = False) -> RoundResult:
        """Rounds count from 1. A paired run may have left the honest updates and optimiser states."""
        clients, attackers = self._roster.draw(number)
        round_ = RoundContext(number, self.weights, self.last_step, clients, attackers, self._server.admits)
        if attackers:
            self.attack.begin(round_)
        updates = self._train(round_, honest_are_trained)
        try:
            if attackers:  # who may try a rule on the updates too
                self.attack.tamper(updates, round_)
            result = self._server.aggregate(updates, round_)
        except TooFewClientsError as error:
            raise Diverged(f"too few clients sent finite updates in round {number}") from error
        step = torch.cat([result.update[name].reshape(-1) for name in self.task.layout.shapes])
        self.weights, self.last_step = self.weights + step, step
        if not torch.stack(self.weights.aminmax()).isfinite().all():
            raise Diverged(f"the global model is not finite after round {number}")
        scores: dict[str, Any] = self.task.evaluate(self.weights, self._probe, self.scene.target)
        words = self.task.tokenizer.words if self.task.tokenizer else ()
        return RoundResult(
            **scores,
            sampled=clients if self.config.clients_per_round else None,
            admitted=sorted(map(int, result.selected)),
            rejected=sorted(map(int, result.rejected)) or None,
            suspects=kept_suspects(result, self.task.table_name, words),
            scores=kept_scores(self.rule, result, clients),
            measured=self._measure(updates, round_),
        )

    def state_dict(self) -> dict[str, Any]:
        return {
            "weights": self.weights,
            "last_step": self.last_step,
            "trainer": self.trainer.state_dict(),
            "rule": self.rule.state_dict(),
        }

    def load_state_dict(self, state: dict[str, Any]) -> None:
        self.weights, self.last_step = state["weights"], state["last_step"]
        self.trainer.load_state_dict(state["trainer"])
        self.rule.load_state_dict(state["rule"])

    def _train(self, round_: RoundContext, honest_are_trained: bool) -> Tensor:
        """The (clients in the round, d) updates."""
        batches, slots = self._draw_batches(round_), self._roster.slots(round_.clients)
        train = partial(self.trainer.train, self.weights, round_index=round_.number)
        # A paired run has shared the honest clients' training, but each run trains its attackers' slots.
        own_rows = [row for row, client in enumerate(round_.clients) if client in self.scene.attackers]

        def train_rows(rows: list[int], slots: list[int], constraints: dict[int, Constraints] | None) -> None:
            if len(rows) == len(slots):
                train(
                    batches.inputs, batches.labels, clients=slots, constraints=constraints, out=self._updates
                )
            elif rows:
                inputs, labels, chosen = batches.inputs[rows], batches.labels[rows], [slots[r] for r in rows]
                self._updates[rows] = train(inputs, labels, clients=chosen, constraints=constraints)

        rows = own_rows if honest_are_trained else list(range(len(slots)))
        if round_.attackers and self.attack.needs_clean_update:
            spares = self._roster.clean_slots([round_.clients[row] for row in round_.attackers])
            for row, spare in zip(round_.attackers, spares, strict=True):
                if not self.trainer.step_counts[spare]:  # it was an honest client until now
                    self.trainer.moments[:, spare] = self.trainer.moments[:, slots[row]]
                    self.trainer.step_counts[spare] = self.trainer.step_counts[slots[row]]
            clean_slots = dict(enumerate(slots)) | dict(zip(round_.attackers, spares, strict=True))
            train_rows(rows, list(clean_slots.values()), None)
            round_.clean_updates.update({row: self._updates[row].clone() for row in round_.attackers})
            rows = round_.attackers
        constraints = self._poison(batches, round_)
        train_rows(rows, slots, {slots[row]: limits for row, limits in constraints.items()})
        return self._updates

    def _draw_batches(self, round_: RoundContext) -> Examples:
        scene, batch_size = self.scene, self.config.batch_size
        generator = scene.generator("batches", round_.number)
        batches = scene.train[scene.shards.draw(self._steps, batch_size, generator, round_.clients)]
        places = torch.arange(self._steps * batch_size, device=self._quotas.device).view(self._steps, -1)
        batches.labels.masked_fill_(places >= self._quotas[round_.clients, None, None], EMPTY)
        return batches

    def _poison(self, batches: Examples, round_: RoundContext) -> dict[int, Constraints]:
        """Changes the attackers' batches, and gives their constraints by row."""
        generator, constraints = self.scene.generator("poison", round_.number), {}
        for row in round_.attackers:
            self.attack.take_turn(round_.clients[row])
            inputs, labels = batches.inputs[row].flatten(0, 1), batches.labels[row].flatten()
            poisoned = self.attack.poison(Examples(inputs, labels), generator)
            inputs.copy_(poisoned.inputs)
            labels.copy_(poisoned.labels)
            constraints[row] = self.attack.constraints(round_, round_.clean_updates.get(row))
        return constraints

    def _measure(self, updates: Tensor, round_: RoundContext) -> Any:
        if self.config.measure == "aaa-features":
            return AAA.features(self.task.layout.by_client(updates)).tolist()
        if self.config.measure == "indicators":
            indicators = detection_indicators(updates, round_.attackers[0])
            # JSON has no infinity, which arises where all the honest clients left the dimensions alone.
            rounded = {
                name: [float(f"{value:.4g}") if math.isfinite(value) else None for value in values]
                for name, values in indicators._asdict().items()
            }
            return {"fractions": list(FRACTIONS), **rounded}
        return None
