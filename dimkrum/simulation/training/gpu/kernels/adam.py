"""Adam on packed weights: every step for the matrices, and only when needed for embedding rows.

When a row takes a step it also takes the idle steps up to its next use, so it is current whenever it is read
and crosses memory once for each use. `schedule` is (clients, steps + 1, SCHEDULE_WIDTH): row s holds the
`AdamTables` of the client's s-th planned step, field after field, and row 0 those of the step before.
"""

import math

import triton
import triton.language as tl

from dimkrum.simulation.training.gpu.kernels.common import widen
from dimkrum.simulation.training.gpu.kernels.tokens import PAD
from dimkrum.simulation.training.idle_adam import MAX_TERMS
from dimkrum.simulation.training.settings import ADAM_BETAS, ADAM_EPSILON

BETA1, BETA2 = (tl.constexpr(beta) for beta in ADAM_BETAS)
LOG_BETA1, LOG_BETA2 = (tl.constexpr(math.log(beta)) for beta in ADAM_BETAS)
EPSILON = tl.constexpr(ADAM_EPSILON)
STEP_SIZE, ROOT_CORRECTION, DRIFT_SCALE, DRIFT_TERMS, DRIFT_COEFFICIENTS = map(tl.constexpr, range(5))
SCHEDULE_WIDTH = tl.constexpr(DRIFT_COEFFICIENTS.value + MAX_TERMS)
MIN_NORM = tl.constexpr(1e-12)  # as in torch.nn.functional.normalize

# How a client is constrained. An anchored one has a penalty or a box, which act on idle rows too.
FREE, MASKED, ANCHORED = map(tl.constexpr, range(3))


@triton.jit
def _adam_step(weight, first, second, gradient, tables_ptr):
    first += (gradient - first) * (1 - BETA1)
    second = second * BETA2 + gradient * gradient * (1 - BETA2)
    denominator = tl.sqrt(second) * tl.load(tables_ptr + ROOT_CORRECTION) + EPSILON
    return weight - tl.load(tables_ptr + STEP_SIZE) * first / denominator, first, second


@triton.jit
def _anchored_step(weight, first, second, gradient, tables_ptr, allowed, anchor, radius, penalty):
    gradient = tl.where(allowed, gradient + 2 * penalty * (weight - anchor), 0.0)
    weight, first, second = _adam_step(weight, first, second, gradient, tables_ptr)
    weight = tl.where(weight < anchor - radius, anchor - radius, weight)  # unlike tl.clamp, this keeps a NaN
    return tl.where(weight > anchor + radius, anchor + radius, weight), first, second


@triton.jit
def _drift(first, second, tables_ptr):
    """How far a coordinate would fall if it stayed idle for ever; see `idle_adam`."""
    root = tl.sqrt(second) * tl.load(tables_ptr + DRIFT_SCALE)
    reciprocal = 1 / (root + EPSILON)
    x = 1 - 2 * EPSILON * reciprocal
    terms = tl.load(tables_ptr + DRIFT_TERMS).to(tl.int32)
    polynomial = tl.zeros_like(first)
    for term in range(terms):
        polynomial = polynomial * x + tl.load(tables_ptr + DRIFT_COEFFICIENTS + terms - 1 - term)
    return first * reciprocal * polynomial


@triton.jit
def _idle_steps(weight, first, second, count, tables_ptr):
    """Take `count` steps without a gradient, after the step that `tables_ptr` describes."""
    if count > 0:
        fall = _drift(first, second, tables_ptr)
        first *= tl.exp(count.to(first.dtype) * LOG_BETA1)
        second *= tl.exp(count.to(first.dtype) * LOG_BETA2)
        weight -= fall - _drift(first, second, tables_ptr + count * SCHEDULE_WIDTH)
    return weight, first, second


@triton.jit
def _advance(state, constraints, client, offset, inside, gradient, idle, tables_ptr):
    """Take the step at `tables_ptr` if there is a `gradient`, then `idle` steps. Returns the new weights.

    `state` points to (weights, first moments, second moments), and only the moments are stored.
    """
    weights_ptr, first_ptr, second_ptr = state
    weight = tl.load(weights_ptr + offset, mask=inside, other=0.0)
    first = tl.load(first_ptr + offset, mask=inside, other=0.0)
    second = tl.load(second_ptr + offset, mask=inside, other=0.0)
    if constraints is not None and tl.load(constraints.kind + client) == ANCHORED:
        allowed = tl.load(constraints.allowed + offset, mask=inside, other=0) != 0
        anchor = tl.load(constraints.anchor + offset, mask=inside, other=0.0)
        radius = tl.load(constraints.radius + offset, mask=inside, other=0.0)
        penalty = tl.load(constraints.penalty + client)
        if gradient is not None:
            weight, first, second = _anchored_step(
                weight, first, second, gradient, tables_ptr, allowed, anchor, radius, penalty
            )
        for _ in range(idle):
            tables_ptr += SCHEDULE_WIDTH
            weight, first, second = _anchored_step(
                weight, first, second, 0, tables_ptr, allowed, anchor, radius, penalty
            )
    else:
        if gradient is not None:
            if constraints is not None and tl.load(constraints.kind + client) == MASKED:
                gradient = tl.where(
                    tl.load(constraints.allowed + offset, mask=inside, other=0), gradient, 0.0
                )
            weight, first, second = _adam_step(weight, first, second, gradient, tables_ptr)
        weight, first, second = _idle_steps(weight, first, second, idle, tables_ptr)
    tl.store(first_ptr + offset, first, mask=inside)
    tl.store(second_ptr + offset, second, mask=inside)
    return weight


@triton.jit(do_not_specialize=["schedule_stride"])
def matrix_adam_kernel(
    state,
    constraints,
    gradients_ptr,
    operands_ptr,
    is_weight_ptr,
    schedule_ptr,
    num_steps_ptr,
    step_ptr,
    client_stride,
    schedule_stride,
    matrix_start,
    matrix_size,
    BLOCK: tl.constexpr,
):
    """One step for everything but the embedding. `operands`, if given, gets a low-precision copy."""
    client, step = tl.program_id(1).to(tl.int64), tl.load(step_ptr)
    if step < tl.load(num_steps_ptr + client):
        index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
        inside = index < matrix_size
        offset = client * client_stride + matrix_start + index
        gradient = widen(tl.load(gradients_ptr + client * matrix_size + index, mask=inside, other=0.0))
        is_weight = tl.load(is_weight_ptr + matrix_start + index, mask=inside, other=0)
        tables_ptr = schedule_ptr + client * schedule_stride + (step + 1) * SCHEDULE_WIDTH
        weight = _advance(
            state, constraints, client, offset, inside, gradient, tl.cast(0, tl.int32), tables_ptr
        )
        weight = tl.where(is_weight, weight, 0.0)
        tl.store(state[0] + offset, weight, mask=inside)
        if operands_ptr is not None:
            tl.store(operands_ptr + client * matrix_size + index, weight, mask=inside)


@triton.jit(do_not_specialize=["schedule_stride", "max_distinct"])
def row_adam_kernel(
    state,
    constraints,
    gradients_ptr,
    distinct_ptr,
    idle_ptr,
    schedule_ptr,
    step_ptr,
    client_stride,
    schedule_stride,
    max_distinct,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    """One step for the row of one of the batch's distinct tokens, and the idle steps that follow it."""
    slot, client, step = tl.program_id(0), tl.program_id(1).to(tl.int64), tl.load(step_ptr)
    listed = (step * tl.num_programs(1) + client) * max_distinct + slot
    token, idle = tl.load(distinct_ptr + listed), tl.load(idle_ptr + listed)
    if token != PAD:
        column = tl.arange(0, BLOCK_WIDTH)
        inside = column < DIM
        offset = client * client_stride + token.to(tl.int64) * WIDTH + column
        gradient_ptr = gradients_ptr + (client * tl.num_programs(0) + slot) * WIDTH + column
        gradient = widen(tl.load(gradient_ptr, mask=inside, other=0.0))
        tables_ptr = schedule_ptr + client * schedule_stride + (step + 1) * SCHEDULE_WIDTH
        weight = _advance(state, constraints, client, offset, inside, gradient, idle, tables_ptr)
        tl.store(state[0] + offset, weight, mask=inside)


@triton.jit(do_not_specialize=["schedule_stride"])
def reach_first_use_kernel(
    state,
    constraints,
    first_idle_ptr,
    schedule_ptr,
    client_stride,
    schedule_stride,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    """The idle steps of one row before its first planned use, or all planned steps if it has none."""
    token, client = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)
    column = tl.arange(0, BLOCK_WIDTH)
    inside = column < DIM
    offset = client * client_stride + token * WIDTH + column
    idle = tl.load(first_idle_ptr + client * tl.num_programs(0) + token)
    tables_ptr = schedule_ptr + client * schedule_stride
    weight = _advance(state, constraints, client, offset, inside, None, idle, tables_ptr)
    tl.store(state[0] + offset, weight, mask=inside)


@triton.jit(do_not_specialize=["capacity"])
def tune_row_kernel(
    state,
    gradients_ptr,
    distinct_ptr,
    rows_ptr,
    norms_ptr,
    schedule_ptr,
    step_ptr,
    capacity,
    max_distinct,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
):
    """One step for a row of a lone client, whether or not the batch has its token; then restore its norm."""
    token, step = tl.load(rows_ptr + tl.program_id(0)), tl.load(step_ptr)
    found = 0
    for start in range(0, capacity, BLOCK_SLOTS):
        slot = start + tl.arange(0, BLOCK_SLOTS)
        listed = tl.load(distinct_ptr + step * max_distinct + slot, mask=slot < capacity, other=PAD)
        found += tl.sum(tl.where((listed == token) & (listed != PAD), slot, 0))
    column = tl.arange(0, BLOCK_WIDTH)
    inside = column < DIM
    offset = token * WIDTH + column
    gradient = widen(tl.load(gradients_ptr + found * WIDTH + column, mask=inside & (found > 0), other=0.0))
    tables_ptr = schedule_ptr + (step + 1) * SCHEDULE_WIDTH
    weight = _advance(state, None, 0, offset, inside, gradient, tl.cast(0, tl.int32), tables_ptr)
    if norms_ptr is not None:
        norm = tl.sqrt(tl.sum(weight * weight))
        weight *= tl.load(norms_ptr + tl.program_id(0)) / tl.maximum(norm, MIN_NORM)
    tl.store(state[0] + offset, weight, mask=inside)
