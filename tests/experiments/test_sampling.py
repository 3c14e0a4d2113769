"""Rounds in which only some clients take part, and attacks that start late or end early."""

from collections import Counter

import pytest
import torch

from dimkrum import FedAvg
from dimkrum.rules import RULES
from dimkrum.simulation import DataLibrary, Record, RoundResult, RunConfig, SetupError, run
from dimkrum.simulation.attacks import ATTACKS
from dimkrum.simulation.one_run.federation import Federation
from dimkrum.simulation.one_run.roster import Roster
from dimkrum.simulation.one_run.scales import make_config

SAMPLED = {"clients": 40, "clients_per_round": 10}
ALWAYS = {**SAMPLED, "attackers_take_part": "always"}


@pytest.fixture
def start(data_dir, tiny):
    library = DataLibrary(data_dir)

    def start(**settings):
        config = tiny(**settings)
        return Federation(config, library.load(config), FedAvg(), torch.device("cpu"))

    return start


def sent(federation, number=1):
    federation.play_round(number)
    return federation._updates.clone()


def test_every_client_is_as_likely_to_be_drawn():
    roster = Roster(RunConfig(**SAMPLED), False)
    rounds = [roster.draw(number) for number in range(1, 2001)]
    assert all(clients == sorted(set(clients)) and len(clients) == 10 for clients, _ in rounds)
    counts = Counter(client for clients, _ in rounds for client in clients)
    assert len(counts) == 40 and all(420 < count < 580 for count in counts.values())
    assert all([clients[row] for row in rows] == [0] * (0 in clients) for clients, rows in rounds)


def test_attackers_who_always_take_part_do_so_only_while_they_attack():
    window = {"attack_start": 5, "attack_end": 20, "attacker_ids": (7, 30)}
    always, by_chance = (Roster(RunConfig(**settings, **window), False) for settings in (ALWAYS, SAMPLED))
    for number in range(1, 31):
        (clients, rows), (drawn, _) = always.draw(number), by_chance.draw(number)
        if 5 <= number <= 20:
            assert [clients[row] for row in rows] == [7, 30] and set(clients) <= {7, 30, *drawn}
        else:
            assert (clients, rows) == (drawn, [])


def test_a_sampled_client_trains_as_it_would_among_all(start):
    same = {"clients": 40, "attackers": 0, "model_options": {"dropout": 0.0}}
    few = start(clients_per_round=10, **same)
    clients = few.play_round(1).sampled
    assert torch.equal(few._updates, sent(start(**same))[clients])


@pytest.mark.parametrize("attack", sorted(set(ATTACKS) - {"none", "badnets", "directional"}))
@pytest.mark.parametrize("keeps_state", [False, True])
def test_an_attack_changes_the_rows_of_the_attackers(start, attack, keeps_state):
    settings = {
        **ALWAYS,
        "attacker_ids": (17, 38),
        "examples_per_round": 40,
        "keep_optimizer_state": keeps_state,
    }
    clean, attacked = (
        start(attack="sign-flip", attack_options={"scale": -1}, **settings),
        start(attack=attack, **settings),
    )
    clients = attacked.play_round(1).sampled
    changed = (attacked._updates != sent(clean)).any(dim=1)
    assert [clients[row] for row in changed.nonzero().flatten()] == [17, 38]


@pytest.mark.parametrize("attack", ["badsent", "awp", "ipm"])
def test_attackers_are_honest_outside_the_window(start, attack):
    for number, attacks in ((1, False), (2, True), (3, True), (4, False)):
        clean = sent(start(attack="none"), number)
        assert torch.equal(sent(start(attack=attack, attack_start=2, attack_end=3), number), clean) != attacks


def test_a_late_attacker_knows_what_it_would_have_sent(start):
    same = {"model_options": {"dropout": 0.0}}  # a clean run draws its own masks
    honest = start(attack="none", **same)
    late = start(attack="awp", attack_options={"epsilon": 0}, attack_start=3, rounds=3, **same)
    for number in (1, 2, 3):
        torch.testing.assert_close(sent(late, number), sent(honest, number), rtol=0, atol=1e-6)


def test_a_round_of_attackers_alone_goes_on(start):
    federation = start(attack="min-max", clients=10, clients_per_round=2, attackers=9)
    rounds = [federation.play_round(number) for number in range(1, 5)]
    assert any(9 not in result.sampled for result in rounds) and not any(result.rejected for result in rounds)


def test_memory_follows_the_round_unless_state_is_kept(start):
    sizes = {"clients": 200, "clients_per_round": 4}
    assert start(**sizes).trainer.moments.shape[1] == 4
    kept = start(**sizes, keep_optimizer_state=True)
    clients = kept.play_round(1).sampled
    assert kept.trainer.step_counts.nonzero().flatten().tolist() == clients


@pytest.mark.parametrize("rule", RULES)
def test_every_rule_is_told_who_takes_part(data_dir, tiny, rule):
    record = run(tiny(rule=rule, **SAMPLED), DataLibrary(data_dir), device="cpu")
    assert record.status == "done" and any(result.admitted for result in record.rounds)
    assert all(set(result.admitted) <= set(result.sampled) for result in record.rounds)
    assert Record.from_json(record.to_json()).rounds == record.rounds


def record_of(rounds, **config):
    results = [
        RoundResult(acc=80, asr=asr, floor=10, sampled=who, admitted=used) for asr, who, used in rounds
    ]
    return Record(config={"clients": 9, **config}, data={}, attackers=[0], environment={}, rounds=results)


def test_admission_counts_among_those_sampled():
    rounds = [(10, [0, 1, 2], [0, 1]), (10, [0, 3, 4], [0, 3]), (10, [1, 2, 3], [1]), (10, [0, 5, 6], [5])]
    record = record_of(rounds, attack_start=2)
    assert (record.attacker_admissions, len(record.attacked_rounds)) == (1, 2)
    assert (record.honest_admissions, record.honest_updates) == (4, 9)
    assert record.shut_out == [2, 3, 6]


@pytest.mark.parametrize(
    ("asrs", "lifespan", "outlasts"),
    [
        ([99, 90, 60, 50, 70], 2, False),
        ([99, 20], 0, False),
        ([99, 90], 1, True),
        ([30, 90], None, None),
        ([99], None, None),
    ],
)
def test_lifespan(asrs, lifespan, outlasts):
    record = record_of([(asr, None, []) for asr in asrs], attack_end=1)
    assert (record.lifespan, record.outlasts_run) == (lifespan, outlasts)


def test_the_report_draws_sampled_runs_and_gives_the_lifespan(cli, write_grid, tmp_path):
    grid = write_grid("""
        rows = [{ rule = "fedavg" }, { rule = "spotlight" }]
        [settings]
        dataset = "generated"
        attack = "badsent"
        attackers = 2
        clients = 40
        clients_per_round = 5
        attackers_take_part = "always"
        attack_end = 27
    """)
    options = ("--scale", "quick", "--set", "examples_per_round=600", "--set", "test_size=100")
    assert "backdoor lasted" in cli("reproduce", grid, *options, "--device", "cpu").out
    assert cli("report", grid, *options).code == 0
    folder = tmp_path / "runs/quick/report"
    assert "| Lifespan | Outlasting |" in (folder / "report.md").read_text()
    assert (folder / "grid-evidence.png").exists()


def test_a_scale_keeps_the_window_in_its_place():
    config = make_config({"attack_start": 16, "attack_end": 24}, "quick")
    assert (config.rounds, config.attack_start, config.attack_end) == (10, 6, 8)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"clients_per_round": 11}, "clients_per_round must be from 1 to 10"),
        ({"attack_start": 5, "attack_end": 4}, "attack_end must be from 5"),
        ({"attack_start": 31}, "attack_start must be from 1 to 30"),
        ({**ALWAYS, "attackers": 10}, "Raise clients_per_round"),
        ({**SAMPLED, "rule": "bulyan", "rule_options": {"f": 2}}, "11 clients in a round, got 10"),
        ({**SAMPLED, "measure": "indicators"}, "in every round"),
    ],
)
def test_mistakes_are_named(settings, message):
    with pytest.raises(SetupError, match=message):
        RunConfig(**settings)
