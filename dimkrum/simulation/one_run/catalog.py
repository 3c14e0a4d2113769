"""The models, attacks and rules that a config can name, and their options."""

import os
from collections import ChainMap
from collections.abc import Callable, Mapping
from typing import Any

from dimkrum import rules
from dimkrum.errors import SetupError
from dimkrum.options import build, check_name, check_number, check_whole, complete_options, parameters_of
from dimkrum.rules.recipes import read_recipe, table_name
from dimkrum.simulation.attacks import ATTACKS
from dimkrum.simulation.models import BiGRU, BiLSTM, MnistCNN, TextCNN
from dimkrum.simulation.one_run.learnt_rules import AAATraining, LearntRule
from dimkrum.simulation.pretrained import PretrainedClassifier
from dimkrum.simulation.schema import PRETRAINED, RunSettings

Factory = Callable[..., Any]
Choice = str | Factory

MODELS: dict[str, Factory] = {"textcnn": TextCNN, "bigru": BiGRU, "bilstm": BiLSTM, "mnist-cnn": MnistCNN}
# A view, so that a rule which a user adds to `rules.RULES` can be named too.
RULES = ChainMap[str, Any]({rules.AAA.name: AAATraining}, rules.RULES)
PARTS: dict[str, Mapping[str, Factory]] = {
    "model": MODELS | {f"{PRETRAINED}NAME": PretrainedClassifier},
    "attack": ATTACKS,
    "rule": RULES,
}

# The parameters that the runner passes itself.
_SUPPLIED = {"model": ("vocab_size", "num_classes"), "attack": (), "rule": ("seed",)}
_LEAST_SIZES = {"embedding_dim": 1, "filters": 1, "state_size": 1, "hidden": 0, "lora_rank": 0}
_MOST_SIZE = 10_000


def name_of(choice: Choice) -> str:
    return choice if isinstance(choice, str) else f"{choice.__module__}.{choice.__qualname__}"


def full_model_name(model: Any) -> Any:
    """A folder may be given without the prefix that records have for it."""
    is_folder = isinstance(model, str) and model not in MODELS and os.path.isdir(model)
    return PRETRAINED + model if is_folder else model


def factory(part: str, choice: Choice) -> Factory:
    """What makes the "model", "attack" or "rule". For a rule with steps, it makes the last part."""
    if not isinstance(choice, str):
        if not callable(choice) or not hasattr(choice, "__qualname__"):
            raise SetupError(
                f"{part} must be a name, a class or a function, got a {type(choice).__name__} object. "
                f"Pass the class, with its arguments in {part}_options."
            )
        return choice
    if part == "rule":
        return RULES[read_recipe(choice, {}, rules.STEPS, RULES).rule]
    if part == "model" and choice.startswith(PRETRAINED) and choice != PRETRAINED:
        return PretrainedClassifier
    check_name(choice, PARTS[part], part)
    return PARTS[part][choice]


def complete(part: str, choice: Choice, options: Mapping[str, Any]) -> dict[str, Any]:
    """`options` with every default filled in. Each step of a rule gets a table of its own."""
    maker, steps = factory(part, choice), {}
    supplied = _SUPPLIED[part] + ("tokenizer",) * (maker is PretrainedClassifier)
    if part == "rule" and isinstance(choice, str):
        if "seed" in options:
            raise SetupError("A rule's seed follows from the run's. Leave out rule_options.seed.")
        recipe = read_recipe(choice, options, rules.STEPS, RULES)
        steps = {table_name(step): complete_options(step, own, step.name) for step, own in recipe.steps}
        options = recipe.options
    return complete_options(maker, options, name_of(choice), supplied) | steps


def make_rule(choice: Choice, options: Mapping[str, Any], seed: int) -> rules.Rule | LearntRule:
    if not isinstance(choice, str):
        return build(choice, options, seed=seed)
    recipe = read_recipe(choice, options, rules.STEPS, RULES)
    rule = build(RULES[recipe.rule], recipe.options, seed=seed)
    if recipe.steps and isinstance(rule, LearntRule):
        raise SetupError(
            f"{recipe.rule} learns from updates as clients send them, so no step can come first."
        )
    return recipe.after_steps(rule, seed)


def parts_with_option(name: str) -> list[str]:
    known = {**PARTS, "rule": {**RULES, **rules.STEPS}}
    return [part for part in known if any(name in parameters_of(maker) for maker in known[part].values())]


def check_model(settings: RunSettings) -> None:
    """Refuse what a named model cannot do, without building it."""
    options = settings.model_options
    if (factory("model", settings.model) is MnistCNN) != (settings.reads == "images"):
        raise SetupError(f"The model {settings.model} cannot read {settings.reads}. Choose another model.")
    for name in _LEAST_SIZES.keys() & options.keys():
        check_whole(name, options[name], _LEAST_SIZES[name], _MOST_SIZE, optional=True)
    check_number("dropout", options.get("dropout", 0), most=0.99)
    check_number("lora_alpha", options.get("lora_alpha", 1), positive=True)
    windows = options.get("windows", [1])
    if not windows or not all(1 <= window <= settings.max_length for window in windows):
        raise SetupError(f"windows must be a list of sizes from 1 to max_length, got {list(windows)}.")
