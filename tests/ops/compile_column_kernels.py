"""Calls every Triton launcher, but compiles its kernel for a GPU in place of running it."""

import inspect

import numpy as np
import torch
import triton
from triton.backends.compiler import GPUTarget

from dimkrum import ops
from dimkrum.ops.columns.arguments import Brackets, PairTerm, Terms, Vote, Window
from dimkrum.ops.triton import columns


def compile_only(kernel, *arguments, num_warps, **_):
    signature, constants = {}, {}
    for (name, parameter), value in zip(
        inspect.signature(kernel.fn).parameters.items(), arguments, strict=True
    ):
        if parameter.annotation is triton.language.constexpr:
            signature[name], constants[name] = "constexpr", value
        else:
            signature[name] = f"i{parameter.annotation.primitive_bitwidth}"
    source = triton.compiler.ASTSource(kernel, signature, constants)
    assert triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": num_warps}).asm["cubin"]
    print(kernel.fn.__name__)


def first_block(n, dtype):
    matrix = ops.Matrix.from_stacked(torch.zeros(n, 1, dtype=dtype))
    return matrix, next(iter(matrix.blocks()))


def main():
    triton.JITFunction.run = compile_only
    weights, cutoffs = np.ones(3), ops.Cutoffs(2.0, 0.1)
    for dtype, other in ((torch.bfloat16, False), (torch.float64, True)):
        few, many, out = first_block(3, dtype), first_block(70, dtype), torch.zeros(1, dtype=dtype)
        window, origin = Window(None if other else 0, 3), 0 if other else None
        columns.weighted_sums(*few, Terms.of(weights, 3), ops.Noise(1.0, 0, adaptive=other), out, None)
        columns.dense_sums(*few, np.ones((2, 3)), out, None)
        columns.distances_to_sum(*few, Terms.of(weights, 3))
        columns.pair_sums(*(many if other else few), few[0].work_dtype, PairTerm(other), origin)
        columns.pair_sums(*few, few[0].work_dtype, PairTerm.GAP, None)
        columns.products_with(*few, 1, origin)
        columns.take_columns(*few, np.zeros(1, np.int64))
        columns.raise_peaks(*few, 256, torch.zeros(2, 1, dtype=torch.float64))
        columns.voted_mean(*few, Vote(2, int(not other), other, other), out, None)
        brackets = Brackets(*np.zeros((3, 3), np.int64), 8)
        columns.tally_signs(*few, other, brackets, brackets.empty_tally(out.device), None)
        columns.window_mean(*few, window, out, None)
        columns.window_mean(*many, window, out, None)
        columns.residual_confidence(*few, cutoffs)
        columns.corrected_sum(*few, weights, cutoffs, out, None)


if __name__ == "__main__":
    main()
