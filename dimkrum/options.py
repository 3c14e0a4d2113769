"""Checking options, of rules and of experiments alike: their names, types and ranges."""

import difflib
import inspect
import math
import types
import typing
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import lru_cache
from numbers import Integral, Real
from typing import Any, Literal

from dimkrum.errors import SetupError


def check_whole(
    name: str, value: object, least: int = 0, most: float = math.inf, *, optional: bool = False
) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number{' or None' * optional}; got {value!r}")
    if not least <= int(value) <= most:
        bounds = f"at least {least:,}" if most == math.inf else f"from {least:,} to {most:,}"
        raise SetupError(f"{name} must be {bounds}; got {value}")


def check_number(
    name: str, value: object, *, positive: bool = False, least: float = 0, most: float = math.inf
) -> None:
    """Require a finite number from `least`, or above it if `positive`, up to `most`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number; got {value!r}")
    number = float(value)
    if not (math.isfinite(number) and least <= number <= most) or (positive and number == least):
        opening = "(" if positive or least == -math.inf else "["
        bounds = f"{opening}{least:g}, {most:g}{')' if most == math.inf else ']'}"
        raise SetupError(f"{name} must be in {bounds}; got {value!r}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be true or false; got {value!r}")


def share_of(share: float, count: int) -> float:
    """The product, ready to be rounded up or down: in floating point, 0.29 * 100 is less than 29."""
    return round(float(share) * count, 6)


def check_name(name: object, known: Iterable[str], what: str) -> None:
    """Raise unless `name` is one of `known`, suggesting the nearest."""
    choices = list(known)
    if name in choices:
        return
    nearest = difflib.get_close_matches(str(name).lower(), choices, n=1)
    hint = f" Did you mean {nearest[0]!r}?" if nearest else ""
    raise SetupError(f"Unknown {what} {name!r}.{hint} Choose from: {', '.join(choices) or '(none)'}.")


def typed(value: Any, annotation: Any, name: str) -> Any:
    """Return `value` as the annotated type. Equal settings (5 and 5.0) come out identical."""
    origin, arguments = typing.get_origin(annotation), typing.get_args(annotation)
    if origin is Literal:
        check_name(value, arguments, name)
    elif origin in (typing.Union, types.UnionType):
        return _typed_as_any_of(value, arguments, name)
    elif origin in (tuple, Sequence):
        if isinstance(value, str) and arguments[0] is int:
            raise SetupError(f"{name} must be a list in brackets, such as [1, 2], got {value!r}.")
        items = value if isinstance(value, list | tuple) else [value]
        return tuple(typed(item, arguments[0], name) for item in items)
    elif origin in (dict, Mapping):
        if not isinstance(value, Mapping):
            raise SetupError(f"{name} must be a table of options, got {value!r}. Set one as {name}.NAME.")
    else:
        try:
            return _as_scalar(value, annotation, name)
        except TypeError as error:
            raise SetupError(str(error)) from None
    return value


def _as_scalar(value: Any, annotation: Any, name: str) -> Any:
    if annotation is float:
        check_number(name, value, least=-math.inf)
    elif annotation is int:
        check_whole(name, value, -(2**63))
    elif annotation is bool:
        check_flag(name, value)
    elif annotation is str and not isinstance(value, str):
        raise TypeError(f"{name} must be text; got {value!r}")
    return annotation(value) if annotation in (float, int) else value


def _typed_as_any_of(value: Any, alternatives: tuple[Any, ...], name: str) -> Any:
    if value is None and type(None) in alternatives:
        return None
    errors = []
    for alternative in alternatives:
        if alternative is not type(None):
            try:
                return typed(value, alternative, name)
            except SetupError as error:
                errors.append(error)
    raise errors[0]


@lru_cache(maxsize=256)
def parameters_of(factory: Callable[..., Any]) -> dict[str, inspect.Parameter]:
    """The parameters that `factory` takes by name."""
    parameters = inspect.signature(factory, eval_str=True).parameters
    return {name: p for name, p in parameters.items() if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)}


def build(factory: Callable[..., Any], options: Mapping[str, Any], **offered: Any) -> Any:
    """Call `factory` with `options`, and with those of `offered` that it has a parameter for."""
    return factory(**options, **{name: offered[name] for name in offered if name in parameters_of(factory)})


def check_option_names(
    factory: Callable[..., Any], options: Mapping[str, Any], what: str, supplied: Iterable[str] = ()
) -> dict[str, inspect.Parameter]:
    """Refuse unknown and missing options. Returns the parameters, but for those that the caller supplies."""
    parameters = {name: p for name, p in parameters_of(factory).items() if name not in supplied}
    for name in options:
        check_name(name, parameters, f"{what} option")
    for name, parameter in parameters.items():
        if parameter.default is parameter.empty and name not in options:
            raise SetupError(f"{what} needs the option {name!r}.")
    return parameters


def complete_options(
    factory: Callable[..., Any], options: Mapping[str, Any], what: str, supplied: Iterable[str] = ()
) -> dict[str, Any]:
    """Check the names and types of `options`, and fill in the defaults of `factory`."""
    complete = {}
    for name, parameter in check_option_names(factory, options, what, supplied).items():
        value = options.get(name, parameter.default)
        # A default that a record cannot hold, such as a function, stays the factory's own business.
        if name in options or isinstance(value, str | int | float | tuple | types.NoneType):
            complete[name] = typed(value, parameter.annotation, f"{what} option {name}")
    return complete
