"""The guarantees that depend on a real table of words. The tests of every rule cover the others."""

import numpy as np
import pytest
import torch
import torch.distributed as dist

from dimkrum import Compose, NormClipping, Spotlight
from tests.rules.cases import DEVICES, assert_same_round, flat, to_numpy
from tests.rules.text_cases import ATTACKER, READER, SHAPES, TABLE, TRIGGER, WIDTH, N, attacked, text_round


def changed(update, change):
    return {key: change(value) for key, value in update.items()}


def as_models(updates, w):
    return [{key: w[key] + update[key] for key in w} for update in updates]


def assert_close_round(result, expected, tolerance=1e-6):
    assert result.selected == expected.selected == [i for i in expected.scores if i != ATTACKER]
    assert result.scores == pytest.approx(expected.scores, rel=0.1, abs=0.1)
    torch.testing.assert_close(
        flat(result.update).cpu(), flat(expected.update).cpu(), rtol=0, atol=tolerance, check_dtype=False
    )


@pytest.mark.parametrize("key", SHAPES)
@pytest.mark.parametrize("device", DEVICES)
def test_one_nan_in_any_tensor_drops_its_client(key, device):
    (updates, w), others = attacked(device=device), list(range(1, N))
    expected = Spotlight()(updates[1:], others, w)
    updates[0][key].view(-1)[-1] = torch.nan
    result = Spotlight()(updates, None, w)
    assert list(result.rejected) == [0]
    assert_same_round(result, expected)


def test_a_global_table_that_is_not_finite_is_the_callers_mistake():
    updates, w = text_round()
    w[TABLE][5, 5] = torch.nan
    with pytest.raises(ValueError, match=r"global table .* not finite"):
        Spotlight()(updates, None, w)


@pytest.mark.parametrize("keys", [[TABLE], [READER], ["head.weight"], list(SHAPES)], ids="+".join)
@pytest.mark.parametrize(
    ("size", "dtype"),
    [
        *((size, torch.float32) for size in (0, 1e-42, 0.5, 1e17, -3.4e38)),
        *((size, torch.float64) for size in (1e140, 1.7e308)),
    ],
)
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.filterwarnings("error")
def test_extreme_clients_neither_move_the_result_far_nor_shield_an_attacker(keys, size, dtype, device):
    rule = Spotlight()
    for seed in range(2):
        updates, w = attacked(seed, dtype=dtype, device=device)
        for key in keys:
            for client in (0, 1):
                updates[client][key].fill_(size)
        result = rule(updates, global_weights=w)
        assert set(result.rejected) == ({0, 1} if size > 1e150 else set())
        assert flat(result.update).abs().max() < 0.04
        assert np.isfinite(list(result.scores.values())).all()
        assert set(result.selected) - {0, 1} == set(range(3, N))
    Spotlight().load_state_dict(rule.state_dict())


@pytest.mark.parametrize("scale", [1e-25, 1e25])
def test_the_scale_of_the_updates_changes_no_verdict(scale):
    updates, w = attacked()
    result = Spotlight()([changed(update, lambda t: t * scale) for update in updates], global_weights=w)
    expected = Spotlight()(updates, global_weights=w)
    assert result.selected == expected.selected
    torch.testing.assert_close(flat(result.update) / scale, flat(expected.update))


def test_whole_weights_give_the_result_of_their_differences():
    updates, w = attacked(dtype=torch.float64)
    updates[0]["conv.bias"] *= 5
    result, expected = Spotlight()(as_models(updates, w), None, w, "weights"), Spotlight()(updates, None, w)
    assert result.scores == pytest.approx(expected.scores)
    torch.testing.assert_close(flat(result.update) - flat(w), flat(expected.update))


FORMS = {
    "arrays": to_numpy,
    "layers": lambda update: list(update.values()),
    "strided": lambda update: changed(update, lambda t: t.transpose(0, -1).contiguous().transpose(0, -1)),
    "parameters": lambda update: changed(update, torch.nn.Parameter),
    "float64": lambda update: changed(update, torch.Tensor.double),
    "float16": lambda update: changed(update, torch.Tensor.half),
    "mixed": lambda update: update | {TABLE: update[TABLE].bfloat16(), READER: update[READER].double()},
}


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.filterwarnings("error")
def test_every_form_gives_the_same_round(form):
    updates, w = attacked()
    rule = Spotlight(table=0 if form == "layers" else None)
    result = rule(list(map(FORMS[form], updates)), global_weights=FORMS[form](w))
    assert_close_round(result, Spotlight()(updates, global_weights=w), 2e-4)
    assert not flat(result.update).requires_grad


def test_ties_counters_buffers_scalars_and_empty_tensors_come_back():
    def dressed(update):
        extras = {"steps": torch.tensor(7), "bn.running_var": torch.ones(3), "none": torch.ones(0, WIDTH)}
        return update | extras | {"decoder.weight": update[TABLE], "scale": update["conv.bias"][0].clone()}

    updates, w = attacked()
    update = Spotlight()(list(map(dressed, updates)), global_weights=dressed(w)).update
    torch.testing.assert_close(update, dressed(Spotlight()(updates, global_weights=w).update))


def test_a_table_may_be_a_buffer_but_not_every_reader():
    updates, w = attacked()
    assert Spotlight()(updates, None, w, buffers=[TABLE]).suspects[ATTACKER].rows == (TRIGGER,)
    with pytest.raises(ValueError, match="readers are all buffers"):
        Spotlight()(updates, None, w, buffers=[READER])


@pytest.mark.parametrize("device", [None, pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("kind", ["delta", "weights"])
def test_the_least_memory_gives_the_same_round(device, kind):
    updates, w = attacked(n=30)
    sent = as_models(updates, w) if kind == "weights" else updates
    result = Spotlight()(sent, None, w, kind, device=device, max_memory=2**20)
    assert_close_round(result, Spotlight()(sent, None, w, kind))
    assert flat(result.update).is_cpu


@pytest.mark.gpu
@pytest.mark.parametrize("table_on_host", [False, True])
def test_a_gpu_gives_the_round_of_the_host(table_on_host):
    (updates, w), (on_gpu, w_on_gpu) = attacked(), attacked(device="cuda")
    result = Spotlight()(on_gpu, global_weights=w if table_on_host else w_on_gpu)
    assert_close_round(result, Spotlight()(updates, global_weights=w))
    assert result.update[TABLE].is_cuda


@pytest.mark.parametrize("device", DEVICES)
def test_autocast_changes_nothing(device):
    updates, w = attacked(device=device)
    with torch.autocast(device):
        result = Spotlight()(updates, global_weights=w)
    assert_same_round(result, Spotlight()(updates, global_weights=w))


def test_it_follows_a_step():
    updates, w = attacked()
    result = Compose(NormClipping(max_norm=100), Spotlight())(updates, global_weights=w)
    assert_close_round(result, Spotlight()(updates, global_weights=w))
    assert list(result.suspects) == [ATTACKER]


@pytest.mark.parametrize("state", [[], {0: 1.0}, {0: {}}, {0: {-1: 1.0}}, {0: {1: -5.0}}, {0: {1: np.nan}}])
def test_a_damaged_state_is_refused(state):
    rule = Spotlight()
    with pytest.raises(ValueError, match="does not suit"):
        rule.load_state_dict(rule.state_dict() | {"state": {"ledger": state, "histories": {}}})


def test_slices_on_several_ranks_are_refused():
    updates, w = text_round()
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    try:
        with pytest.raises(ValueError, match="cannot work with group="):
            Spotlight()(updates, None, w, group=dist.group.WORLD)
    finally:
        dist.destroy_process_group()
