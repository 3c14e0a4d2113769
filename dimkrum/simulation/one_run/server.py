"""The server of a run: its rule, and what the runner lends to a rule that asks."""

import copy
import weakref
from typing import Any

import torch
from torch import Tensor

from dimkrum.errors import SetupError
from dimkrum.rules import Result, Rule
from dimkrum.rules.steps import innermost
from dimkrum.simulation.attacks import RoundContext, Scene
from dimkrum.simulation.data.shards import ClientRows
from dimkrum.simulation.training import EMPTY
from dimkrum.updates import TooFewClientsError


def trains_on_server(rule: Rule) -> bool:
    return hasattr(innermost(rule), "train_on_server")


class Server:
    """A rule asks by having an attribute of one of these names, left at None.

    words: The vocabulary.
    table: The word embeddings, if they are frozen.
    train_on_server: A function of the global weights, which gives the update of training on the server's
        own clean examples. `slot` holds that optimiser's state, and it takes a client's number of `steps`.
    """

    def __init__(self, rule: Rule, scene: Scene, slot: int, steps: int) -> None:
        self.rule, self._scene, self._slot, self._steps = rule, scene, slot, steps
        self._round: RoundContext | None = None
        self._own_update: Tensor | None = None
        task = scene.task
        # In a cycle with its rule, the server would keep a finished run's trainer until a garbage collection.
        server = weakref.proxy(self)
        self._lent: dict[str, Any] = {"train_on_server": lambda weights: server._train(weights)}
        if task.tokenizer is not None:
            self._lent["words"] = task.tokenizer.words
        if task.table_name is not None and not task.trains_table:
            self._lent["table"] = task.table(task.initial_weights)
        for name, value in self._lent.items():
            if getattr(innermost(rule), name, False) is None:
                setattr(innermost(rule), name, value)

    def aggregate(self, updates: Tensor, round_: RoundContext) -> Result:
        result = self._ask(self.rule, updates, round_, final=round_.number == self._scene.config.rounds)
        self._round = self._own_update = None  # the round refers to the server too
        return result

    def admits(self, updates: Tensor, round_: RoundContext) -> bool:
        """Tries the round on a copy of the rule, so it changes nothing."""
        rule = copy.deepcopy(self.rule, {id(value): value for value in self._lent.values()})
        try:
            selected = self._ask(rule, updates, round_, final=True).selected
        except TooFewClientsError:
            return False
        return any(round_.clients[row] in selected for row in round_.attackers)

    def _ask(self, rule: Rule, updates: Tensor, round_: RoundContext, final: bool) -> Result:
        if round_ is not self._round:
            self._round, self._own_update = round_, None
        # Named tensors, and not the flat matrix, so that a rule can tell layers apart and spare buffers.
        layout = self._scene.task.layout
        ids: dict[str, Any] = {"client_ids": round_.clients} if self._scene.config.clients_per_round else {}
        try:
            return rule(
                layout.by_client(updates), global_weights=layout.views(round_.weights), final=final, **ids
            )
        except TooFewClientsError:
            raise
        except ValueError as error:  # a rule learns only from the updates whether it suits the model
            raise SetupError(f"The rule cannot aggregate round {round_.number}: {error}") from error

    def _train(self, global_weights: object) -> dict[str, Tensor]:
        """Once in a round, however often it is asked."""
        scene, round_ = self._scene, self._round
        assert round_ is not None
        if self._own_update is None:
            config, labels = scene.config, scene.train.labels
            shuffled = torch.randperm(len(labels), generator=scene.generator("server"), device=labels.device)
            own = shuffled[: config.server_examples]
            generator = scene.generator("server batches", round_.number)
            batches = scene.train[
                own[ClientRows(torch.zeros_like(own)).draw(self._steps, config.batch_size, generator)]
            ]
            quota = config.examples_per_round
            batches.labels.view(-1)[len(labels) // config.clients if quota == "epoch" else quota :] = EMPTY
            (self._own_update,) = scene.trainer.train(
                round_.weights,
                batches.inputs,
                batches.labels,
                round_index=round_.number,
                clients=[self._slot],
            )
        return scene.task.layout.views(self._own_update)
