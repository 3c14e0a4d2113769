"""Whom Spotlight leaves out, what it names, what it remembers, and what it makes of the rest."""

import pytest
import torch

from dimkrum import Spotlight
from dimkrum.rules import spotlight
from dimkrum.rules.spotlight import ledger
from tests.rules.cases import DEVICES, assert_same_round
from tests.rules.text_cases import (
    ATTACKER,
    FAINT,
    READER,
    TABLE,
    TRIGGER,
    VOCABULARY,
    N,
    attacked,
    plant,
    play,
    text_round,
)

HONEST = [client for client in range(N) if client != ATTACKER]


def test_an_honest_round_admits_everyone_and_leaves_no_record():
    rule = Spotlight()
    for seed in range(5):
        result = play(rule, text_round(seed))
        assert (result.selected, result.suspects) == (list(range(N)), {})
    assert rule.state_dict()["state"]["ledger"] == {}


@pytest.mark.parametrize("device", DEVICES)
def test_the_attacker_is_left_out_and_its_word_is_named(device):
    result = play(Spotlight(words=VOCABULARY), attacked(device=device))
    ((client, why),) = result.suspects.items()
    assert (result.selected, client) == (HONEST, ATTACKER)
    assert (why.cause, why.tensors, why.rows, why.words) == (
        spotlight.TUNED,
        (READER,),
        (TRIGGER,),
        ("word377",),
    )
    assert why.strength == result.scores[ATTACKER] > 1


def test_a_spare_row_of_the_table_is_named_by_its_number():
    assert play(Spotlight(words=VOCABULARY[:50]), attacked()).suspects[ATTACKER].words == ("<row 377>",)


def test_a_higher_threshold_admits_it():
    score = play(Spotlight(), attacked()).scores[ATTACKER]
    assert play(Spotlight(threshold=score), attacked()).selected == list(range(N))
    assert play(Spotlight(threshold=score / 2), attacked()).suspects[ATTACKER].strength == 2


def test_a_frozen_row_does_not_hide_a_trigger():
    updates, w = text_round()
    plant(updates[ATTACKER], w, TRIGGER, movement=0)
    assert play(Spotlight(), (updates, w)).suspects[ATTACKER].rows == (TRIGGER,)


def test_a_row_that_moves_alone_is_named():
    updates, w = text_round()
    plant(updates[ATTACKER], w, TRIGGER, loudness=0, movement=80)
    why = play(Spotlight(), (updates, w)).suspects[ATTACKER]
    assert (why.cause, why.tensors, why.rows) == (spotlight.MOVED, (TABLE,), (TRIGGER,))


def test_rare_decoys_do_not_hide_a_trigger():
    updates, w = attacked()
    decoys = range(400, 435)
    for row in decoys:
        plant(updates[ATTACKER], w, row, loudness=4, movement=4)
    result = play(Spotlight(), (updates, w))
    assert result.selected == HONEST
    assert set(result.suspects[ATTACKER].rows) <= {TRIGGER, *decoys}


def test_a_loud_colluder_exposes_a_quiet_one():
    for loud_word, expected in ((TRIGGER, [0, ATTACKER]), (TRIGGER + 1, [ATTACKER])):
        updates, w = text_round()
        plant(updates[ATTACKER], w, loud_word)
        plant(updates[0], w, TRIGGER, FAINT)
        assert list(play(Spotlight(), (updates, w)).suspects) == expected


def test_a_majority_is_always_averaged():
    updates, w = text_round()
    for client in range(N):
        plant(updates[client], w, TRIGGER + client, 1 + client)
    result = play(Spotlight(threshold=1e-3), (updates, w))
    assert len(result.suspects) == N
    assert result.selected == sorted(sorted(result.scores, key=result.scores.get)[:5])


def test_an_attacker_that_fades_stays_out_and_one_that_stops_is_forgiven():
    rule, fresh = Spotlight(), Spotlight(history=0)
    play(rule, attacked(loudness=2))
    for seed in range(1, 10):
        assert ATTACKER in play(rule, attacked(seed, loudness=FAINT)).suspects
        assert ATTACKER not in play(fresh, attacked(seed, loudness=FAINT)).suspects
    verdicts = [ATTACKER in play(rule, text_round(seed % 5)).selected for seed in range(40)]
    assert (verdicts[0], verdicts[-1], rule.state_dict()["state"]["ledger"]) == (False, True, {})


def test_the_first_rounds_are_stricter():
    rule = Spotlight(history=0)
    first, second, third = (play(rule, text_round()).scores[0] for _ in range(3))
    assert [first / 1.3, second / 1.15] == pytest.approx([third / 1.075] * 2)


def test_under_sampling_a_record_waits_for_its_client_and_newcomers_inherit_nothing():
    rule, clean = Spotlight(), Spotlight()
    play(rule, attacked())
    play(clean, text_round())
    for number in range(1, 4):
        newcomers = range(number * N, number * N + N)
        assert_same_round(
            play(rule, text_round(number), newcomers), play(clean, text_round(number), newcomers)
        )
    assert list(play(rule, text_round(9), range(N)).suspects) == [ATTACKER]


def test_staying_away_is_no_better_than_a_blameless_update_and_records_end():
    away = present = {0: {TRIGGER: ledger.MOST_CARRIED}}
    for _ in range(400):
        away = ledger.carry(away, {}, 1.0)
        present = ledger.carry(present, ledger.weigh(present, {0: {1: 0.0}}, 1.0), 1.0)
        assert away.get(0, {}).get(TRIGGER, 0) >= present.get(0, {}).get(TRIGGER, 0)
    assert away == {}


def test_a_record_survives_a_restart(tmp_path):
    rule, resumed = Spotlight(), Spotlight()
    play(rule, attacked())
    rule.save(tmp_path / "state")
    resumed.load(tmp_path / "state")
    result = play(resumed, text_round(1))
    assert result.selected == HONEST
    assert_same_round(result, play(rule, text_round(1)))


@pytest.mark.parametrize("device", DEVICES)
def test_the_update_is_the_mean_within_its_bounds(device):
    updates, w = attacked(dtype=torch.float64, device=device)
    updates[0]["head.weight"] *= -50
    for client, update in enumerate(updates):
        update[TABLE][TRIGGER] *= client in (0, ATTACKER)
    result = play(Spotlight(), (updates, w))
    assert result.selected == HONEST
    assert not result.update[TABLE][TRIGGER].any()  # the attacker does not vouch for the one client left
    for key, actual in result.update.items():
        stacked = torch.stack([update[key] for update in updates])
        if key == TABLE:
            norms = stacked.norm(dim=2, keepdim=True)
            bounds = norms[HONEST].sort(0).values[-2]
        else:
            norms = torch.linalg.vector_norm(stacked, dim=tuple(range(1, stacked.ndim)), keepdim=True)
            bounds = 3 * norms.median()
        expected = (stacked * (bounds / norms).nan_to_num(1).clamp(max=1))[HONEST].mean(0)
        torch.testing.assert_close(actual, expected)
