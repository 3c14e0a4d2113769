"""Settings as people type them on a command line: KEY=VALUE."""

import re
import tomllib
from collections.abc import Iterable, Mapping
from typing import Any

from dimkrum.errors import SetupError

_TEXT_SETTINGS = {"target_label", "trigger"}
"""Labels and words, in which 1.10 and true are text."""


def merge(*layers: Mapping[str, Any]) -> dict[str, Any]:
    """Combine settings. Later layers win, and tables of options are merged key by key."""
    merged: dict[str, Any] = {}
    for layer in layers:
        for key, value in layer.items():
            both_tables = isinstance(value, Mapping) and isinstance(merged.get(key), Mapping)
            merged[key] = merge(merged[key], value) if both_tables else value
    return merged


def parse_value(text: str) -> Any:
    """Read a command-line value as TOML would; anything else is text, so it needs no quotes."""
    try:
        return tomllib.loads(f"value = {text}")["value"]
    except tomllib.TOMLDecodeError:
        return float(text) if re.fullmatch(r"-?\.\d+", text) else text  # TOML wants 0.5 for .5


def parse_assignments(assignments: Iterable[str]) -> dict[str, Any]:
    """Turn `["rounds=5", "rule_options.rho=1e-4"]` into settings."""
    layers = []
    for assignment in assignments:
        key, equals, text = (part.strip() for part in assignment.partition("="))
        if not equals:
            raise SetupError(f"Expected KEY=VALUE, such as rounds=5, got {assignment!r}.")
        path = key.replace("-", "_").split(".")
        value = parse_value(text)
        if path[0] in _TEXT_SETTINGS and isinstance(value, float | bool):
            value = text
        for name in reversed(path):
            value = {name: value}
        layers.append(value)
    return merge(*layers)
