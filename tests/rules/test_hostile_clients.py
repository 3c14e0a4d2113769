"""Nothing that one client sends may end a round or corrupt its result."""

import tracemalloc
import warnings
from collections.abc import Mapping

import numpy as np
import pytest
import torch

import dimkrum
from dimkrum import ops
from tests.rules.cases import (
    DEVICES,
    UNBOUNDED,
    D,
    N,
    as_dict,
    as_dicts,
    assert_same_round,
    every_rule,
    flat,
    make,
    random_rows,
    to_numpy,
)


class Subclass(torch.Tensor):
    pass


class Unreadable(Mapping):
    def __iter__(self):
        return iter(["a.weight", "b.weight", "c.bias"])

    def __len__(self):
        return 3

    def __getitem__(self, key):
        raise OSError("x" * 10_000)


def freed(tensor):
    tensor.untyped_storage().resize_(0)
    return tensor


def replacing_tensor(change):
    return lambda update: {**update, "a.weight": change(update["a.weight"])}


BAD_TENSORS = {
    "nan": (lambda t: t.index_fill(1, torch.tensor(4, device=t.device), torch.nan), "not finite"),
    "inf": (lambda t: t * torch.inf, "not finite"),
    "shape": (lambda t: t.T.contiguous(), "'a.weight' has shape (5, 4), expected (4, 5)"),
    "huge view": (lambda t: t[0, 0].expand(2**30, 2**30), "has shape"),
    "huge array": (lambda t: np.broadcast_to(np.ones(2, ">f4")[::-1], (2**50, 2)), "has shape"),
    "many axes": (lambda t: t.new_zeros([1] * 60), "has shape"),
    "float64": (lambda t: t.double(), "has dtype float64, expected float32"),
    "integer": (lambda t: t.long(), "has dtype int64"),
    "complex": (lambda t: t * 1j, "unsupported dtype complex64"),
    "float8": (lambda t: t.to(torch.float8_e5m2), "unsupported dtype"),
    "quantised": (lambda t: torch.quantize_per_tensor(t, 1.0, 0, torch.qint8), "unsupported dtype"),
    "sparse": (lambda t: t.to_sparse(), "sparse"),
    "csr": (lambda t: t.to_sparse_csr(), "sparse"),
    "nested": (lambda t: torch.nested.nested_tensor(list(t)), "nested"),
    "meta": (lambda t: t.to("meta"), "meta"),
    "freed": (freed, "no memory"),
    "subclass": (lambda t: t.as_subclass(Subclass), "'Subclass'"),
    "masked": (lambda t: np.ma.masked_less(t.numpy(), 0), "'MaskedArray'"),
    "objects": (lambda t: t.numpy().astype(object), "unsupported dtype object"),
    "numbers": (lambda t: t.tolist(), "'list'"),
}
MALFORMED = {
    **{fault: (replacing_tensor(change), reason) for fault, (change, reason) in BAD_TENSORS.items()},
    "missing key": (lambda u: {key: u[key] for key in list(u)[:-1]}, "lacks the key 'c.bias'"),
    "renamed key": (lambda u: {key.upper(): value for key, value in u.items()}, "lacks the key"),
    "extra key": (lambda u: {**u, "\x1b[2J\n" * 10_000: u["c.bias"]}, "unexpected key"),
    "odd key": (lambda u: dict(zip([10**5000, u["c.bias"], None], u.values(), strict=True)), "not a string"),
    "many keys": (
        lambda u: dict.fromkeys(map(str, range(10_000)), u["c.bias"]),
        "has 10000 entries, expected 3",
    ),
    "layers": (lambda u: list(u.values()), "is a list of layers, expected a state dict"),
    "vector": (flat, "is a single array"),
    "empty": (lambda u: {}, "holds no tensors"),
    "none": (lambda u: None, "'NoneType'"),
    "text": (lambda u: "update", "'str'"),
    "unreadable": (lambda u: Unreadable(), "could not be read ('OSError')"),
}


def spoil(fault, update):
    with warnings.catch_warnings(action="ignore"):  # torch calls some of these prototypes
        return MALFORMED[fault][0](update)


@pytest.mark.parametrize("fault", MALFORMED)
@pytest.mark.parametrize("place", [0, 5])
@pytest.mark.parametrize("with_template", [False, True])
def test_a_malformed_client_is_dropped_with_a_short_reason(fault, place, with_template):
    *updates, w = as_dicts(random_rows(N + 1))
    options, others = {"global_weights": w if with_template else None}, [i for i in range(N) if i != place]
    expected = make("dim-krum")([updates[i] for i in others], others, **options)
    updates[place] = spoil(fault, updates[place])
    result = make("dim-krum")(updates, **options)
    assert_same_round(result, expected)
    ((rejected, reason),) = result.rejected.items()
    assert rejected == place
    assert MALFORMED[fault][1] in reason
    assert len(reason) < 200
    assert reason.isprintable()


@every_rule()
@pytest.mark.parametrize("fault", ["nan", "inf", "shape", "missing key", "complex"])
@pytest.mark.parametrize("device", DEVICES)
def test_every_rule_carries_on_as_if_the_client_had_stayed_away(name, fault, device):
    attacked, clean = make(name, 30), make(name, 30)
    for place, kind in ((0, "delta"), (4, "weights")):
        *updates, w = as_dicts(random_rows(N + 1, seed=place, device=device))
        others = [i for i in range(N) if i != place]
        expected = clean([updates[i] for i in others], others, w, kind)
        updates[place] = spoil(fault, updates[place])
        result = attacked(updates, None, w, kind)
        assert list(result.rejected) == [place]
        assert_same_round(result, expected)


@every_rule()
def test_a_clean_round_pays_for_no_search_for_non_finite_values(name, monkeypatch):
    searches, search = [], ops.non_finite_rows
    for module in (ops, ops.columns.passes):
        monkeypatch.setattr(module, "non_finite_rows", lambda *a, **k: searches.append(1) or search(*a, **k))
    x = random_rows()
    make(name)(x, global_weights=x[0])
    assert not searches
    x[3, 3] = torch.nan
    make(name)(x, global_weights=x[0])
    assert searches


@every_rule()
def test_the_same_keys_in_another_order_give_the_same_result(name):
    *updates, w = as_dicts(random_rows(N + 1))
    expected = make(name, 30)(updates, global_weights=w)
    reordered = [dict(reversed(update.items())) for update in updates]
    assert_same_round(make(name, 30)(reordered[:1] + updates[1:], global_weights=w), expected)
    assert_same_round(make(name, 30)(reordered, global_weights=w), expected)


def test_the_first_client_does_not_choose_the_form_of_the_result():
    updates = as_dicts(random_rows())
    odd = to_numpy(dict(reversed(updates[0].items())))
    assert_same_round(make("dim-krum")([odd, *updates[1:]]), make("dim-krum")(updates))


def test_the_template_outranks_a_malformed_majority():
    x = random_rows()
    result = dimkrum.Median()([*x[:6, :-1], *x[6:]], global_weights=x[0])
    assert (list(result.rejected), result.selected) == ([0, 1, 2, 3, 4, 5], [6, 7, 8])


def test_a_majority_of_crashed_clients_does_not_outvote_the_rest():
    result = dimkrum.Median()([None, {}, {}, {}, *[[torch.ones(1)] * 100] * 2])
    assert result.selected == [4, 5]


def test_an_even_split_is_an_error_not_a_guess():
    with pytest.raises(dimkrum.TooFewClientsError, match=r"no structure is the most common.*\(4,\).*\(3,\)"):
        dimkrum.FedAvg()([torch.ones(3), torch.ones(4)])


def test_a_huge_list_costs_no_memory():
    updates = [[torch.ones(1)] * 1_000_000, [torch.ones(1)], [torch.ones(1)]]
    dimkrum.Median()(updates[1:])
    tracemalloc.start()
    rejected = dimkrum.Median()(updates).rejected
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert list(rejected) == [0]
    assert peak < 100_000


def test_a_minority_cannot_fake_a_tie():
    updates = [list(row.view(2, -1).clone()) for row in random_rows()]
    for place in range(4):
        updates[place][1] = updates[place][0]
    copies = [[layer.clone() for layer in update] for update in updates]
    assert_same_round(dimkrum.Median()(updates), dimkrum.Median()(copies))


def test_nan_in_the_copy_of_a_tied_tensor_is_found():
    updates = [[row, row.clone()] for row in random_rows()]
    updates[2][1][0] = torch.nan
    assert list(dimkrum.Median()(updates, ties=[(0, 1)]).rejected) == [2]


@every_rule()
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("size", "dtype"),
    [(1e38, torch.float32), (-3.4e38, torch.float32), (1e140, torch.float64), (1.7e308, torch.float64)],
)
def test_a_huge_client_leaves_the_result_finite_and_near_the_honest_ones(name, size, dtype, device):
    rule = make(name)
    for seed in range(2):
        x = random_rows(N + 1, seed=seed, dtype=dtype, device=device)
        x[0] = size
        result = rule(x[:N], global_weights=x[N])
        assert set(result.rejected) <= ({0} if size > 1e150 else set())
        assert result.update.isfinite().all()
        assert np.isfinite(list(result.scores.values())).all()
        assert name in UNBOUNDED or result.update.abs().max() < 6


@every_rule()
@pytest.mark.parametrize("huge", [1, 2])
@pytest.mark.filterwarnings("error")
def test_squares_just_short_of_overflow_do_not_end_a_round(name, huge):
    rule = make(name)
    n = N if huge > 1 else max(rule.min_clients + 1, 2)
    for size in (1.34078e154, 9e149):  # each has a finite square, and their sum has not
        x = random_rows(n + 1, dtype=torch.float64)
        x[:huge, 0] = size
        result = rule(x[:n], global_weights=x[n])
        assert set(result.rejected) <= set(range(huge))
        assert result.update.isfinite().all()


def test_one_client_cannot_choose_the_type_of_the_result():
    first, *others = as_dicts(random_rows(4))
    shuffled = [
        {key: own[key] for key in np.roll(list(own), shift).tolist()} for shift, own in enumerate(others)
    ]
    update = dimkrum.Median()([to_numpy(first), *shuffled]).update
    assert {type(value) for value in update.values()} == {torch.Tensor}


def test_rfa_is_exact_beside_huge_clients():
    x = random_rows(dtype=torch.float64)
    near, far = x.clone(), x.float()
    near[:4] *= 1e7
    far[:4] *= 1e37
    torch.testing.assert_close(
        dimkrum.RFA()(far).update, dimkrum.RFA()(near).update.float(), rtol=0, atol=1e-3
    )


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64])
def test_differences_that_overflow_leave_the_memory_finite(dtype):
    rule = dimkrum.DimKrum(memory=1, norm_guard=False)
    x = torch.full((2, D), torch.finfo(dtype).max, dtype=dtype)
    x[1] *= -1
    x = torch.cat((x, x, x[:1]))
    x[4, 0] *= -1
    for _ in range(3):
        result = rule(x)
        assert np.isfinite(list(result.scores.values())).all()
        assert result.update.isfinite().all()


@every_rule(but={"fedavg", "clipping+fedavg"})
def test_robust_rules_ignore_counts(name):
    x = random_rows()
    result = make(name)(x, global_weights=x[0], num_examples=[1e9, -1, np.nan, *[0] * (N - 3)])
    assert not result.rejected
    assert_same_round(result, make(name)(x, global_weights=x[0]))


@every_rule(only={"fedavg", "clipping+fedavg"})
@pytest.mark.parametrize(
    "claim", [-1, np.nan, np.inf, None, "7", 10**400, 1j, torch.ones(2)], ids=lambda c: str(c)[:9]
)
def test_fedavg_drops_an_impossible_count(name, claim):
    x = random_rows(4)
    result = make(name)(x, num_examples=[claim, 1, np.int64(2), torch.tensor(3)])
    assert "impossible num_examples" in result.rejected[0]
    assert_same_round(result, make(name)(x[1:], [1, 2, 3], num_examples=[1, 2, 3]))


def test_fedavg_with_extreme_counts():
    x = random_rows(3)
    assert list(dimkrum.FedAvg(max_examples=1000)(x, num_examples=[1e9, 5, 5]).rejected) == [0]
    result = dimkrum.FedAvg()(x, num_examples=[0, 1.7e308, 1.7e308])
    assert (result.selected, result.rejected) == ([1, 2], {})
    torch.testing.assert_close(result.update, x[1:].mean(0))
    with pytest.raises(ValueError, match="num_examples is zero for every valid client"):
        dimkrum.FedAvg()(x, num_examples=[0, 0, -1])


@every_rule()
def test_no_client_controls_the_counters(name):
    *updates, w = [
        {**update, "steps": torch.tensor(7), "positions": torch.arange(5)}
        for update in as_dicts(random_rows(N + 1))
    ]
    central = as_dict(torch.stack([flat(list(update.values())[:3]) for update in updates]).mean(0))
    updates[0] = {**central, "steps": torch.tensor(-(2**63)), "positions": torch.full((5,), 2**63 - 1)}
    update = make(name, 30)(updates, global_weights=w).update
    assert (update["steps"].item(), update["positions"].tolist()) == (7, [0, 1, 2, 3, 4])


@pytest.mark.parametrize("kind", ["delta", "weights"])
@pytest.mark.parametrize("device", DEVICES)
def test_a_negative_variance_is_dropped(kind, device):
    w = {"weight": torch.zeros(D), "bn.running_var": torch.full((3,), 1e-4)}
    variance = torch.full((3,), 1e-5 if kind == "weights" else -9e-5, device=device)
    updates = [{"weight": row, "bn.running_var": variance.clone()} for row in random_rows(device=device)]
    updates[0]["bn.running_var"][1] = -1e-3
    assert dimkrum.DimKrum()(updates, None, w, kind).rejected == {0: "has a negative running_var"}


@pytest.mark.parametrize(("kind", "lowest"), [("delta", -0.5), ("weights", 0)])
def test_a_variance_that_most_clients_push_below_zero_stops_there(kind, lowest):
    updates = [{"running_var": torch.tensor([-1.0, 2.0])} for _ in range(3)]
    result = dimkrum.Median()(updates, None, {"running_var": torch.full((2,), 0.5)}, kind)
    assert (result.update["running_var"].tolist(), result.rejected) == ([lowest, 2], {})


@every_rule(
    only={
        "dim-krum",
        "quorum-krum",
        "krum",
        "krum-f",
        "multi-krum",
        "multi-krum-f",
        "bulyan",
        "bulyan-f",
        "flame",
        "dnc",
        "caf",
    }
)
@pytest.mark.parametrize("device", DEVICES)
def test_the_attacker_is_found_among_full_weights_that_differ_by_1e_4(name, device):
    for seed in range(5):
        w, *deltas = random_rows(N + 1, 5000, seed, device=device)
        deltas[seed] = deltas[seed] * 3
        assert seed not in make(name)([w + 1e-4 * delta for delta in deltas], None, w, "weights").selected


@every_rule(but={"crfl"})
@pytest.mark.parametrize("device", DEVICES)
def test_float16_with_large_sums_gives_the_float64_result(name, device):
    x = (random_rows(N + 1, 2000, device=device) * 3000 + 40_000).half()
    result, expected = (make(name)(rows[:N], None, -rows[N], final=True) for rows in (x, x.double()))
    assert result.selected == expected.selected
    torch.testing.assert_close(result.update.double(), expected.update, rtol=2e-3, atol=1e-3)
