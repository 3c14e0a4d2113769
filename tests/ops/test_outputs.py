import gc
import weakref
from copy import deepcopy

import pytest
import torch

import dimkrum
from dimkrum.ops import outputs

SHAPE = (2, outputs.LARGE_BYTES // 4)


def result(workspace, shape=SHAPE):
    return workspace.empty_result(shape, torch.bfloat16, torch.device("cpu"))


def updates(clients=4):
    return torch.randn(clients, 50_000, generator=torch.Generator().manual_seed(0))


def test_memory_is_reused_only_when_nothing_views_it():
    workspace = outputs.Workspace()
    first = result(workspace)
    assert first.shape == SHAPE and first.dtype == torch.bfloat16
    address, view = first.data_ptr(), first[1].view(torch.int16).numpy()
    del first
    second = result(workspace)
    assert second.data_ptr() != address and not workspace.spare_result
    del view
    assert len(workspace.spare_result) == 1
    assert result(workspace).data_ptr() == address


def test_what_is_kept_is_bounded():
    workspace = outputs.Workspace()
    results = [result(workspace) for _ in range(3)]
    results.clear()
    assert len(workspace.spare_result) == 1
    result(workspace, (outputs.MOST_SPARE_BYTES,))
    assert not workspace.spare_result


def test_distances_reuse_their_scratch_whatever_it_holds():
    expected = dimkrum.topk_distances(updates(), backend="cpu")
    (kept,) = outputs.this_thread.workspace.spare_scratch
    kept.tensor.fill_(0xFF)
    assert torch.equal(dimkrum.topk_distances(updates(), backend="cpu"), expected)
    assert (kept.tensor != 0xFF).any()
    outputs.release_spare()
    assert not outputs.this_thread.workspace.spare_scratch


def test_a_rule_keeps_one_scratch_and_takes_it_along_when_it_goes():
    rule = dimkrum.DimKrum()
    rule(updates())
    scratch = weakref.ref(rule._workspace.spare_scratch[0].tensor)
    rule(updates())
    assert rule._workspace.spare_scratch[0].tensor is scratch()
    assert not deepcopy(rule)._workspace.spare_scratch
    del rule
    gc.collect()
    assert scratch() is None


@pytest.mark.parametrize("clients, strided", [(23, False), (4, True)])
def test_scratch_is_not_kept_where_a_later_pass_could_then_exceed_the_budget(clients, strided):
    x, spare = updates(clients), outputs.this_thread.workspace.spare_scratch
    dimkrum.topk_distances(x[:4], backend="cpu", max_memory=2**20)
    assert spare
    dimkrum.topk_distances(x.T.contiguous().T if strided else x, backend="cpu", max_memory=2**20)
    assert not spare
