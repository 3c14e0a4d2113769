import torch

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
    assert second.data_ptr() != address and not outputs._spare
    del view
    assert len(outputs._spare) == 1
    assert result().data_ptr() == address


def test_what_is_kept_is_bounded():
    results = [result() for _ in range(3)]
    results.clear()
    assert len(outputs._spare) == 1
    result((outputs.MOST_SPARE_BYTES,))
    assert not outputs._spare
