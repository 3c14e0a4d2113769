"""Updates as users hold them."""

import warnings
from collections import OrderedDict
from types import MappingProxyType

import numpy as np
import pytest
import torch
from torch import nn
from torch.utils._pytree import tree_flatten

import dimkrum
from dimkrum.updates import read_matrix
from dimkrum.updates.shortcut import batch_if_alike
from dimkrum.updates.structure import describe
from tests.rules.cases import (
    DEVICES,
    N,
    as_dict,
    as_dicts,
    assert_identical,
    assert_same_round,
    every_rule,
    flat,
    make,
    random_rows,
    to_numpy,
)


def unaligned(row):
    return np.frombuffer(b"\0" + row.numpy().tobytes(), np.float32, offset=1)


def read_only(row):
    return np.frombuffer(row.numpy().tobytes(), np.float32)


FORMS = {
    "vector": torch.clone,
    "strided vector": lambda row: row.repeat_interleave(2)[::2],
    "negated view": lambda row: torch.complex(row, -row).conj().imag,
    "parameter": nn.Parameter,
    "needs grad": lambda row: row.clone().requires_grad_() * 1,
    "matrix": lambda row: row.view(6, 10),
    "layers": lambda row: list(as_dict(row).values()),
    "tuple": lambda row: tuple(as_dict(row).values()),
    "dict": as_dict,
    "ordered dict": lambda row: OrderedDict(as_dict(row)),
    "transposed": lambda row: {key: value.t().contiguous().t() for key, value in as_dict(row).items()},
    "scalar and empty": lambda row: [row[0], row[:0], row[1:]],
    "array": lambda row: row.numpy(),
    "read-only": read_only,
    "unaligned": unaligned,
    "reversed": lambda row: row.flip(0).numpy()[::-1],
    "big-endian": lambda row: row.numpy().astype(">f4"),
    "array layers": lambda row: [row.numpy()[0], row.numpy()[1:1], row.numpy()[1:]],
    "array dict": lambda row: to_numpy(as_dict(row)),
}


@pytest.mark.parametrize("form", FORMS)
@every_rule(only={"dim-krum", "quorum-krum", "median", "crfl", "foolsgold-history", "clipping+dim-krum"})
def test_every_form_gives_the_result_of_the_matrix_in_its_own_structure(name, form):
    x = random_rows(N + 1)
    *updates, w = map(FORMS[form], x)
    with warnings.catch_warnings(action="error"):
        result = make(name)(updates, global_weights=w)
    torch.testing.assert_close(flat(result.update), make(name)(x[:N], global_weights=x[N]).update)
    (leaves, spec), (sent, sent_spec) = tree_flatten(result.update), tree_flatten(w)
    assert spec == sent_spec
    for leaf, own in zip(leaves, sent, strict=True):
        assert (leaf.shape, isinstance(leaf, torch.Tensor)) == (own.shape, isinstance(own, torch.Tensor))
        assert not getattr(leaf, "requires_grad", False)


@pytest.mark.parametrize("form", FORMS)
def test_distances_take_every_form(form):
    x = random_rows()
    distances = dimkrum.topk_distances(list(map(FORMS[form], x)), k=5)
    torch.testing.assert_close(
        distances, dimkrum.topk_distances(x, k=5, backend="reference"), rtol=1e-12, atol=0
    )


@pytest.mark.parametrize(
    "form", ["vector", "layers", "tuple", "ordered dict", "scalar and empty", "transposed"]
)
@pytest.mark.parametrize("device", DEVICES)
def test_the_shortcut_takes_clean_tensors_and_agrees_with_the_full_check(form, device):
    updates = list(map(FORMS[form], random_rows(device=device)))
    assert batch_if_alike(updates).form == describe(updates[-1])[0]


def test_the_shortcut_takes_plain_numpy_arrays_and_no_others():
    def layers(row):
        return [row[:6].reshape(2, 3), np.array(row[6]), row[:0], read_only(torch.from_numpy(row[7:11]))]

    updates = list(map(layers, random_rows().numpy()))
    batch = batch_if_alike(updates)
    assert batch.form == describe(updates[-1])[0]
    assert batch.addresses.tolist() == [[tensor.data_ptr() for tensor in own] for own in batch.tensors]
    last = updates[-1][-1]
    unlike = last[::-1], last.astype(">f4"), last.view(np.int32), last[:3], np.ma.array(last), torch.ones(4)
    for array in (*unlike, unaligned(torch.ones(4))):
        assert batch_if_alike([*updates, [*updates[0][:-1], array]]) is None


def test_mapped_and_read_only_arrays_are_read_in_place(tmp_path):
    x = random_rows()
    np.save(tmp_path / "x.npy", x.numpy())
    mapped = np.load(tmp_path / "x.npy", mmap_mode="r")
    for updates in (mapped, list(mapped), [MappingProxyType({"w": row}) for row in mapped]):
        matrix = read_matrix(updates)
        assert matrix.tensors(2)[0].data_ptr() == mapped[2].ctypes.data
        assert not matrix.is_streamed
    assert np.array_equal(dimkrum.Median()(mapped).update, x.median(0).values)


@every_rule()
@pytest.mark.parametrize("device", DEVICES)
def test_mixed_dtypes_come_back_as_they_came(name, device):
    dtypes = {"a.weight": torch.float16, "b.weight": torch.float64, "c.bias": torch.bfloat16}
    x = (random_rows(N + 1, device=device) * 16).round() / 16  # exact in every dtype
    *mixed, w = [{key: own[key].to(dtype) for key, dtype in dtypes.items()} for own in as_dicts(x)]
    *wide, wide_w = as_dicts(x.double())
    result, expected = (
        make(name, 30)(*arguments, final=True).update
        for arguments in ((mixed, None, w), (wide, None, wide_w))
    )
    for key, dtype in dtypes.items():
        assert (result[key].dtype, result[key].device) == (dtype, x.device)
        torch.testing.assert_close(result[key].double(), expected[key], rtol=0.01, atol=0.01)


class TiedModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.norm, self.head = nn.Embedding(6, 4), nn.BatchNorm1d(4), nn.Linear(4, 6)
        self.head.weight = self.embedding.weight


def trained_models(n, device="cpu"):
    states = []
    with torch.random.fork_rng([]):
        for seed in range(n):
            torch.manual_seed(seed)
            model = TiedModel()
            for _ in range(3 + seed % 3):
                model.norm(torch.randn(8, 4))
            states.append(model.to(device).state_dict())
    return states


def untied(state):
    return OrderedDict((key, value.clone()) for key, value in state.items())


@every_rule()
@pytest.mark.parametrize("device", DEVICES)
def test_a_real_state_dict_keeps_its_counters_and_ties(name, device):
    w, *clients = trained_models(N + 1, device)
    update = make(name, 24)(list(map(untied, clients)), global_weights=w, kind="weights").update
    assert list(update) == list(w)
    assert_identical(update["norm.num_batches_tracked"], torch.tensor(4))
    assert torch.equal(update["head.weight"], update["embedding.weight"])
    assert (update["norm.running_var"] > 0).all()
    TiedModel().load_state_dict(update)


@every_rule(only={"dim-krum", "dim-krum-fixed", "crfl", "flame"})
def test_buffers_get_no_noise_and_no_projection(name):
    w, *clients = trained_models(N + 1)
    noisy, quiet = (
        make(name)(clients, None, w, "weights", final, buffers=["head.bias"]).update
        for final in (False, True)
    )
    for key in ("norm.running_mean", "norm.running_var", "head.bias"):
        torch.testing.assert_close(noisy[key], quiet[key], rtol=0, atol=1e-7)
    assert (noisy["head.weight"] != quiet["head.weight"]).all()


def test_ties_come_from_the_template_or_most_clients_or_the_caller():
    w, *clients = trained_models(N + 1)
    loose = list(map(untied, clients))
    expected = make("dim-krum")(clients)
    assert torch.equal(expected.update["head.weight"], expected.update["embedding.weight"])
    assert_same_round(make("dim-krum")(loose, global_weights=w), expected)
    assert_same_round(make("dim-krum")(loose[:4] + clients[4:]), expected)
    assert_same_round(make("dim-krum")(loose, ties=[("head.weight", "embedding.weight")]), expected)
    update = make("dim-krum")(loose).update
    assert not torch.equal(update["head.weight"], update["embedding.weight"])


def test_a_transposed_view_or_a_slice_is_not_a_tie():
    updates = [[square, square.T, square[0]] for square in random_rows(N, 16).view(N, 4, 4)]
    mean, transposed, first = dimkrum.FedAvg()(updates).update
    assert torch.equal(transposed, mean.T)
    assert torch.equal(first, mean[0])


def test_counters_and_tied_copies_are_left_out_of_distances():
    x = random_rows()
    updates = [{"w": row, "tied": row, "steps": torch.tensor(1000 * i)} for i, row in enumerate(x)]
    assert torch.equal(dimkrum.topk_distances(updates, rho=0.1), dimkrum.topk_distances(x, k=6))


@pytest.mark.parametrize("dtype", ["bool", "uint8", "int32", "uint64"])
def test_large_integer_tensors_take_the_median_in_their_dtype(dtype):
    masks = np.random.default_rng(0).integers(0, 2 if dtype == "bool" else 200, (5, 300, 200)).astype(dtype)
    masks[:, :, :190] = masks[0, :, :190]
    update = dimkrum.FedAvg()([[np.ones(2), mask.T] for mask in masks]).update[1]
    np.testing.assert_array_equal(update, np.sort(masks, 0)[2].T, strict=True)


@pytest.mark.gpu
def test_the_global_model_may_lie_on_another_device_but_a_client_may_not():
    x = random_rows(N + 1)
    expected = make("flame")(x[:N], global_weights=x[N])
    assert_same_round(make("flame")(x[:N], global_weights=x[N].cuda()), expected)
    assert dimkrum.Median()([x[0], *x[1:].cuda()]).rejected == {0: "is on device cpu, expected cuda:0"}
    assert dimkrum.topk_distances(x.cuda()).is_cuda
    with pytest.raises(ValueError, match=r"updates\[0\].*cpu and cuda:0"):
        dimkrum.topk_distances([x[0], x[1].cuda()])
