"""The metrics that clients report, cut down to what an average can take.

Nothing can show that a client's loss or count is true. This only keeps it from breaking the arithmetic.
"""

from collections import Counter
from collections.abc import Hashable, Iterable, Mapping
from numbers import Real
from typing import Any, NamedTuple

LARGEST = 1e100  # products and sums of these stay finite


class Claim(NamedTuple):
    client: Any
    num_examples: Any
    metrics: Mapping[Any, Any]


def is_number(value: object) -> bool:
    if isinstance(value, int):  # which may be too large for float()
        return abs(value) <= LARGEST
    return isinstance(value, Real) and abs(float(value)) <= LARGEST


def consistent_claims(claims: Iterable[Claim]) -> list[Claim]:
    """Claims with a positive count and the same finite metrics: those that most clients report.

    A client that lacks one of these is left out, and any other metric is dropped.
    """
    counted = [claim for claim in claims if is_number(claim.num_examples) and claim.num_examples > 0]
    forms = [{key: _form(value) for key, value in claim.metrics.items()} for claim in counted]
    votes = Counter(entry for form in forms for entry in form.items() if entry[1] is not None)
    common = dict(entry for entry, count in votes.items() if 2 * count > len(counted))
    return [
        claim._replace(metrics={key: claim.metrics[key] for key in common})
        for claim, form in zip(counted, forms, strict=True)
        if common.items() <= form.items()
    ]


def weighted_means(claims: list[Claim]) -> dict[Any, float]:
    """Of the numbers in `consistent_claims`."""
    total = sum(float(claim.num_examples) for claim in claims)
    return {
        key: sum(float(claim.num_examples) / total * float(claim.metrics[key]) for claim in claims)
        for key, value in (claims[0].metrics.items() if claims else ())
        if is_number(value)
    }


def _form(value: object) -> Hashable:
    if isinstance(value, list):
        return len(value) if all(map(is_number, value)) else None
    if isinstance(value, (str, bytes)):
        return type(value)
    return Real if is_number(value) else None
