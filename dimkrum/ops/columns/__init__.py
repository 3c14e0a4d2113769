"""Every primitive but top-K distances: sums, distances, order statistics, sign votes and residuals.

Each is one pass of a kernel over `matrix.blocks()`. The kernels have the same names and arguments in
`reference`, `cpu` and `dimkrum.ops.triton.columns`; all else is decided here, once.
"""
