"""Aggregation rules, and the names that configs and the command line know them by."""

from typing import Any

from dimkrum.options import check_option_names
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
from dimkrum.rules.recipes import read_recipe
from dimkrum.rules.sign_votes import RLR, InvariantAggregator
from dimkrum.rules.spectral import CAF, DnC
from dimkrum.rules.spotlight import Spotlight
from dimkrum.rules.steps import ARC, Bucketing, Compose, NearestNeighborMixing, NormClipping, Step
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
    "STEPS",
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


STEPS: dict[str, type[Step]] = {
    step.name: step for step in (NormClipping, ARC, NearestNeighborMixing, Bucketing)
}


def make_rule(name: str, /, **options: Any) -> Rule:
    """The rule of that name in `RULES`, after any of `STEPS`, as in "norm-clipping+dim-krum".

    An option goes to each part that has it. For one step alone, write `norm_clipping={"max_norm": 2}`.
    """
    recipe = read_recipe(name, options, STEPS, RULES)
    check_option_names(RULES[recipe.rule], recipe.options, recipe.rule)
    return recipe.after_steps(RULES[recipe.rule](**recipe.options), options.get("seed"))
