"""Finds the compiled modules, dimkrum/_native/<target>/<area>, and picks the SIMD level."""

from collections.abc import Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from functools import cache
from importlib import import_module
from types import ModuleType

import torch  # noqa: F401  Loaded first, so that the modules share its OpenMP runtime.

from dimkrum.errors import BackendUnavailableError

_forced_level: ContextVar[str | None] = ContextVar("simd_level", default=None)


@cache
def load(area: str, target: str) -> ModuleType:
    """The kernels of `area` (a folder of csrc/) built for `target`: "cuda" or a SIMD level."""
    try:
        return import_module(f"dimkrum._native.{target}.{area}")
    except ImportError as error:
        remedy = "with nvcc on the PATH" if target == "cuda" else "for this Python"
        raise BackendUnavailableError(
            f"the {target} extension is not built ({error}); run pip install . again {remedy}"
        ) from error


@cache
def simd_levels() -> tuple[str, ...]:
    """The levels that this processor runs, best first."""
    return tuple(load("topk", "portable").supported_levels())


def cpu_kernels(area: str) -> ModuleType:
    """The CPU kernels of `area` at the best SIMD level."""
    return load(area, _forced_level.get() or simd_levels()[0])


@contextmanager
def force_simd_level(level: str) -> Iterator[None]:
    """Use `level` in place of the best one, for tests and benchmarks."""
    if level not in simd_levels():
        raise BackendUnavailableError(f"this processor runs {', '.join(simd_levels())}, not {level}")
    token = _forced_level.set(level)
    try:
        yield
    finally:
        _forced_level.reset(token)
