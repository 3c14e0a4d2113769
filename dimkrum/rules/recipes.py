"""Reading a name such as "norm-clipping+dim-krum", and dealing its options among the parts."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from dimkrum.errors import SetupError
from dimkrum.options import check_name, check_option_names, parameters_of, typed
from dimkrum.rules.base import Rule
from dimkrum.rules.steps import Compose, Step


class Recipe(NamedTuple):
    steps: list[tuple[type[Step], dict[str, Any]]]  # each with its options
    rule: str
    options: dict[str, Any]

    def after_steps(self, rule: Rule, seed: int | None) -> Rule:
        steps = [step(**options) for step, options in self.steps]
        return Compose(*steps, rule, seed=seed) if steps else rule


def table_name(step: type[Step]) -> str:
    """The option that holds a table of options for this step alone."""
    return step.name.replace("-", "_")


def read_recipe(
    name: str,
    options: Mapping[str, Any],
    steps: Mapping[str, type[Step]],
    rules: Mapping[str, Callable[..., Any]],
) -> Recipe:
    *step_names, rule = (part.strip() for part in str(name).split("+"))
    if rule in steps:
        raise SetupError(f"{rule} is a step. Put a rule after it, as in {rule}+fedavg.")
    check_name(rule, rules, "rule")
    if not step_names:
        return Recipe([], rule, dict(options))
    for step_name in step_names:
        check_name(step_name, steps, "step")
    chosen = [steps[step_name] for step_name in step_names]
    known = [option for part in (rules[rule], *chosen) for option in parameters_of(part)]
    for option in options:
        check_name(option, dict.fromkeys([*known, *map(table_name, chosen), "seed"]), f"{name} option")

    def options_for(part: Callable[..., Any]) -> dict[str, Any]:
        return {option: value for option, value in options.items() if option in parameters_of(part)}

    dealt = []
    for step in chosen:
        own = options_for(step) | dict(
            typed(options.get(table_name(step), {}), dict[str, Any], table_name(step))
        )
        check_option_names(step, own, step.name)
        dealt.append((step, own))
    return Recipe(dealt, rule, options_for(rules[rule]))
