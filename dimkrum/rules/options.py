"""Checks of the options that rules are made with."""

import math
from numbers import Integral, Real


def check_whole(name: str, value: object, least: int = 0, *, optional: bool = False) -> None:
    if value is None and optional:
        return
    if isinstance(value, bool) or not isinstance(value, Integral):
        raise TypeError(f"{name} must be a whole number{' or None' * optional}; got {value!r}")
    if int(value) < least:
        raise ValueError(f"{name} must be at least {least}; got {value}")


def check_number(name: str, value: object, *, positive: bool = False, most: float = math.inf) -> None:
    """Require a finite number from 0, or above 0 if `positive`, up to `most`."""
    if isinstance(value, bool) or not isinstance(value, Real):
        raise TypeError(f"{name} must be a number; got {value!r}")
    number = float(value)
    if not (math.isfinite(number) and 0 <= number <= most) or (positive and number == 0):
        bounds = f"{'(' if positive else '['}0, {most:g}{')' if most == math.inf else ']'}"
        raise ValueError(f"{name} must be in {bounds}; got {value!r}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise TypeError(f"{name} must be True or False; got {value!r}")


def share_of(share: float, count: int) -> float:
    """The product, ready to be rounded up or down: in floating point, 0.29 * 100 is less than 29."""
    return round(float(share) * count, 6)
