"""Clients that come and go gain nothing by it, and cannot turn the memory against the others."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import dimkrum
from dimkrum.rules.memory import remember
from tests.rules.cases import N, random_rows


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


def test_a_newcomer_starts_last():
    rule = dimkrum.DimKrum(rho=0.1, noise=0)
    for seed in range(10):
        rule(random_rows(N - 1, seed=seed))
    assert centre_of(dimkrum.DimKrum(rho=0.1)(central_last(0))) == N - 1
    assert centre_of(rule(central_last(0))) != N - 1


def test_a_new_id_sheds_no_history():
    kept = rule_after_attacks()(central_last(9))
    renamed = rule_after_attacks()(central_last(9), [*range(N - 1), "new"])
    assert renamed.scores["new"] >= kept.scores[N - 1]
    assert centre_of(renamed) == centre_of(kept) != N - 1


@pytest.mark.parametrize("absence", ["skips", "sends NaN", "sends nothing"])
@pytest.mark.parametrize("rounds", [1, 10, 60])
def test_staying_away_is_no_better_than_an_ordinary_update(absence, rounds):
    present, away = rule_after_attacks(1), rule_after_attacks(1)
    for seed in range(rounds):
        x = random_rows(seed=seed)
        x[-1] = x[0] + x[-1] / 10
        present(x)
        away([*x[:-1], *{"skips": [], "sends NaN": [x[0] * torch.nan], "sends nothing": [None]}[absence]])
    result = away(central_last(9))
    assert result.scores[N - 1] >= present(central_last(9)).scores[N - 1]
    assert centre_of(result) != N - 1


def test_a_huge_update_does_not_spoil_the_record_of_those_who_were_away():
    rule, x = dimkrum.DimKrum(rho=0.1), random_rows()
    rule(x)
    rule([*x[1:-1], x[-1] * 1e37], range(1, N))
    scores = rule(x).scores
    assert scores[0] < 2 * scores[1]


def test_a_lead_over_newcomers_does_not_admit_a_bad_update():
    rule, x = dimkrum.DimKrum(rho=0.1), random_rows()
    rule([*x[:-1], x[-1] * 1e37], ["veteran", *range(N - 2), "accomplice"])
    x[0] *= 1000
    result = rule(x, ["veteran", *range(100, 99 + N)])
    assert centre_of(result) == "veteran"
    assert "veteran" not in result.selected


@pytest.mark.parametrize("name", ["dim-krum", "quorum-krum", "foolsgold"])
def test_state_stays_bounded_as_ids_churn(name):
    rule = (
        dimkrum.FoolsGold(history=True, max_histories=20) if name == "foolsgold" else dimkrum.make_rule(name)
    )
    sizes = []
    for number in range(200):
        rule(random_rows(3, seed=number), range(3 * number, 3 * number + 3))
        state = rule.state_dict()["state"]
        sizes.append(len(state["sums" if name == "foolsgold" else "totals"]))
    assert sizes[-1] == sizes[160] > sizes[2]


@given(
    st.lists(st.dictionaries(st.integers(0, 5), st.floats(0, 1e300), min_size=1), min_size=1), st.floats(0, 1)
)
def test_no_total_is_ever_worse_than_an_unknown_ids(rounds, decay):
    memory = None
    for scores in rounds:
        _, memory = remember(memory, list(scores), np.array(list(scores.values())), decay)
        assert max(memory["totals"].values()) <= memory["worst"] < np.inf


def test_colluders_cannot_hide_from_foolsgold_under_new_ids():
    rule = dimkrum.FoolsGold(history=True)
    for seed in range(20):
        x = random_rows(seed=seed)
        rule(x)
    x[-2] = x[-1]
    assert rule(x, [*range(N - 1), "new"]).selected == list(range(N - 2))
