"""Imports of optional dependencies."""

from importlib import import_module
from types import ModuleType

from dimkrum.errors import MissingExtraError


def require(module: str, extra: str) -> ModuleType:
    """Import `module`, or say which extra provides it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this needs the '{extra}' extra ({error.name} is not installed): "
            f'run pip install ".[{extra}]" in a checkout of dimkrum'
        ) from error
