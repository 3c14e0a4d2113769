"""What Spotlight sees in a client's rounds together, and what it then takes back."""

import copy

import pytest
import torch

from dimkrum import Spotlight
from dimkrum.rules import spotlight
from dimkrum.rules.spotlight import ledger
from tests.rules.cases import DEVICES, assert_identical, assert_same_round, flat
from tests.rules.text_cases import ATTACKER, FAINT, READER, TABLE, VOCABULARY, N, attacked, play, text_round

KEPT = Spotlight().history


def histories_of(rule):
    return rule.state_dict()["state"]["histories"]


@pytest.mark.parametrize("device", DEVICES)
def test_an_attacker_that_is_faint_in_every_round_is_caught_and_stays_out(device):
    rule, forgetful = Spotlight(words=VOCABULARY), Spotlight(history=0)
    rounds = [attacked(seed, FAINT, device=device) for seed in range(1, 13)]
    assert not any(play(forgetful, round_).suspects for round_ in rounds)
    assert histories_of(forgetful) == {}
    suspects = [play(rule, round_).suspects for round_ in rounds]
    assert not suspects[0] and all(list(found) == [ATTACKER] for found in suspects[6:])
    why = suspects[-1][ATTACKER]
    assert (why.cause, why.tensors, why.words) == (spotlight.INSISTS, (READER,), ("word377",))


def test_honest_rounds_have_the_bits_of_a_rule_without_histories():
    rule, forgetful = Spotlight(), Spotlight(history=0)
    for seed in range(40):
        result, expected = play(rule, text_round(seed)), play(forgetful, text_round(seed))
        assert not result.suspects and torch.equal(flat(result.update), flat(expected.update))


@pytest.mark.parametrize("kind", ["delta", "weights"])
@pytest.mark.parametrize("device", DEVICES)
def test_what_a_client_added_to_the_readers_is_taken_back_once(kind, device):
    rule, forgetful, stake = Spotlight(), Spotlight(history=0), 0
    for seed in range(5):
        updates, w = (text_round if seed < 3 else attacked)(seed, dtype=torch.float64, device=device)
        sent = [{key: w[key] + own[key] for key in w} for own in updates] if kind == "weights" else updates
        result, expected = (own(sent, None, w, kind) for own in (rule, forgetful))
        assert (ATTACKER in result.selected) == (seed < 3)
        taken = {key: expected.update[key] - result.update[key] for key in w}
        torch.testing.assert_close(taken.pop(READER), stake * (seed == 3) + 0 * w[READER])
        assert not flat(taken).any()
        stake = KEPT * stake + updates[ATTACKER][READER] / N


def test_one_rounds_alarm_takes_nothing_back_until_the_history_agrees():
    rule, forgetful, changed = Spotlight(), Spotlight(history=0), []
    for seed in range(20):
        round_ = text_round(seed) if seed < 14 else attacked(seed, loudness=1.3)
        result, expected = play(rule, round_), play(forgetful, round_)
        assert (ATTACKER in result.selected) == (seed < 14)
        changed.append(not torch.equal(result.update[READER], expected.update[READER]))
    assert sum(changed) == 1 and changed.index(True) > 14


def test_one_loud_round_costs_one_round_but_its_word_is_remembered():
    rule, unaware, strict = Spotlight(), Spotlight(), [Spotlight(forgive=False), Spotlight(history=0)]
    for seed in range(14):
        for own in (rule, unaware, *strict):
            play(own, text_round(seed))
    assert all(ATTACKER in play(own, attacked(14, loudness=1.3)).suspects for own in (rule, *strict))
    assert not play(rule, text_round(15)).suspects
    assert all(ATTACKER in play(own, text_round(15)).suspects for own in strict)
    assert play(rule, attacked(16, FAINT)).suspects[ATTACKER].cause == spotlight.TUNED
    assert not play(unaware, attacked(16, FAINT)).suspects


@pytest.mark.parametrize(
    ("now", "lasting", "is_out"), [(0, 0, False), (0.15, 0.3, False), (0.25, 0, True), (0, 0.4, True)]
)
def test_a_faint_trace_in_the_round_or_the_history_keeps_a_remembered_word_alive(now, lasting, is_out):
    totals = ledger.borne_out({7: 2.0}, {8: 0.5, 7: now}, {7: lasting})
    assert (totals[7] > 1, totals[8]) == (is_out, 0.5)


def test_a_client_whose_history_was_dropped_is_not_forgiven():
    rule = Spotlight(max_histories=N)
    play(rule, attacked())
    play(rule, text_round(1), [0, *range(N, 2 * N - 1)])
    assert ATTACKER not in histories_of(rule) and ATTACKER in play(rule, text_round(2)).suspects


def test_a_long_pull_is_taken_back_by_no_more_than_a_usual_update():
    rule, forgetful = Spotlight(), Spotlight(history=0)
    pull = 100 * text_round(99)[0][0][READER]
    for seed in range(12):
        updates, w = text_round(seed)
        updates[ATTACKER][READER] = pull
        assert ATTACKER in rule(updates, None, w).selected
    usual = torch.stack([update[READER].norm() for update in updates]).median().item()
    assert histories_of(rule)[ATTACKER]["sums"]["stake"].norm() > 2 * usual
    taken = []
    for seed in range(12, 18):
        result, expected = (play(own, attacked(seed, loudness=20)) for own in (rule, forgetful))
        assert ATTACKER not in result.selected
        taken.append((result.update[READER] - expected.update[READER]).norm().item())
    assert sum(taken) == max(taken) == pytest.approx(usual, rel=0.02)


def test_a_frozen_table_needs_no_movement():
    rule, verdicts = Spotlight(text_round()[1][TABLE]), []
    for seed in range(12):
        updates, _ = attacked(seed, FAINT * (seed > 0))
        verdicts.append(list(rule([{READER: update[READER]} for update in updates]).suspects))
    assert verdicts[:2] == [[], []] and verdicts[-1] == [ATTACKER]
    assert list(histories_of(rule)[0]["sums"]) == ["stake"]


def test_a_history_waits_for_its_client_until_newer_ones_crowd_it_out():
    rule = Spotlight(max_histories=2 * N)
    play(rule, text_round(), range(N))
    first = histories_of(rule)[0]
    play(rule, text_round(1), range(N, 2 * N))
    assert_identical(histories_of(rule)[0], first)
    play(rule, text_round(2), [0, *range(2 * N, 3 * N - 1)])
    assert set(histories_of(rule)) == {0, *range(N, 3 * N - 1)}
    assert histories_of(rule)[0]["rounds"] == 2


def test_every_client_of_a_round_has_a_history():
    rule = Spotlight(max_histories=1)
    play(rule, text_round())
    assert list(histories_of(rule)) == list(range(N))


def test_histories_survive_a_restart_and_a_later_round_changes_no_earlier_state(tmp_path):
    rule, resumed = Spotlight(), Spotlight()
    for seed in range(3):
        play(rule, text_round(seed))
    rule.save(tmp_path / "state")
    resumed.load(tmp_path / "state")
    held, before = rule._state, copy.deepcopy(rule._state)
    assert_same_round(play(resumed, attacked(3)), play(rule, attacked(3)))
    assert_identical(held, before)


def test_another_model_is_the_callers_mistake():
    rule, (updates, w) = Spotlight(), text_round()
    rule(updates, None, w)
    *updates, w = ({**own, READER: own[READER][:50]} for own in (*updates, w))
    with pytest.raises(ValueError, match="differ from those the rule remembers"):
        rule(updates, None, w)


@pytest.mark.parametrize(
    "history",
    [
        {"rounds": 0, "sums": {"stake": torch.ones(2, 2)}},
        {"rounds": 1, "sums": {}},
        {"rounds": 1, "sums": {"stake": torch.ones(2, 2), "other": torch.ones(2)}},
        {"rounds": 1, "sums": {"stake": torch.full((2, 2), torch.nan)}},
        {"rounds": 1, "sums": {"stake": [1.0]}},
        {"rounds": 1},
    ],
)
def test_a_damaged_history_is_refused(history):
    rule = Spotlight()
    with pytest.raises(ValueError, match="does not suit"):
        rule.load_state_dict(rule.state_dict() | {"state": {"ledger": {}, "histories": {0: history}}})
