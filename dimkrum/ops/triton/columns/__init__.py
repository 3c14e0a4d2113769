"""The kernels of dimkrum/ops/columns in Triton. Sums across programs are added in a fixed order."""

from dimkrum.ops.triton.columns.mixing import dense_sums
from dimkrum.ops.triton.columns.order import window_mean
from dimkrum.ops.triton.columns.pairs import pair_sums
from dimkrum.ops.triton.columns.peaks import raise_peaks
from dimkrum.ops.triton.columns.products import products_with
from dimkrum.ops.triton.columns.residuals import corrected_sum, residual_confidence
from dimkrum.ops.triton.columns.samples import take_columns
from dimkrum.ops.triton.columns.signs import tally_signs, voted_mean
from dimkrum.ops.triton.columns.sums import distances_to_sum, weighted_sums

__all__ = [
    "corrected_sum",
    "dense_sums",
    "distances_to_sum",
    "pair_sums",
    "products_with",
    "raise_peaks",
    "residual_confidence",
    "take_columns",
    "tally_signs",
    "voted_mean",
    "weighted_sums",
    "window_mean",
]
