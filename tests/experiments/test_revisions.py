"""Which stored records and checkpoints still count. Those in `stored/` have version 1."""

import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import pytest

import dimkrum
from dimkrum.rules import RULES
from dimkrum.simulation import DataLibrary, Record, RunConfig, run
from dimkrum.simulation.attacks import ATTACKS
from dimkrum.simulation.data.dataset import PREPARATION_REVISIONS
from dimkrum.simulation.one_run.store import Store

STORED = Path(__file__).with_name("stored")


def test_published_records_open_and_count_unless_their_algorithm_changed(experiments):
    folder = experiments / "results/paper"
    store, first = Store(folder), [r for r in map(Record.read, folder.glob("*.json")) if not r.revisions]
    counted = 0
    for record in first:
        config = RunConfig.from_record(record.config)
        unchanged = set(config.revisions.values()) == {1}
        assert (store.get(config) == record) == unchanged
        assert not (unchanged and config.attack == "hiddenkiller")
        counted += unchanged
    assert counted > 0


def test_a_first_record_of_crfl_counts_for_its_own_values_alone(tiny):
    store, values = Store(STORED), {"radius": 2, "noise": 0.01}
    counts = [
        store.is_finished(tiny(dataset="generated", rule="crfl", rule_options=options))
        for options in (values, values | {"noise_first": True}, {})
    ]
    assert counts == [True, False, False]


def test_a_first_checkpoint_is_resumed(tiny, tmp_path):
    (checkpoint,) = STORED.glob("*.npz")
    (tmp_path / "cache").mkdir()
    shutil.copy(checkpoint, tmp_path / "cache")
    config, played = tiny(dataset="generated", clients=3, model_options={"embedding_dim": 2}), []
    record = run(config, device="cpu", results=tmp_path, on_round=lambda _, r: played.append(len(r.rounds)))
    assert played == [2] and "corpus row order" in record.data["fingerprints"]


@pytest.mark.parametrize(
    ("revise", "redone"),
    [
        (lambda patch: patch.setattr(RULES["median"], "revision", 99, raising=False), 1),
        (lambda patch: patch.setattr(ATTACKS["badsent"], "revision", 99, raising=False), 2),
        (lambda patch: patch.setitem(PREPARATION_REVISIONS, "text", 99), 3),
    ],
    ids=["rule", "attack", "data"],
)
def test_a_revision_redoes_its_own_runs_and_deletes_nothing(
    cli, write_grid, data_dir, tmp_path, monkeypatch, revise, redone
):
    grid = write_grid("""rows = [
        { attack = "badsent", rule = "median" },
        { attack = "neurotoxin", attack_options = { backdoor = "badsent" } },
        { attack = "sign-flip" },
    ]""")
    command = ["reproduce", grid, "--scale", "tiny", "--data-dir", data_dir, "--results", tmp_path]
    assert cli(*command).code == 0
    before = {path: path.read_text() for path in tmp_path.glob("*.json")}
    revise(monkeypatch)
    out = cli(*command).out
    assert out.startswith(f"{redone} runs to do") and f"{redone} are done again" in out
    after = {path: path.read_text() for path in tmp_path.glob("*.json")}
    assert before.items() < after.items() and len(after) == 3 + redone
    assert cli(*command).out.startswith("0 runs to do")


def test_a_record_from_before_an_option_has_it_at_the_old_behaviour(tiny, data_dir, tmp_path, monkeypatch):
    @dataclass(eq=False)
    class LaterMedian(dimkrum.Median):
        added_options = {"clip": False}  # noqa: RUF012
        clip: bool = True

    before = tiny(rule="median")
    record, name = run(before, DataLibrary(data_dir), device="cpu", results=tmp_path), before.name
    monkeypatch.setitem(RULES, "median", LaterMedian)
    store, default = Store(tmp_path), replace(before)
    as_before = replace(before, rule_options={"clip": False})
    assert default.rule_options["clip"] and store.get(default) is None
    assert store.get(as_before).rounds == record.rounds and as_before.name == name
