"""Triton's two searches, on inputs that real updates seldom give them."""

import pytest
import torch
from hypothesis import example, given, settings
from hypothesis import strategies as st

from tests.backends import backend_fixture

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from dimkrum.ops.triton.topk.scanning import _count_bits, _deal  # noqa: E402
from dimkrum.ops.triton.topk.selection import _kth_largest  # noqa: E402

backend = backend_fixture("triton", cpu=False)
LANES = 32
LARGEST_FINITE = {torch.int32: (255 << 23) - 1, torch.int64: (2047 << 52) - 1}


@triton.jit(do_not_specialize=["count"])
def search_every_rank(keys, count, out):
    index, least = tl.program_id(0), tl.zeros((), keys.dtype.element_ty)
    tl.store(out + index, _kth_largest(keys, count, index + 1, least, 8, ""))


@pytest.mark.parametrize("dtype", LARGEST_FINITE, ids=str)
@given(data=st.data())
@settings(max_examples=12)
def test_the_search_finds_every_rank(backend, dtype, data):
    """It guesses that keys have an exponential tail. These have none."""
    top = LARGEST_FINITE[dtype]
    any_key = st.integers(0, 3) | st.integers(top - 3, top) | st.integers(0, top)
    keys = torch.tensor(data.draw(st.lists(any_key, min_size=3, max_size=12)), dtype=dtype)
    found = torch.full_like(keys, -1, device=backend.device)
    search_every_rank[len(keys),](keys.to(backend.device), len(keys), found)
    assert found.tolist() == sorted(keys.tolist(), reverse=True)


@triton.jit
def deal_every_hit(masks, out, LANES: tl.constexpr):
    hits = tl.load(masks + tl.arange(0, LANES))
    ends, turn = tl.cumsum(_count_bits(hits)), tl.program_id(0) * LANES + tl.arange(0, LANES)
    lane, pair = _deal(hits, ends, tl.minimum(turn, tl.max(ends) - 1), LANES)
    tl.store(out + turn, 64 * lane + pair, mask=turn < tl.max(ends))


@given(st.dictionaries(st.integers(0, LANES - 1), st.integers(1, 2**64 - 1), min_size=1, max_size=5))
@example({0: 2**64 - 1, LANES - 1: 2**63})
@settings(max_examples=8)
def test_each_hit_of_a_warp_is_dealt_once(backend, hits):
    masks = torch.tensor([hits.get(lane, 0) for lane in range(LANES)], dtype=torch.uint64)
    expected = [64 * lane + pair for lane in sorted(hits) for pair in range(64) if hits[lane] >> pair & 1]
    dealt = torch.full([len(expected)], -1, device=backend.device)
    deal_every_hit[triton.cdiv(len(expected), LANES),](masks.to(backend.device), dealt, LANES, num_warps=1)
    assert sorted(dealt.tolist()) == expected
