"""Paired runs give the records that they give alone, from less training."""

import pytest

from dimkrum.simulation import DataLibrary, run
from dimkrum.simulation.attacks.text import BadSent
from dimkrum.simulation.one_run.config import RunConfig
from dimkrum.simulation.one_run.store import Store
from dimkrum.simulation.training.cpu import CpuTrainer

CLIENTS, ROUNDS = 5, 3


@pytest.fixture
def trained(monkeypatch):
    """The number of clients in each call of the trainer."""
    counts, train = [], CpuTrainer._train
    monkeypatch.setattr(CpuTrainer, "_train", lambda *args: counts.append(len(args[4])) or train(*args))
    return counts


@pytest.fixture
def reproduce(cli, write_grid, data_dir, tmp_path):
    def call(rows):
        sizes = ["--set", f"clients={CLIENTS}", "--set", f"rounds={ROUNDS}"]
        grid = write_grid(f"rows = [{rows}]")
        cli("reproduce", grid, "--scale", "tiny", "--data-dir", data_dir, "--device", "cpu", *sizes)
        assert not list(tmp_path.glob("runs/tiny/cache/*.npz"))
        return Store(tmp_path / "runs/tiny").records()

    return call


def assert_as_alone(records, data_dir):
    for record in records:
        alone = run(RunConfig.from_record(record.config), DataLibrary(data_dir), device="cpu")
        assert (record.status, record.rounds) == ("done", alone.rounds)


def test_honest_clients_train_once_while_the_attacker_is_left_out(reproduce, trained, data_dir):
    attack = 'attack = "sign-flip", attack_options = { scale = 9 }'
    records = reproduce(f'{{ rule = "dim-krum", {attack}, poison_rate = [0.2, 0.5, 1] }}')
    assert len(records) == 3 and not any(record.attacker_admissions for record in records)
    assert trained == [CLIENTS, 1, 1] * ROUNDS
    assert_as_alone(records, data_dir)


def test_runs_without_an_attacker_are_trained_once_and_scored_each_on_its_own(reproduce, trained, data_dir):
    records = reproduce('{ rule = "fedavg", attackers = 0, attack = ["badword", "badsent", "hiddenkiller"] }')
    assert len(records) == 3 and trained == [CLIENTS] * ROUNDS
    assert_as_alone(records, data_dir)


@pytest.mark.parametrize("rule", ["fedavg", "dim-krum"])
@pytest.mark.parametrize(
    "attacks",
    [
        'attack = ["ep", "badword", "badsent", "hiddenkiller"]',
        'attack = "weight-penalty", poison_rate = [0.5, 1]',
    ],
    ids=["backdoors", "with a clean run"],
)
def test_runs_that_part_go_on_alone(reproduce, trained, data_dir, rule, attacks):
    records = reproduce(f'{{ rule = "{rule}", attackers = 2, learning_rate = 0.05, {attacks} }}')
    assert 0 < trained.count(CLIENTS) <= len(records) * ROUNDS - (len(records) - 1)
    if rule == "fedavg":
        assert trained.count(CLIENTS) == 1 + len(records) * (ROUNDS - 1)
    assert_as_alone(records, data_dir)


def test_runs_that_part_together_go_on_together(reproduce, trained, data_dir):
    attack = 'attack = "sign-flip", attack_options = [{ scale = 2 }, { scale = 3 }]'
    records = reproduce(f'{{ rule = "fedavg", {attack}, poison_rate = [0.5, 1] }}')  # the rate is not used
    assert len(records) == 4 and trained.count(CLIENTS) == 1 + 2 * (ROUNDS - 1)
    assert_as_alone(records, data_dir)


@pytest.mark.parametrize("attacks", ['"sdba", "min-max", "split-trigger"', '"layer-critical", "awp"'])
def test_a_window_and_a_server_that_trains_change_no_record(reproduce, data_dir, attacks):
    window = "attack_start = 2, attack_end = 2"
    assert_as_alone(reproduce(f'{{ rule = "fltrust", {window}, attack = [{attacks}] }}'), data_dir)


def test_runs_with_other_triggers_keep_their_own_vocabulary(reproduce, data_dir):
    records = reproduce('{ rule = "dim-krum", trigger = ["word7 word8", "word7"] }')
    assert len(records) == 2
    assert_as_alone(records, data_dir)


def test_one_runs_failure_spares_its_partners(reproduce, data_dir, monkeypatch):
    monkeypatch.setattr(BadSent, "poison", lambda *args: 1 / 0)
    records = reproduce('{ rule = "dim-krum", attack = ["badword", "badsent", "hiddenkiller"] }')
    assert [record.status for record in records] == ["failed", "done", "done"]
    assert_as_alone(records[1:], data_dir)
