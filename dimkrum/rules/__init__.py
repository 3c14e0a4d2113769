"""Aggregation rules, and the names that configs and the command line know them by."""

from collections.abc import Iterable
from difflib import get_close_matches
from inspect import Parameter, signature
from typing import Any

from dimkrum.rules.aaa import AAA
from dimkrum.rules.alignins import AlignIns
from dimkrum.rules.base import Result, Rule
from dimkrum.rules.clipping import FLAME, CenteredClipping
from dimkrum.rules.coordinatewise import Median, ResidualBase, TrimmedMean
from dimkrum.rules.dim_krum import DimKrum
from dimkrum.rules.fedavg import FedAvg
from dimkrum.rules.fltrust import FLTrust
from dimkrum.rules.foolsgold import FoolsGold
from dimkrum.rules.geometric_median import CRFL, RFA
from dimkrum.rules.krum import Bulyan, Krum, MultiKrum
from dimkrum.rules.multi_metrics import MultiMetrics
from dimkrum.rules.quorum_krum import QuorumKrum
from dimkrum.rules.sign_votes import RLR, InvariantAggregator
from dimkrum.rules.spectral import CAF, DnC
from dimkrum.rules.spotlight import Spotlight
from dimkrum.rules.steps import ARC, Bucketing, Compose, NearestNeighborMixing, NormClipping
from dimkrum.rules.suspects import Suspect

__all__ = [
    "AAA",
    "ARC",
    "CAF",
    "CRFL",
    "FLAME",
    "RFA",
    "RLR",
    "RULES",
    "AlignIns",
    "Bucketing",
    "Bulyan",
    "CenteredClipping",
    "Compose",
    "DimKrum",
    "DnC",
    "FLTrust",
    "FedAvg",
    "FoolsGold",
    "InvariantAggregator",
    "Krum",
    "Median",
    "MultiKrum",
    "MultiMetrics",
    "NearestNeighborMixing",
    "NormClipping",
    "QuorumKrum",
    "ResidualBase",
    "Result",
    "Rule",
    "Spotlight",
    "Suspect",
    "TrimmedMean",
    "make_rule",
]

RULES: dict[str, type[Rule]] = {
    rule.name: rule
    for rule in (
        DimKrum,
        QuorumKrum,
        Spotlight,
        FedAvg,
        Median,
        TrimmedMean,
        Krum,
        MultiKrum,
        Bulyan,
        RFA,
        CRFL,
        FoolsGold,
        ResidualBase,
        AAA,
        CenteredClipping,
        FLAME,
        AlignIns,
        InvariantAggregator,
        RLR,
        MultiMetrics,
        FLTrust,
        DnC,
        CAF,
    )
}


def make_rule(name: str, /, **options: Any) -> Rule:
    """The rule of that name in `RULES`, such as "dim-krum", made with these options."""
    if name not in RULES:
        raise ValueError(f"unknown rule {name!r}{_suggestion(name, RULES)}; the rules are {', '.join(RULES)}")
    parameters = signature(RULES[name]).parameters
    for option in options:
        if option not in parameters:
            raise ValueError(
                f"rule {name!r} has no option {option!r}{_suggestion(option, parameters)}; "
                f"its options are {', '.join(parameters)}"
            )
    for option, parameter in parameters.items():
        if parameter.default is Parameter.empty and option not in options:
            raise ValueError(f"rule {name!r} needs the option {option!r}")
    return RULES[name](**options)


def _suggestion(word: str, known: Iterable[str]) -> str:
    return "".join(
        f" (did you mean {match!r}?)" for match in get_close_matches(str(word).lower(), known, n=1)
    )
