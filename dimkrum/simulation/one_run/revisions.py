"""How a model, attack or rule says that it has changed, so that only records of today's algorithm count.

Either is an optional class attribute:

    revision = 2                      # the same options now give other results: earlier runs are done again
    added_options = {"clip": False}   # a new option, and its value that behaves as before it existed
"""

from collections.abc import Mapping
from typing import Any

FIRST_REVISION = 1


def revision_of(algorithm: object) -> int:
    return getattr(algorithm, "revision", FIRST_REVISION)


def added_options_of(algorithm: object) -> Mapping[str, Any]:
    return getattr(algorithm, "added_options", {})


def revised(revisions: Mapping[str, int]) -> dict[str, int]:
    """Those past the first, which is the revision of whatever a record does not mention."""
    return {part: number for part, number in revisions.items() if number != FIRST_REVISION}
