"""Exact pairwise top-K distances (Eq. 10-11). csrc/topk/job.h describes the algorithm."""

from dimkrum.ops.topk.driver import check_options, top_count, topk_distances

__all__ = ["check_options", "top_count", "topk_distances"]
