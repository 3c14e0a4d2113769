"""One position of a bidirectional GRU (3 gates) or LSTM (4 gates), forwards and backwards.

A program owns some units of some examples, in one direction of one client. Histories are
(direction, client, position, batch, ...). `states` are the outputs, rounded for the matrix products, and
`cells` what is carried at full precision: an LSTM's cell, or a GRU's output. Position p reads entry p of
both and writes entry p + 1. Each gate is padded to GATE_WIDTH units.
"""

import triton
import triton.language as tl

from dimkrum.simulation.training.gpu.kernels.common import dropout_factor, widen


@triton.jit
def _tanh(x):
    return 2 * tl.sigmoid(2 * x) - 1


@triton.jit
def _locate(lengths_ptr, step, batch_size, BLOCK_BATCH: tl.constexpr, BLOCK_UNITS: tl.constexpr):
    lane = tl.program_id(2).to(tl.int64)
    num_clients = tl.num_programs(2) // 2
    direction, client = lane // num_clients, lane % num_clients
    example = tl.program_id(0) * BLOCK_BATCH + tl.arange(0, BLOCK_BATCH)
    unit = tl.program_id(1) * BLOCK_UNITS + tl.arange(0, BLOCK_UNITS)
    text = (step * num_clients + client) * batch_size + example
    text_length = tl.maximum(tl.load(lengths_ptr + text, mask=example < batch_size, other=0), 1)
    return lane, direction, client, example, unit, text, tl.where(example < batch_size, text_length, 0)


@triton.jit
def _add_product(total, left, right, PRECISION: tl.constexpr):
    return tl.dot(left, right, total, input_precision=PRECISION, out_dtype=total.dtype)


@triton.jit(do_not_specialize=["position", "depth", "capacity", "batch_size", "length"])
def recur_kernel(
    projected_ptr,
    matrix_ptr,
    slots_ptr,
    lengths_ptr,
    step_ptr,
    seeds_ptr,
    states_ptr,
    cells_ptr,
    gates_ptr,
    features_ptr,
    position,
    depth,
    capacity,
    batch_size,
    length,
    matrix_stride,
    dropout,
    GATES: tl.constexpr,
    UNITS: tl.constexpr,
    GATE_WIDTH: tl.constexpr,
    STATE_WIDTH: tl.constexpr,
    FEATURE_WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_BATCH: tl.constexpr,
    BLOCK_UNITS: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
):
    """Texts that end here also get their features. Histories wrap around after `depth` positions."""
    step = tl.load(step_ptr)
    lane, direction, client, example, unit, text, text_length = _locate(
        lengths_ptr, step, batch_size, BLOCK_BATCH, BLOCK_UNITS
    )
    if position < tl.max(text_length):
        is_read, is_unit = position < text_length, unit < UNITS
        inside = is_read[:, None] & is_unit[None, :]
        before = ((lane * depth + position % depth) * batch_size + example)[:, None]
        after = ((lane * depth + (position + 1) % depth) * batch_size + example)[:, None]
        word = tl.where(direction == 0, position, text_length - 1 - position)
        slot = tl.load(slots_ptr + text * length + word, mask=is_read, other=0)
        input_ptr = (
            projected_ptr + (((client * capacity + slot) * 2 + direction) * GATES * GATE_WIDTH)[:, None]
        )
        input_ptr += unit[None, :]
        input0 = widen(tl.load(input_ptr, mask=inside, other=0.0))
        input1 = widen(tl.load(input_ptr + GATE_WIDTH, mask=inside, other=0.0))
        input2 = widen(tl.load(input_ptr + 2 * GATE_WIDTH, mask=inside, other=0.0))
        if GATES == 4:
            input3 = widen(tl.load(input_ptr + 3 * GATE_WIDTH, mask=inside, other=0.0))
        cell = tl.load(cells_ptr + before * GATE_WIDTH + unit[None, :], mask=inside, other=0.0)

        gate_stride: tl.constexpr = GATE_WIDTH * STATE_WIDTH
        row_ptr = matrix_ptr + client * matrix_stride + direction * GATES * gate_stride
        row_ptr += unit[None, :] * STATE_WIDTH
        zeros = tl.zeros_like(cell)
        sum0, sum1, sum2, sum3 = zeros, zeros, zeros, zeros
        for start in range(0, UNITS + 1, BLOCK_INNER):  # the last column is the bias
            inner = start + tl.arange(0, BLOCK_INNER)
            is_state = is_read[:, None] & (inner < STATE_WIDTH)[None, :]
            state = tl.load(states_ptr + before * STATE_WIDTH + inner[None, :], mask=is_state, other=0.0)
            tile_ptr, is_weight = row_ptr + inner[:, None], (inner < STATE_WIDTH)[:, None] & is_unit[None, :]
            sum0 = _add_product(sum0, state, tl.load(tile_ptr, is_weight, 0.0), PRECISION)
            sum1 = _add_product(sum1, state, tl.load(tile_ptr + gate_stride, is_weight, 0.0), PRECISION)
            sum2 = _add_product(sum2, state, tl.load(tile_ptr + 2 * gate_stride, is_weight, 0.0), PRECISION)
            if GATES == 4:
                sum3 = _add_product(
                    sum3, state, tl.load(tile_ptr + 3 * gate_stride, is_weight, 0.0), PRECISION
                )

        # The gates have torch's order: (input, forget, candidate, output) or (reset, update, candidate).
        gate0, gate1 = tl.sigmoid(input0 + sum0), tl.sigmoid(input1 + sum1)
        if GATES == 4:
            candidate, extra = _tanh(input2 + sum2), tl.sigmoid(input3 + sum3)
            cell = gate1 * cell + gate0 * candidate
            output = extra * _tanh(cell)
        else:
            candidate, extra = _tanh(input2 + gate0 * sum2), sum2
            cell = candidate + gate1 * (cell - candidate)
            output = cell
        tl.store(cells_ptr + after * GATE_WIDTH + unit[None, :], cell, mask=inside)
        tl.store(states_ptr + after * STATE_WIDTH + unit[None, :], output, mask=inside)

        feature = direction * UNITS + unit[None, :]
        if gates_ptr is not None:
            saved_ptr = gates_ptr + before * 4 * GATE_WIDTH + unit[None, :]
            tl.store(saved_ptr, gate0, mask=inside)
            tl.store(saved_ptr + GATE_WIDTH, gate1, mask=inside)
            tl.store(saved_ptr + 2 * GATE_WIDTH, candidate, mask=inside)
            tl.store(saved_ptr + 3 * GATE_WIDTH, extra, mask=inside)
            seed = tl.load(seeds_ptr + client)
            output *= dropout_factor(seed, step, example[:, None], feature, batch_size, dropout, 2 * UNITS)
        feature_ptr = features_ptr + (client * batch_size + example[:, None]) * FEATURE_WIDTH + feature
        tl.store(feature_ptr, output, mask=inside & (position == text_length - 1)[:, None])


@triton.jit
def _add_to_slots(target_ptr, gradient, shares_slot, mask, PRECISION: tl.constexpr):
    """Examples that share a slot are summed first, so within a block of examples the order is fixed."""
    total = _add_product(tl.zeros_like(gradient), shares_slot, gradient.to(shares_slot.dtype), PRECISION)
    tl.atomic_add(target_ptr, total, mask=mask, sem="relaxed")


@triton.jit(do_not_specialize=["position", "depth", "capacity", "batch_size", "length"])
def recur_backward_kernel(
    feature_gradients_ptr,
    matrix_ptr,
    slots_ptr,
    lengths_ptr,
    step_ptr,
    seeds_ptr,
    cells_ptr,
    gates_ptr,
    cell_gradients_ptr,
    sum_gradients_ptr,
    projected_gradients_ptr,
    position,
    depth,
    capacity,
    batch_size,
    length,
    matrix_stride,
    dropout,
    GATES: tl.constexpr,
    UNITS: tl.constexpr,
    GATE_WIDTH: tl.constexpr,
    STATE_WIDTH: tl.constexpr,
    FEATURE_WIDTH: tl.constexpr,
    PRECISION: tl.constexpr,
    BLOCK_BATCH: tl.constexpr,
    BLOCK_UNITS: tl.constexpr,
    BLOCK_INNER: tl.constexpr,
):
    """Write this position's `sum_gradients`, for the recurrent product, and add to `projected_gradients`."""
    step = tl.load(step_ptr)
    lane, direction, client, example, unit, text, text_length = _locate(
        lengths_ptr, step, batch_size, BLOCK_BATCH, BLOCK_UNITS
    )
    if position < tl.max(text_length):
        is_read, goes_on, is_unit = position < text_length, position + 1 < text_length, unit < UNITS
        inside = is_read[:, None] & is_unit[None, :]
        before = ((lane * depth + position) * batch_size + example)[:, None]
        after = before + batch_size
        word = tl.where(direction == 0, position, text_length - 1 - position)
        slot = tl.load(slots_ptr + text * length + word, mask=is_read, other=-1)
        saved_ptr = gates_ptr + before * 4 * GATE_WIDTH + unit[None, :]
        gate0 = widen(tl.load(saved_ptr, mask=inside, other=0.0))
        gate1 = widen(tl.load(saved_ptr + GATE_WIDTH, mask=inside, other=0.0))
        candidate = widen(tl.load(saved_ptr + 2 * GATE_WIDTH, mask=inside, other=0.0))
        extra = widen(tl.load(saved_ptr + 3 * GATE_WIDTH, mask=inside, other=0.0))
        old_cell = tl.load(cells_ptr + before * GATE_WIDTH + unit[None, :], mask=inside, other=0.0)
        carried_ptr = cell_gradients_ptr + (lane * batch_size + example[:, None]) * GATE_WIDTH + unit[None, :]
        d_cell = tl.load(carried_ptr, mask=inside & goes_on[:, None], other=0.0)

        feature, seed = direction * UNITS + unit[None, :], tl.load(seeds_ptr + client)
        feature_ptr = (
            feature_gradients_ptr + (client * batch_size + example[:, None]) * FEATURE_WIDTH + feature
        )
        d_output = widen(tl.load(feature_ptr, mask=inside & ~goes_on[:, None], other=0.0))
        d_output *= dropout_factor(seed, step, example[:, None], feature, batch_size, dropout, 2 * UNITS)
        num_sums: tl.constexpr = GATES * GATE_WIDTH
        column_ptr = matrix_ptr + client * matrix_stride + direction * num_sums * STATE_WIDTH + unit[None, :]
        for start in range(0, num_sums, BLOCK_INNER):
            inner = start + tl.arange(0, BLOCK_INNER)
            is_sum = goes_on[:, None] & (inner < num_sums)[None, :]
            later = tl.load(sum_gradients_ptr + after * num_sums + inner[None, :], mask=is_sum, other=0.0)
            is_weight = (inner < num_sums)[:, None] & is_unit[None, :]
            weights = tl.load(column_ptr + inner[:, None] * STATE_WIDTH, mask=is_weight, other=0.0)
            d_output = _add_product(d_output, later, weights, PRECISION)

        # d0 to d3 are the gradients of the gates before their sigmoid or tanh.
        if GATES == 4:
            squashed = _tanh(gate1 * old_cell + gate0 * candidate)
            d_cell += d_output * extra * (1 - squashed * squashed)
            d2 = d_cell * gate0 * (1 - candidate * candidate)
            d_sum2 = d2
            d0 = d_cell * candidate * gate0 * (1 - gate0)
            d1 = d_cell * old_cell * gate1 * (1 - gate1)
            d3 = d_output * squashed * extra * (1 - extra)
        else:
            d_cell += d_output
            d2 = d_cell * (1 - gate1) * (1 - candidate * candidate)
            d_sum2 = d2 * gate0
            d0 = d_sum2 * extra * (1 - gate0)
            d1 = d_cell * (old_cell - candidate) * gate1 * (1 - gate1)
        tl.store(carried_ptr, d_cell * gate1, mask=inside)

        sum_ptr = sum_gradients_ptr + before * num_sums + unit[None, :]
        input_ptr = (
            projected_gradients_ptr + (((client * capacity + slot) * 2 + direction) * num_sums)[:, None]
        )
        input_ptr += unit[None, :]
        is_shared = slot[:, None] == slot[None, :]
        is_first = tl.max((is_shared & (example[None, :] < example[:, None])).to(tl.int32), axis=1) == 0
        adds = inside & is_first[:, None]
        shares_slot = is_shared.to(tl.float32).to(matrix_ptr.dtype.element_ty)
        tl.store(sum_ptr, d0, mask=inside)
        tl.store(sum_ptr + GATE_WIDTH, d1, mask=inside)
        tl.store(sum_ptr + 2 * GATE_WIDTH, d_sum2, mask=inside)
        _add_to_slots(input_ptr, d0, shares_slot, adds, PRECISION)
        _add_to_slots(input_ptr + GATE_WIDTH, d1, shares_slot, adds, PRECISION)
        _add_to_slots(input_ptr + 2 * GATE_WIDTH, d2, shares_slot, adds, PRECISION)
        if GATES == 4:
            tl.store(sum_ptr + 3 * GATE_WIDTH, d3, mask=inside)
            _add_to_slots(input_ptr + 3 * GATE_WIDTH, d3, shares_slot, adds, PRECISION)
