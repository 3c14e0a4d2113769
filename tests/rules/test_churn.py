"""Clients that come and go start clean, and a memory only adds to the evidence of a round."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dimkrum
from dimkrum.rules.memory import add_scores
from tests.rules.cases import N, assert_identical, every_rule, make, random_rows


def central_last(seed):
    """A round whose last client has by far the lowest Dis-Sum."""
    x = random_rows(seed=seed)
    x[-1] = x[:-1].mean(0)
    return x


def centre_of(result):
    return min(result.scores, key=result.scores.get)


def rule_after_attacks(rounds=5):
    rule = dimkrum.DimKrum(rho=0.1, noise=0)
    for seed in range(rounds):
        x = random_rows(seed=seed)
        x[-1] *= 10
        rule(x)
    return rule


REMEMBERING = {"dim-krum", "dim-krum-fixed", "quorum-krum", "clipping+dim-krum"}


@every_rule(only=REMEMBERING)
@pytest.mark.parametrize("size", [10, 1e37])
def test_newcomers_inherit_nothing(name, size):
    rule, x = make(name), random_rows()
    x[0] *= size
    rule(x)
    result, expected = (own(random_rows(seed=1), range(N, 2 * N)) for own in (rule, make(name)))
    assert (result.selected, result.scores) == (expected.selected, expected.scores)


@every_rule(only=REMEMBERING)
def test_under_sampling_a_memory_only_adds_to_the_evidence_of_a_round(name):
    rule, random, added = make(name), np.random.default_rng(0), 0
    for seed in range(40):
        x, ids = random_rows(seed=seed), [0, *(1 + random.choice(30, N - 1, replace=False)).tolist()]
        x[0] = x[1:].mean(0)  # the best record there can be, until it attacks
        x[0, :3] += 20 * (seed % 4 == 3)
        forgetful = make(name)
        forgetful.load_state_dict(rule.state_dict() | {"state": None})  # at the same round
        result, alone = rule(x, ids), forgetful(x, ids)
        assert all(result.scores[id_] >= alone.scores[id_] for id_ in ids)
        assert seed % 4 < 3 or 0 not in result.selected
        added += result.scores != alone.scores
    assert added > 20


@pytest.mark.parametrize("absence", ["skips", "sends NaN", "sends nothing"])
@pytest.mark.parametrize("rounds", [1, 10, 30])
def test_staying_away_is_no_better_than_a_blameless_update(absence, rounds):
    present, away = rule_after_attacks(), rule_after_attacks()
    for rule in (present, away):
        rule(random_rows(N - 1), range(N - 1))
    for seed in range(rounds):
        x = central_last(seed)
        present(x)
        sent = [*x[:-1], *{"skips": [], "sends NaN": [x[0] * torch.nan], "sends nothing": [None]}[absence]]
        away(sent, range(len(sent)))
    result, alone = away(central_last(99)), dimkrum.DimKrum(rho=0.1)(central_last(99))
    assert result.scores[N - 1] >= present(central_last(99)).scores[N - 1]
    assert centre_of(result) != centre_of(alone) == N - 1


@every_rule(only=REMEMBERING)
@pytest.mark.parametrize("first_ids", [["x", "y"], ["x", "y", "z"], [1, 2], range(1, N + 2)])
def test_one_huge_update_erases_no_record(name, first_ids):
    rule, x = make(name), random_rows(len(first_ids))
    x[-1, 0] = 1e38
    rule(x, first_ids)
    for seed in range(40):
        x = random_rows(seed=seed)
        x[0, :3] += 30
        scores = rule(x).scores
    assert scores[0] > 1.5 * max(scores[1], scores[2])


def test_bad_records_of_the_others_do_not_make_a_bad_update_the_centre():
    rule = dimkrum.DimKrum(rho=0.1)
    for first in range(0, N - 1, 2):
        x = random_rows()
        x[:2] *= 100
        rule(x, [first, first + 1, *range(100, 98 + N)])
    x = random_rows()
    x[0] *= 2
    result = rule(x, ["clean", *range(N - 1)])
    assert centre_of(result) == "clean"
    assert "clean" not in result.selected


@every_rule()
@pytest.mark.parametrize("count", [N - 1, N + 1])
def test_default_ids_do_not_shift_under_a_memory(name, count):
    first, rule, w = make(name), make(name), -torch.ones(60)
    first([*random_rows(N - 1), None], global_weights=w)
    rule.load_state_dict(before := first.state_dict())
    if name in {*REMEMBERING, "foolsgold-history", "spotlight"}:
        with pytest.raises(ValueError, match=f"got {count} updates after {N}; pass client_ids"):
            rule(random_rows(count), global_weights=w)
        assert_identical(rule.state_dict(), before)
        assert rule(random_rows(count), range(count), w).selected
    else:
        assert rule(random_rows(count), global_weights=w).selected
    assert rule(random_rows(), global_weights=w).selected


@pytest.mark.parametrize("decay", [0.9, 1])
def test_records_stay_bounded_as_ids_churn(decay):
    state, sizes = None, []
    for number in range(1200):
        ids = list(range(3 * number, 3 * number + 3))
        _, state = add_scores(state, ids, [1, 1, 1e38], decay, number)
        sizes.append(len(state.get("records", ())))
    assert sizes[-1] == sizes[1000] > sizes[2]


@given(
    st.lists(st.dictionaries(st.integers(0, 5), st.floats(0, 1e300), min_size=1), min_size=1), st.floats(0, 1)
)
def test_a_total_is_finite_and_at_least_its_rounds_score(rounds, decay):
    state = None
    for number, scores in enumerate(rounds):
        totals, state = add_scores(state, list(scores), now := list(scores.values()), decay, number)
        assert np.less_equal(now, totals).all() and np.isfinite(totals).all()


def test_colluders_cannot_hide_from_foolsgold_under_new_ids():
    rule = dimkrum.FoolsGold(history=True)
    for seed in range(20):
        x = random_rows(seed=seed)
        rule(x)
    x[-2] = x[-1]
    assert rule(x, [*range(N - 1), "new"]).selected == list(range(N - 2))
