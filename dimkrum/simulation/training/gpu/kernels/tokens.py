"""The distinct tokens of each batch: listing them, and fetching their embedding rows."""

import triton
import triton.language as tl

from dimkrum.simulation import models

PAD = tl.constexpr(models.PAD)


@triton.jit(do_not_specialize=["planned_steps", "vocab_size", "max_distinct"])
def list_distinct_kernel(
    used_ptr,
    rank_ptr,
    num_steps_ptr,
    distinct_ptr,
    idle_ptr,
    first_idle_ptr,
    planned_steps,
    vocab_size,
    max_distinct,
    BLOCK_TOKENS: tl.constexpr,
):
    """Walk the steps backwards, and note each used token with the steps that pass until its next use."""
    client, num_clients = tl.program_id(1).to(tl.int64), tl.num_programs(1)
    token = tl.program_id(0) * BLOCK_TOKENS + tl.arange(0, BLOCK_TOKENS)
    is_word = (token < vocab_size) & (token != PAD)
    next_use = tl.zeros([BLOCK_TOKENS], tl.int32) + tl.load(num_steps_ptr + client)
    for steps_back in range(planned_steps):
        step = planned_steps - 1 - steps_back
        batch = step * num_clients + client
        used = tl.load(used_ptr + batch * vocab_size + token, mask=is_word, other=0) != 0
        slot = tl.load(rank_ptr + batch * vocab_size + token, mask=is_word, other=0) - 1
        tl.store(distinct_ptr + batch * max_distinct + slot, token, mask=used)
        tl.store(idle_ptr + batch * max_distinct + slot, next_use - step - 1, mask=used)
        next_use = tl.where(used, step, next_use)
    tl.store(first_idle_ptr + client * vocab_size + token, next_use, mask=token < vocab_size)


@triton.jit(do_not_specialize=["max_distinct"])
def embed_kernel(
    weights_ptr,
    distinct_ptr,
    step_ptr,
    embedded_ptr,
    client_stride,
    max_distinct,
    DIM: tl.constexpr,
    WIDTH: tl.constexpr,
    BLOCK_SLOTS: tl.constexpr,
    BLOCK_WIDTH: tl.constexpr,
):
    """Copy the row of each distinct token, or zeros for PAD, and append the 1 that multiplies a bias."""
    client, num_clients = tl.program_id(1).to(tl.int64), tl.num_programs(1)
    slot = tl.program_id(0) * BLOCK_SLOTS + tl.arange(0, BLOCK_SLOTS)
    column = tl.arange(0, BLOCK_WIDTH)[None, :]
    token = tl.load(distinct_ptr + (tl.load(step_ptr) * num_clients + client) * max_distinct + slot)[:, None]
    source = weights_ptr + client * client_stride + token.to(tl.int64) * WIDTH + column
    rows = tl.load(source, mask=(token != PAD) & (column < WIDTH), other=0.0)
    target = embedded_ptr + (client * tl.num_programs(0) * BLOCK_SLOTS + slot[:, None]) * WIDTH + column
    tl.store(target, tl.where(column == DIM, 1.0, rows), mask=column < WIDTH)
