"""The primitives that rules are made of. Each takes a `Matrix` and runs on the best back end for it."""

from dimkrum.ops.columns.agreement import sign_agreement
from dimkrum.ops.columns.arguments import Cutoffs, Noise
from dimkrum.ops.columns.distances import (
    inner_products,
    manhattan_distances,
    products_with,
    squared_distances,
    squared_distances_to,
    squared_norms,
)
from dimkrum.ops.columns.gaps import largest_gaps
from dimkrum.ops.columns.order import mean_around_median, median, trimmed_mean
from dimkrum.ops.columns.passes import NonFiniteRows, non_finite_rows, refuse_huge_rows
from dimkrum.ops.columns.residuals import corrected_sum, residual_confidence
from dimkrum.ops.columns.samples import take_columns
from dimkrum.ops.columns.sums import mean, mix, weighted_sum
from dimkrum.ops.columns.votes import mean_or_reverse, trimmed_mean_or_origin
from dimkrum.ops.matrix import Matrix, Vector

__all__ = [
    "Cutoffs",
    "Matrix",
    "Noise",
    "NonFiniteRows",
    "Vector",
    "corrected_sum",
    "inner_products",
    "largest_gaps",
    "manhattan_distances",
    "mean",
    "mean_around_median",
    "mean_or_reverse",
    "median",
    "mix",
    "non_finite_rows",
    "products_with",
    "refuse_huge_rows",
    "residual_confidence",
    "sign_agreement",
    "squared_distances",
    "squared_distances_to",
    "squared_norms",
    "take_columns",
    "trimmed_mean",
    "trimmed_mean_or_origin",
    "weighted_sum",
]
