import pytest
import torch

import dimkrum
from dimkrum.ops import outputs

SHAPE = (2, outputs.LARGE_BYTES // 4)


def result(shape=SHAPE):
    return outputs.empty_result(shape, torch.bfloat16, torch.device("cpu"))


def test_memory_is_reused_only_when_nothing_views_it():
    outputs.release_spare()
    first = result()
    assert first.shape == SHAPE and first.dtype == torch.bfloat16
    address, view = first.data_ptr(), first[1].view(torch.int16).numpy()
    del first
    second = result()
    assert second.data_ptr() != address and not outputs._spare_result
    del view
    assert len(outputs._spare_result) == 1
    assert result().data_ptr() == address


def test_what_is_kept_is_bounded():
    results = [result() for _ in range(3)]
    results.clear()
    assert len(outputs._spare_result) == 1
    result((outputs.MOST_SPARE_BYTES,))
    assert not outputs._spare_result


def test_distances_reuse_their_scratch_whatever_it_holds():
    x = torch.randn(4, 50_000, generator=torch.Generator().manual_seed(0))
    expected = dimkrum.topk_distances(x, backend="cpu")
    (kept,) = outputs._spare_scratch
    kept.fill(0xFF)
    assert torch.equal(dimkrum.topk_distances(x, backend="cpu"), expected)
    assert (kept != 0xFF).any()
    outputs.release_spare()
    assert not outputs._spare_scratch


@pytest.mark.parametrize("clients, strided", [(40, False), (4, True)])
def test_scratch_is_not_kept_where_a_later_pass_could_then_exceed_the_budget(clients, strided):
    x = torch.randn(clients, 50_000, generator=torch.Generator().manual_seed(0))
    dimkrum.topk_distances(x[:4], backend="cpu", max_memory=2**20)
    assert outputs._spare_scratch
    dimkrum.topk_distances(x.T.contiguous().T if strided else x, backend="cpu", max_memory=2**20)
    assert not outputs._spare_scratch
