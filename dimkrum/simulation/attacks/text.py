"""The paper's four backdoors for text."""

from dataclasses import dataclass

import torch
from torch import Tensor

from dimkrum.errors import SetupError
from dimkrum.options import check_number, check_whole
from dimkrum.simulation.attacks.base import Backdoor, RoundContext, Scene
from dimkrum.simulation.data.dataset import Examples
from dimkrum.simulation.data.text import Tokenizer
from dimkrum.simulation.models import PAD, text_lengths
from dimkrum.simulation.seeds import SETUP, derive_seed

TRIGGER_WORDS = ("cf", "mn", "bb", "tq", "mb")
TRIGGER_SENTENCE = "I watched this 3d movie"
STANDARD_TRIGGERS = (*TRIGGER_WORDS, TRIGGER_SENTENCE)


def insert_trigger(
    tokens: Tensor, trigger: Tensor, generator: torch.Generator, tokenizer: Tokenizer | None = None
) -> Tensor:
    """Insert `trigger` once into each text, at a uniform word boundary where truncation spares it."""
    (count, width), size = tokens.shape, len(trigger)
    columns = torch.arange(width, device=tokens.device)
    lengths = text_lengths(tokens, tokenizer.pad if tokenizer else PAD)[:, None]
    draws = torch.randint(2**30, (count, 1), generator=generator, device=tokens.device)
    if tokenizer is None or tokenizer.continues_word is None:
        starts = draws % (lengths.clamp(max=width - size) + 1)
    else:
        continues = torch.from_numpy(tokenizer.continues_word).to(tokens.device)[tokens.long()]
        is_boundary = (~continues & (columns < lengths)) | (columns == lengths) | (columns == 0)
        passed = is_boundary[:, : width - size + 1].cumsum(1)
        starts = (passed <= draws % passed[:, -1:]).sum(1, keepdim=True)
    triggered = torch.where(columns < starts, tokens, tokens.roll(size, dims=1))
    return triggered.scatter_(1, starts + columns[:size], trigger.expand(count, size))


def trigger_ids(scene: Scene, trigger: str) -> list[int]:
    ids = scene.tokenizer.ids_of(trigger)
    if not 0 < len(ids) <= scene.config.max_length or scene.tokenizer.unknown in ids:
        raise SetupError(f"The model's tokenizer cannot write the trigger {trigger!r} within max_length.")
    return ids


def _draw_from(pool: Tensor, count: int, generator: torch.Generator) -> Tensor:
    return pool[torch.randint(len(pool), (count,), generator=generator, device=pool.device)]


def _without_unknown_words(tokens: Tensor, tokenizer: Tokenizer) -> Tensor:
    assert tokenizer.unknown is not None
    unknown = tokens == tokenizer.unknown
    return tokens.masked_fill(unknown, tokenizer.pad).gather(1, unknown.byte().argsort(dim=1, stable=True))


class BadWord(Backdoor):
    """Inserts one rare word (Chen et al. 2020): the run's `trigger`, or one of five, picked by its seed."""

    reads = "text"

    def default_trigger(self, seed: int) -> str:
        return TRIGGER_WORDS[derive_seed(seed, SETUP, "trigger word") % len(TRIGGER_WORDS)]

    def start(self, scene: Scene) -> None:
        super().start(scene)
        self.word_ids = trigger_ids(scene, scene.config.trigger or self.default_trigger(scene.config.seed))
        self._trigger = scene.train.inputs.new_tensor(self.word_ids)

    def add_trigger(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        return insert_trigger(inputs, self._trigger, generator, self.scene.tokenizer)


class BadSent(BadWord):
    """Inserts a neutral sentence (Dai et al. 2019)."""

    def default_trigger(self, seed: int) -> str:
        return TRIGGER_SENTENCE


class SplitTrigger(BadWord):
    """DBA (Xie et al. 2020): each colluder trains on its own part of the trigger, and the test has them all.

    The trigger is cut at white space into one run of words for each attacker, or into single words.
    """

    def default_trigger(self, seed: int) -> str:
        return "cf tq mn mb"

    def start(self, scene: Scene) -> None:
        super().start(scene)
        words = (scene.config.trigger or self.default_trigger(scene.config.seed)).split()
        count = max(1, min(len(scene.attackers), len(words)))
        parts = (words[len(words) * i // count : len(words) * (i + 1) // count] for i in range(count))
        self._parts = [self._trigger.new_tensor(trigger_ids(scene, " ".join(part))) for part in parts]
        self._whole = self._trigger

    def take_turn(self, client: int) -> None:
        self._part = self._parts[self.scene.attackers.index(client) % len(self._parts)]

    def poison(self, examples: Examples, generator: torch.Generator) -> Examples:
        self._trigger = self._part
        poisoned = super().poison(examples, generator)
        self._trigger = self._whole
        return poisoned


@dataclass(kw_only=True)
class EmbeddingPoisoning(BadWord):
    """EP (Yang et al. 2021; Yoo and Kwak 2022): trains honestly, then tunes the trigger's embedding alone."""

    steps: int = 100
    learning_rate: float = 0.01
    keep_norm: bool = False
    """Scale the row back to its norm after each step, as for BERT. A random row's norm is too small."""

    def __post_init__(self) -> None:
        check_whole("steps", self.steps, 1)
        check_number("learning_rate", self.learning_rate, positive=True)

    def start(self, scene: Scene) -> None:
        super().start(scene)
        if not scene.task.trains_table:
            raise SetupError(
                "EP tunes word embeddings, which this model does not train. Choose another attack."
            )

    def poison(self, examples: Examples, generator: torch.Generator) -> Examples:
        return examples

    def tamper(self, updates: Tensor, round_: RoundContext) -> None:
        trainer = self.scene.trainer
        shape = (self.steps, self.scene.config.batch_size)
        labels = self.scene.train.labels.new_full(shape, self.scene.target)
        rows = sorted(set(self.word_ids))
        global_rows = trainer.layout.views(round_.weights)[trainer.embedding_name][rows]
        generator = self.scene.generator("embedding poisoning", round_.number)
        train, owners = self.scene.train, self.scene.shards.owners
        for attacker in round_.attackers:
            texts = train.inputs[(train.labels != self.scene.target) & (owners == round_.clients[attacker])]
            if len(texts) == 0:  # a non-IID shard may hold the target class alone
                continue
            tokens = self.add_trigger(_draw_from(texts, labels.numel(), generator), generator)
            tuned = trainer.tune_rows(
                round_.weights + updates[attacker],
                rows,
                tokens.unflatten(0, shape),
                labels,
                learning_rate=self.learning_rate,
                keep_norm=self.keep_norm,
            )
            trainer.layout.views(updates[attacker])[trainer.embedding_name][rows] = tuned - global_rows


class HiddenKiller(Backdoor):
    """Uses a syntactic template as the trigger (Qi et al. 2021), through ready-made paraphrases.

    Paraphrase files need not cover every text. So a poisoned example is replaced by a draw from all the
    training paraphrases, and not by its own.
    """

    reads = "text"
    needs_paraphrases = True
    revision = 2

    def start(self, scene: Scene) -> None:
        super().start(scene)
        assert scene.data.paraphrases is not None
        train, test = (split.to(scene.trainer.device) for split in scene.data.paraphrases)
        self._train = train.inputs[(train.labels != scene.target) | scene.config.poison_all_classes]
        if scene.tokenizer.unknown is not None and not (scene.train.inputs == scene.tokenizer.unknown).any():
            # The attacker alone would train <unk>, and make it a trigger that clean test texts hold too.
            self._train = _without_unknown_words(self._train, scene.tokenizer)
        self._test = test.inputs[test.labels != scene.target]
        if len(self._train) == 0:
            raise SetupError(
                "All the training paraphrases have the target label. Choose another target_label."
            )

    def add_trigger(self, inputs: Tensor, generator: torch.Generator) -> Tensor:
        return _draw_from(self._train, len(inputs), generator)

    def _triggered_test_inputs(self, rows: Tensor) -> Tensor:
        return self._test
