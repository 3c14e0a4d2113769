"""Errors that are about the installation or the settings. A bad argument raises ValueError or TypeError."""

import re

_CONTROL_CODES = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u202a-\u202e\u2066-\u2069]")


class BackendUnavailableError(RuntimeError):
    """A back end that was asked for, or that the input needs, cannot run here."""


class MissingExtraError(ImportError):
    """A feature needs a package that one of dimkrum's extras installs."""


def printable(text: str) -> str:
    """Spell out the characters that would steer a terminal, or reverse the text around them."""
    return _CONTROL_CODES.sub(lambda code: ascii(code[0])[1:-1], text)


class SetupError(ValueError):
    """A rule or an experiment cannot be made as described. The message names the cause and the remedy."""

    def __str__(self) -> str:
        return printable(super().__str__())
