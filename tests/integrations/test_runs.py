"""Whole runs: how they end, and what they hold on to."""

import gc
import tracemalloc
import weakref

import numpy as np
import pytest

import dimkrum
from dimkrum.integrations.rounds import MAX_REPORTS, Inbox, Rounds
from tests.integrations.models import assert_same
from tests.integrations.servers import under

START = {"w": np.zeros(200, "f4"), "steps": np.zeros(1, "i8")}
NOISY = {
    "dim-krum": lambda: dimkrum.DimKrum(seed=0),
    "composed": lambda: dimkrum.Compose(dimkrum.NormClipping(), dimkrum.DimKrum(), seed=0),
    "crfl": lambda: dimkrum.CRFL(seed=0),
}


def honest(client, round_, weights):
    return weights | {"w": weights["w"] + np.random.default_rng([client, round_]).standard_normal(200, "f4")}


def failing_after(last_good, fault=lambda client, weights: weights | {"w": weights["w"] * np.nan}):
    return lambda client, round_, weights: (
        honest(client, round_, weights) if round_ <= last_good else fault(client, weights)
    )


def first_crashes(client, weights):
    return weights | {"w": weights["w"] + 1} if client else None


@under()
def test_a_run_in_which_no_round_succeeded_raises(serve):
    with pytest.raises(dimkrum.TooFewClientsError, match=r"no round succeeded.*not finite") as caught:
        serve(dimkrum.Median(), START, failing_after(0))
    assert len(caught.value.rejected) == 5


@under()
def test_a_failed_round_keeps_the_weights(serve):
    run = serve(dimkrum.Median(), START, failing_after(1), rounds=3)
    assert_same(run.weights, serve(dimkrum.Median(), START, honest, rounds=1).weights)
    assert "needs at least 1" in run.reports[3].failure


@under()
@pytest.mark.parametrize("rule", NOISY)
def test_the_final_model_has_no_noise_if_the_last_rounds_fail(serve, rule):
    run, expected = (
        serve(NOISY[rule](), START, failing_after(2), rounds=4),
        serve(NOISY[rule](), START, honest),
    )
    assert run.reports[4].failure
    np.testing.assert_allclose(run.weights["w"], expected.weights["w"], atol=1e-5)
    assert [array.dtype for array in run.weights.values()] == [np.float32, np.int64]


@under("flower", "legacy")
@pytest.mark.parametrize("private", ["ServerSide", "ClientSide"])
class TestUnderAPrivacyWrapper:
    start = {"w": START["w"]}  # noqa: RUF012

    @pytest.mark.parametrize("rounds", [2, 4], ids=["all rounds good", "the wrapper skips the last two"])
    def test_the_final_model_has_no_noise(self, serve, private, rounds):
        train = failing_after(2, first_crashes)
        run = serve(NOISY["dim-krum"](), self.start, train, rounds=rounds, private=private)
        expected = serve(NOISY["dim-krum"](), self.start, honest)
        np.testing.assert_allclose(run.weights["w"], expected.weights["w"], atol=1e-4)
        assert [bool(report.failure) for report in run.reports.values()] == [False, False, True, True][
            :rounds
        ]

    def test_a_run_whose_rounds_were_all_skipped_raises(self, serve, private):
        with pytest.raises(dimkrum.TooFewClientsError, match="never reached the rule"):
            serve(dimkrum.Median(), self.start, failing_after(0, first_crashes), private=private)


@under()
@pytest.mark.parametrize(("max_reports", "kept"), [(2, [3, 4]), (None, [1, 2, 3, 4])])
def test_reports_hold_the_latest_rounds(serve, max_reports, kept):
    assert list(serve(dimkrum.Median(), START, honest, rounds=4, max_reports=max_reports).reports) == kept


def make_rounds(rule, max_reports=MAX_REPORTS, keeps_replies=True):
    return Rounds(rule, lambda *entry: None, None, (), (), None, max_reports, keeps_replies)


@pytest.mark.parametrize("name", sorted(set(dimkrum.rules.RULES) - {"aaa", "fltrust", "spotlight"}))
def test_every_rule_with_noise_is_known_to_have_it(name):
    updates = [honest(client, 1, START) for client in range(7)]
    first, last = (dimkrum.make_rule(name)(updates, None, START, "weights", final) for final in (False, True))
    assert make_rounds(dimkrum.make_rule(name)).adds_noise == (first.update["w"] != last.update["w"]).any()


def play(rounds, number):
    """A round of ids that were never seen, one of them rejected. Returns a reference to a reply."""
    inbox = Inbox()
    for client in range(5):
        inbox.add(5 * number + client, honest(client, number, START), 1)
    inbox.reject(5 * number, "crashed")
    assert rounds.play(number, inbox, START, "weights", final=False)
    return weakref.ref(inbox.updates[5 * number + 1]["w"])


@pytest.mark.parametrize(
    ("rule", "keeps_replies", "held"),
    [(dimkrum.Median, True, 0), (dimkrum.DimKrum, True, 1), (dimkrum.DimKrum, False, 0)],
)
def test_at_most_one_round_of_replies_is_held(rule, keeps_replies, held):
    rounds = make_rounds(rule(), keeps_replies=keeps_replies)
    replies = [play(rounds, number) for number in range(4)]
    gc.collect()
    assert sum(reply() is not None for reply in replies) == held


def test_memory_is_flat_while_ids_churn():
    rounds, used = make_rounds(dimkrum.MultiKrum(), max_reports=20), []
    tracemalloc.start()
    try:
        for number in range(301):
            play(rounds, number)
            if number in (100, 300):
                gc.collect()
                used.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert used[1] - used[0] < 30_000  # a report for each round would take five times that
