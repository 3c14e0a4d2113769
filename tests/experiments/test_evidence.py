"""Suspects and scores: from a rule to the record, the terminal and the report."""

import csv
import math
from dataclasses import dataclass

import pytest

import dimkrum
from dimkrum.rules import RULES, Suspect
from dimkrum.simulation import Record, run
from dimkrum.simulation.many_runs.grid import Selection, load_grid
from dimkrum.simulation.one_run.store import Store
from dimkrum.simulation.report import write_report
from tests.experiments.test_report import add_record, drawn  # noqa: F401


@pytest.fixture
def accusing(monkeypatch):
    """Dim-Krum, except that it accuses clients 0 and 4 in round 2 alone. Rows 2 to 6 hold cf to mb."""

    @dataclass(eq=False)
    class Accusing(dimkrum.DimKrum):
        def aggregate(self, cohort, round_):
            suspects = {
                0: Suspect("odd", 12.3456, ("embedding.weight",), (3, 2)),
                4: Suspect("loud", math.inf, ("a", "b", "c", "d"), (9, 8, 7, 6)),
            }
            return (
                super().aggregate(cohort, round_)._replace(suspects=suspects if round_.number == 2 else None)
            )

    monkeypatch.setitem(RULES, "dim-krum", Accusing)


def test_a_record_keeps_the_evidence_briefly(tiny, accusing, tmp_path):
    config = tiny(dataset="generated", rule="dim-krum", attack="neurotoxin", trigger="cf")
    record = run(config, device="cpu", results=tmp_path)
    assert Record.read(next(tmp_path.glob("*.json"))).rounds == record.rounds
    assert [result.suspects for result in record.rounds] == [
        None,
        {
            0: Suspect("odd", 12.3, ("embedding.weight",), (), ("mn", "cf")),
            4: Suspect("loud", 1e300, ("a", "b", "c"), (9, 8, 7)),
        },
    ]
    scores = record.rounds[1].scores
    assert len(scores) == 10 and all(0 < score == float(f"{score:.3g}") for score in scores)
    assert (record.trigger, record.trigger_words_named, record.false_alarms) == (["cf"], ["cf"], 1)


def test_other_rules_leave_no_evidence(tiny):
    record = run(tiny(dataset="generated", rule="krum"), device="cpu")
    assert "scores" not in record.to_json() and "suspects" not in record.to_json()
    assert record.false_alarms is None and record.trigger_words_named is None


def test_run_shows_the_suspects(cli, accusing):
    out = cli("run", "--dataset", "generated", "--scale", "tiny", "--set", "trigger=cf").out
    assert out.count("suspect 0*: odd (12.3x the alarm level); in 'embedding.weight'; words 'mn', 'cf'") == 1
    assert "1 of 18 honest updates suspected, trigger words named: cf" in out


def test_the_report_counts_alarms_and_named_triggers(write_grid, drawn, tmp_path):  # noqa: F811
    grid, store = load_grid(write_grid('rows = [{ label = "A" }]', seeds=4)), Store(tmp_path / "results")
    word, other = Suspect("odd", 2, words=("3d",)), Suspect("odd", 2, words=("dull",))
    for seed, suspects in enumerate([{0: word}, {0: other, 5: word}, None]):
        config = grid.configs()[0].with_seed(seed)
        add_record(store, config, 80, 100 if seed else 10, suspects=suspects, scores=[9, *[1] * 8, None])
    add_record(store, config.with_seed(3), 80, 10)  # as in a record of version 2
    page = write_report([grid], Selection(), Store(store.folder), tmp_path).read_text(encoding="utf-8")
    with (tmp_path / "grid.csv").open() as file:
        (row,) = csv.DictReader(file)
    names = ("backdoored_runs", "trigger_named_runs", "honest_in", "false_alarms")
    assert [row[name] for name in names] == ["2 of 4", "1 of 3", "16.67", f"{100 * 2 / 54:.2f}"]
    assert "| 16.7% | 3.7% | 1 of 3 |" in page and "(grid-evidence.png)" in page
    (axes,) = drawn["grid-evidence.png"].axes
    lines = {line.get_label(): list(line.get_ydata()) for line in axes.lines}
    assert lines.keys() == {"Honest", "Attacker", "Attacker, a suspect"} and lines["Attacker"] == [9, 9]
    assert axes.get_title().endswith("named: 3d")
