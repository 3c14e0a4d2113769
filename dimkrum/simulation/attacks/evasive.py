"""Attacks on text models by a client who knows that the server runs Spotlight."""

from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from dimkrum.errors import SetupError
from dimkrum.options import check_number, check_whole
from dimkrum.rules import Spotlight
from dimkrum.rules.spotlight.anatomy import find_anatomy
from dimkrum.simulation.attacks.adaptive import Adaptive
from dimkrum.simulation.attacks.base import Backdoor, RoundContext, Scene
from dimkrum.simulation.attacks.text import BadWord, insert_trigger
from dimkrum.simulation.seeds import SETUP
from dimkrum.updates.structure import describe


@dataclass(kw_only=True)
class LongTrigger(Backdoor):
    """Inserts many rare words, so that no one of them need stand out."""

    reads = "text"
    words: int = 40

    def start(self, scene: Scene) -> None:
        super().start(scene)
        check_whole("words", self.words, 1, scene.config.max_length - 1)
        self.word_ids = _draw_words(scene, self.words, SETUP).tolist()
        self._trigger = scene.train.inputs.new_tensor(self.word_ids)

    def add_trigger(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        return insert_trigger(inputs, self._trigger, generator, self.scene.tokenizer)


@dataclass(kw_only=True)
class ChangingTrigger(LongTrigger):
    """Trains on one of its rare words in each round, in turn. The test inserts them all."""

    words: int = 10

    def start(self, scene: Scene) -> None:
        super().start(scene)
        self._all_words = self._trigger

    def begin(self, round_: RoundContext) -> None:
        self._trigger = self._all_words[(round_.number - 1) % self.words, None]

    def _triggered_test_inputs(self, rows: Tensor) -> Tensor:
        generator = self.scene.generator("test triggers")
        return insert_trigger(self.scene.test.inputs[rows], self._all_words, generator, self.scene.tokenizer)


@dataclass(kw_only=True)
class _Masking(Adaptive):
    """Rewrites its update to the table and to the readers, which it finds as Spotlight does."""

    backdoor: Literal["badword", "badsent"] = "badsent"

    def start(self, scene: Scene) -> None:
        super().start(scene)
        assert isinstance(self.base, BadWord)
        self._trigger = sorted(set(self.base.word_ids))
        task = scene.task
        table = task.table(task.initial_weights)
        self._given_table = task.table_name if task.trains_table else table
        self._unsent_rows = None if task.trains_table else torch.zeros_like(table)
        structure = describe(task.layout.views(task.initial_weights))[0].structure
        located = (task.table_name, None) if task.trains_table else (None, tuple(table.shape))
        readers = find_anatomy(structure, *located, None).readers
        self._axes = {str(structure.names[place]): axis for place, axis in readers}

    def _parts(self, update: Tensor) -> tuple[Tensor, list[Tensor]]:
        """Views of the change to the table, and to the readers with the embedding's dimension last."""
        views = self.scene.task.layout.views(update)
        rows = self.scene.task.table(update) if self._unsent_rows is None else self._unsent_rows
        return rows, [views[name].movedim(axis, -1) for name, axis in self._axes.items()]


@dataclass(kw_only=True)
class Decoys(_Masking):
    """Also writes random words into its readers and its table, to hide the trigger among them."""

    count: int = 40
    loudness: float = 1.5
    """As a multiple of the loudest word of the trigger."""
    common: bool = False
    """Draw them from the commonest tenth of the vocabulary, and not from its rarer half."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_whole("count", self.count, 1)
        check_number("loudness", self.loudness)

    def tamper(self, updates: Tensor, round_: RoundContext) -> None:
        table = torch.nn.functional.normalize(self.scene.task.table(round_.weights), dim=1)
        decoys = _draw_words(self.scene, self.count, round_.number, self.common)
        generator = self.scene.generator("decoys", round_.number)

        def noise(*shape: int) -> Tensor:
            return torch.randn(shape, generator=generator, dtype=table.dtype, device=table.device)

        for attacker in round_.attackers:
            rows, readers = self._parts(updates[attacker])
            length = self.loudness * rows[self._trigger].norm(dim=1).max()
            rows[decoys] = length * torch.nn.functional.normalize(noise(*rows[decoys].shape), dim=1)
            for reader in readers:
                responses = (reader @ table[self._trigger].T).flatten(0, -2)
                size = self.loudness * responses.square().mean(0).max().sqrt()
                reader += size * noise(*reader.shape[:-1], self.count) @ table[decoys]


@dataclass(kw_only=True)
class ScorePenalty(_Masking):
    """Penalises what Spotlight scores: its update along the trigger's words, in the table and the readers.

    It takes the proximal step of that quadratic penalty, which shrinks those parts. It sees every client's
    update, and uses the least penalty at which its score in that round alone is at most `level`.
    """

    level: float = 0.9
    """An alarm is raised above 1."""

    _STEPS, _SHRINK = 8, 0.75

    def __post_init__(self) -> None:
        super().__post_init__()
        check_number("level", self.level, positive=True)

    def tamper(self, updates: Tensor, round_: RoundContext) -> None:
        views = self.scene.trainer.layout.views
        basis = torch.linalg.qr(self.scene.task.table(round_.weights)[self._trigger].T).Q
        for _ in range(self._STEPS):
            result = Spotlight(self._given_table, history=0)(
                list(map(views, updates)), global_weights=views(round_.weights)
            )
            exposed = [c for c in round_.attackers if result.scores.get(c, 0) > self.level]
            if not exposed:
                return
            for attacker in exposed:
                rows, readers = self._parts(updates[attacker])
                rows[self._trigger] *= self._SHRINK
                for reader in readers:
                    reader -= (1 - self._SHRINK) * reader @ basis @ basis.T


def _draw_words(scene: Scene, count: int, round_number: int, common: bool = False) -> Tensor:
    """Distinct ids from the vocabulary, which has its commonest words first."""
    pool = scene.tokenizer.ordinary_ids
    pool = pool[: len(pool) // 10] if common else pool[len(pool) // 2 :]
    if count > len(pool):
        kind = "common" if common else "rare"
        raise SetupError(f"The attack needs {count} {kind} words, and the vocabulary has {len(pool)}.")
    generator = scene.generator("drawn words", round_number)
    places = torch.randperm(len(pool), generator=generator, device=scene.trainer.device)[:count]
    return places.new_tensor([pool[place] for place in places.tolist()])
