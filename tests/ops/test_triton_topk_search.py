"""Triton's search for the k-th largest key guesses that keys have an exponential tail. These have none."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.backends import backend_fixture

triton = pytest.importorskip("triton")

import triton.language as tl  # noqa: E402

from dimkrum.ops.triton.topk.selection import _kth_largest  # noqa: E402

backend = backend_fixture("triton", cpu=False)
LARGEST_FINITE = {torch.int32: (255 << 23) - 1, torch.int64: (2047 << 52) - 1}


@triton.jit(do_not_specialize=["count"])
def search_every_rank(keys, count, out):
    index, least = tl.program_id(0), tl.zeros((), keys.dtype.element_ty)
    tl.store(out + index, _kth_largest(keys, count, index + 1, least, 8, ""))


@pytest.mark.parametrize("dtype", LARGEST_FINITE, ids=str)
@given(data=st.data())
@settings(max_examples=12)
def test_the_search_finds_every_rank(backend, dtype, data):
    top = LARGEST_FINITE[dtype]
    any_key = st.integers(0, 3) | st.integers(top - 3, top) | st.integers(0, top)
    keys = torch.tensor(data.draw(st.lists(any_key, min_size=3, max_size=12)), dtype=dtype)
    found = torch.full_like(keys, -1, device=backend.device)
    search_every_rank[len(keys),](keys.to(backend.device), len(keys), found)
    assert found.tolist() == sorted(keys.tolist(), reverse=True)
