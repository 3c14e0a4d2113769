"""Device functions that several kernels share."""

import triton
import triton.language as tl


@triton.jit
def widen(values):
    """Arithmetic is never done in bfloat16."""
    if values.dtype != tl.float64:
        values = values.to(tl.float32)
    return values


@triton.jit
def dropout_factor(seed, step, example, feature, batch_size, rate, NUM_FEATURES: tl.constexpr):
    """0 or 1 / (1 - rate). It depends on the client's seed, but not on its place in a stack."""
    draw = tl.rand(seed, ((step * batch_size + example) * NUM_FEATURES + feature).to(tl.uint32))
    return tl.where(draw >= rate, 1 / (1 - rate), 0.0)
