"""The four top-K stages in Triton, with the arguments and memory layout of csrc/topk/job.h."""

from dimkrum.ops.triton.topk.launch import bracket, sample, scan, select

__all__ = ["bracket", "sample", "scan", "select"]
