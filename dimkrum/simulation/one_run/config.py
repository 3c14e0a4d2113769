"""A run's settings, checked and completed, and the key by which its record is found."""

import json
import re
import typing
from collections.abc import Mapping
from dataclasses import dataclass, fields
from functools import cached_property
from hashlib import sha256
from pathlib import Path
from typing import Any

from torch import nn

from dimkrum.assignments import merge
from dimkrum.errors import SetupError
from dimkrum.options import build, check_name, check_number, check_whole, typed
from dimkrum.rules import Rule
from dimkrum.simulation.attacks import Attack
from dimkrum.simulation.data.dataset import PREPARATION_REVISIONS
from dimkrum.simulation.data.generated import GENERATED
from dimkrum.simulation.data.sources import NAMED_DATASETS
from dimkrum.simulation.data.text import SPECIAL_WORDS, Tokenizer, split_words
from dimkrum.simulation.one_run import catalog
from dimkrum.simulation.one_run.learnt_rules import LearntRule
from dimkrum.simulation.one_run.revisions import added_options_of, revised, revision_of
from dimkrum.simulation.schema import BY_MODEL, RunSettings, is_images
from dimkrum.simulation.seeds import SETUP, derive_seed
from dimkrum.simulation.training.settings import TrainingSettings

_PAPER_DEFAULTS = {"max_length": 200, "examples_per_round": 10_000, "batch_size": 32, "learning_rate": 1e-3}
# A pretrained model needs few steps. Adapters start from nothing, so theirs are long.
_ADAPTER_DEFAULTS = {"max_length": 128, "examples_per_round": 128, "batch_size": 16, "learning_rate": 2e-3}
_FINE_TUNING_DEFAULTS = _ADAPTER_DEFAULTS | {"learning_rate": 1e-4}

# The paper gives none for images. These are Wan and Chen's (2021), with longer steps: at their 0.01 and 0.5,
# 30 rounds end before the model has fitted the digits, let alone a trigger that one client in ten shows it.
_IMAGE_DEFAULTS = {
    "model": "mnist-cnn",
    "attack": "badnets",
    "target_label": 2,
    "optimizer": "sgd",
    "learning_rate": 0.05,
    "momentum": 0.9,
    "batch_size": 128,
    "examples_per_round": 6000,  # an epoch of the whole MNIST, however many rows a copy has
}

_LIMITS = {
    "seed": (0, 2**63 - 1),
    "clients": (1, 1000),
    "rounds": (1, 100_000),
    "batch_size": (1, 100_000),
    "examples_per_round": (1, 10_000_000),
    "server_examples": (1, 10**9),
    "train_size": (1, 10**9),
    "test_size": (1, 10**9),
    "vocab_size": (100, 10_000_000),
    "max_length": (8, 10_000),
}

# Left out of a key while they have these values, so that records from before them keep their names.
_ADDED_SETTINGS = {
    name: getattr(RunSettings, name)
    for name in ("clients_per_round", "attackers_take_part", "attack_start", "attack_end", "server_examples")
}


@dataclass(frozen=True, kw_only=True)
class RunConfig(RunSettings):
    """Everything that decides a run's result. The defaults are the paper's, but a rule's are its own.

    `model`, `attack` and `rule` each take a name or a class of your own. Their options are checked
    against its constructor and completed with its defaults, so that a record holds every setting.
    """

    def __post_init__(self) -> None:
        for name, annotation in _FIELD_TYPES.items():
            if name not in catalog.PARTS and getattr(self, name) is not BY_MODEL:
                self._set(name, typed(getattr(self, name), annotation, name))
        self._set("model", catalog.full_model_name(self.model))
        for part in catalog.PARTS:
            options = catalog.complete(part, getattr(self, part), getattr(self, f"{part}_options"))
            self._set(f"{part}_options", options)
        self._choose_defaults()
        self._check_ranges()
        if not Path(self.dataset).suffix:
            check_name(self.dataset, [*NAMED_DATASETS, GENERATED], "dataset")
            if self.test_file:
                raise SetupError(f"{self.dataset} has its own test set. Leave out test_file.")
        self._check_attackers()
        self._check_parts()

    @classmethod
    def from_settings(cls, settings: Mapping[str, Any]) -> "RunConfig":
        """As the constructor, but it suggests a key for a misspelt one, and MNIST has defaults of its own."""
        for key in settings:
            check_setting_name(key)
        return cls(**merge(_IMAGE_DEFAULTS if is_images(settings.get("dataset")) else {}, settings))

    @classmethod
    def from_record(cls, settings: Mapping[str, Any]) -> "RunConfig":
        """The config of a recorded run. An option that is newer than the record keeps the old behaviour."""
        unrecorded = {
            f"{part}_options": added_options_of(catalog.factory(part, settings[part]))
            for part in catalog.PARTS
        }
        return cls.from_settings(merge(unrecorded, settings))

    def describe(self) -> dict[str, Any]:
        """Every setting, for JSON."""
        settings = {name: getattr(self, name) for name in _FIELD_TYPES}
        return settings | {part: self.name_of(part) for part in catalog.PARTS}

    @cached_property
    def key(self) -> str:
        """Shared by the runs that differ only in their seed."""
        return self.key_at(self.revisions)

    def key_at(self, revisions: Mapping[str, int]) -> str:
        """The key of these settings under any revisions of the algorithms."""
        settings = self.describe()
        # Leaving out an option that keeps the old behaviour keeps the names of records and checkpoints.
        for part in catalog.PARTS:
            old = added_options_of(self._class_of(part)).items()
            options = settings[f"{part}_options"].items()
            settings[f"{part}_options"] = dict(option for option in options if option not in old)
        return settings_key(settings, revisions)

    @property
    def revisions(self) -> dict[str, int]:
        """Of each algorithm that the run's result depends on."""
        revisions = {part: revision_of(self._class_of(part)) for part in catalog.PARTS}
        for options, name in ((self.attack_options, "backdoor"), (self.rule_options, "training_attack")):
            if isinstance(inner := options.get(name), str) and inner in catalog.ATTACKS:
                revisions[name] = revision_of(catalog.ATTACKS[inner])
        return revisions | {"data": PREPARATION_REVISIONS[self.reads]}

    @property
    def name(self) -> str:
        """Identifies the run, and is safe as a file name."""
        parts = (Path(self.dataset).stem, self.name_of("attack"), self.name_of("rule"))
        readable = [re.sub(r"[^a-z0-9]+", "-", part.lower())[-40:].strip("-") for part in parts]
        return "_".join([*readable, self.key, f"seed{self.seed}"])

    def name_of(self, part: str) -> str:
        """The name of the "model", "attack" or "rule"."""
        return catalog.name_of(getattr(self, part))

    def make_model(self, num_classes: int, tokenizer: Tokenizer | None = None) -> nn.Module:
        offered = {"vocab_size": self.vocab_size + len(SPECIAL_WORDS), "num_classes": num_classes}
        source = {"tokenizer": tokenizer} if self.pretrained_model else {}
        return build(self._class_of("model"), self.model_options, **offered, **source)

    def make_attack(self) -> Attack:
        return build(self._class_of("attack"), self.attack_options)

    def make_rule(self) -> Rule | LearntRule:
        return catalog.make_rule(self.rule, self.rule_options, derive_seed(self.seed, SETUP, "rule"))

    def training_runs(self) -> list["RunConfig"]:
        """The runs that must finish before this one can start: none, unless its rule learns from them."""
        rule = self.make_rule()
        return rule.training_runs(self) if isinstance(rule, LearntRule) else []

    def training_settings(self) -> TrainingSettings:
        names = [setting.name for setting in fields(TrainingSettings)]
        return TrainingSettings(**{name: getattr(self, name) for name in names})

    def _class_of(self, part: str) -> Any:
        return catalog.factory(part, getattr(self, part))

    def _set(self, name: str, value: Any) -> None:
        object.__setattr__(self, name, value)

    def _choose_defaults(self) -> None:
        if self.clients_per_round == self.clients:
            self._set("clients_per_round", None)
        defaults = _PAPER_DEFAULTS
        if self.pretrained_model:
            defaults = _ADAPTER_DEFAULTS if self.model_options["lora_rank"] else _FINE_TUNING_DEFAULTS
        # Only the paper's clients, who are in every round, keep their moments.
        keeps_state = not (self.pretrained_model or self.clients_per_round)
        for name, value in (defaults | {"keep_optimizer_state": keeps_state}).items():
            if getattr(self, name) is BY_MODEL:
                self._set(name, value)

    def _check_ranges(self) -> None:
        limits = {
            "clients_per_round": (1, self.clients),
            "attack_start": (1, self.rounds),
            "attack_end": (self.attack_start, 100_000),
        }
        for name, (least, most) in (_LIMITS | limits).items():
            if isinstance(value := getattr(self, name), int):
                check_whole(name, value, least, most)
        check_number("poison_rate", self.poison_rate, most=1)
        if self.dirichlet is not None:
            check_number("dirichlet", self.dirichlet, least=1e-3, most=1e6)

    def _check_parts(self) -> None:
        try:
            attack = self.make_attack()
            rule = self.make_rule()
            self.training_settings()
        except (TypeError, ValueError) as error:
            raise SetupError(str(error)) from error
        if self.round_size < (needed := getattr(rule, "min_clients", 1)):
            raise SetupError(f"{rule!r} needs at least {needed} clients in a round, got {self.round_size}.")
        if attack.reads not in ("any", self.reads):
            raise SetupError(
                f"The attack {self.name_of('attack')} needs {attack.reads}, but {self.dataset} holds "
                f"{self.reads}. Choose another attack."
            )
        if isinstance(self.model, str):
            catalog.check_model(self)
        longest = min(self.max_length, self.vocab_size // 2)
        if self.trigger is not None and not 0 < len(split_words(self.trigger)) <= longest:
            raise SetupError(f"trigger must have 1 to {longest} words, got {self.trigger!r}.")

    def _check_attackers(self) -> None:
        if self.attack == "none":
            self._set("attacker_ids", ())
            self._set("attackers", 0)
        if ids := self.attacker_ids:
            if len(set(ids)) < len(ids) or min(ids) < 0 or max(ids) >= self.clients:
                raise SetupError(
                    f"attacker_ids must differ and be from 0 to {self.clients - 1}, got {list(ids)}."
                )
            self._set("attackers", len(ids))
        check_whole("attackers", self.attackers, 0, self.clients - 1)
        is_always_there = self.attackers_take_part == "always"
        if is_always_there and self.attackers >= self.round_size:
            raise SetupError(
                f"{self.attackers} attackers who always take part leave no honest client among "
                f"{self.round_size}. Raise clients_per_round."
            )
        if self.measure == "indicators":
            whole_run = self.attack_start == 1 and self.attack_end is None
            in_every_round = whole_run and (is_always_there or not self.clients_per_round)
            if self.attackers != 1 or self.round_size < 3 or not in_every_round:
                raise SetupError(
                    "The indicators need one attacker and at least three clients in every round."
                )


_FIELD_TYPES = typing.get_type_hints(RunSettings)


def check_setting_name(name: str) -> None:
    """Refuse an unknown setting. An option of a model, attack or rule is pointed to its place."""
    if name in _FIELD_TYPES:
        return
    if owners := catalog.parts_with_option(name):
        places = " or ".join(f"{part}_options.{name}" for part in owners)
        raise SetupError(f"Unknown setting {name!r}. Did you mean {places}?")
    check_name(name, _FIELD_TYPES, "setting")


def settings_key(settings: Mapping[str, Any], revisions: Mapping[str, int]) -> str:
    """A hash of the revisions, and of all the settings but the seed."""
    later = {f"{part} revision": number for part, number in revised(revisions).items()}
    settings = {name: v for name, v in settings.items() if (name, v) not in _ADDED_SETTINGS.items()}
    try:
        text = json.dumps({**settings, **later, "seed": None}, sort_keys=True)
    except TypeError as error:
        raise SetupError(
            f"Options must be numbers, text or lists, so that they can be recorded: {error}."
        ) from None
    return sha256(text.encode()).hexdigest()[:10]
