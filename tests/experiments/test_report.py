import csv
from dataclasses import replace

import pytest
from matplotlib.figure import Figure

from dimkrum.simulation import Record, RoundResult, SetupError
from dimkrum.simulation.many_runs.grid import Selection, load_grid
from dimkrum.simulation.one_run.store import Store
from dimkrum.simulation.report import write_report
from tests.experiments.test_grids import TWO_ROWS


@pytest.fixture
def drawn(monkeypatch):
    """The figures that a report saves, by file name."""
    figures = {}
    monkeypatch.setattr(
        Figure, "savefig", lambda figure, path, **options: figures.update({path.name: figure})
    )
    return figures


def add_record(store, config, acc, asr, status="done", fingerprint="f00d", **more):
    data = {
        "source": "data folder",
        "chance": 67,
        "fingerprints": {"corpus": fingerprint},
        "train_rows": 9,
        "test_rows": 3,
    }
    rounds = [
        RoundResult(acc=acc, asr=asr, floor=10.0, admitted=admitted, **more) for admitted in ([1, 2], [0, 1])
    ]
    known = {"data": data, "attackers": [0], "environment": {"hardware": "abacus"}, "rounds": rounds}
    store.save(config, Record(status=status, config=config.describe(), trigger=["3d"], **known))


def test_the_report_averages_what_there_is_and_says_what_is_missing(write_grid, tmp_path):
    grid, store = load_grid(write_grid(TWO_ROWS, seeds=5)), Store(tmp_path / "results")
    sst2, imdb = grid.cells[0].configs
    for config, seed, acc, asr in ((sst2, 0, 80, 100), (sst2, 1, 84, 20), (imdb, 0, 90, 30)):
        add_record(store, config.with_seed(seed), acc, asr)
    add_record(store, imdb.with_seed(1), 50, 0, status="diverged")
    add_record(store, replace(imdb, rounds=2, seed=2), 0, 0)  # another scale
    add_record(store, grid.cells[1].configs[0], 70, 12)

    page = write_report([grid], Selection(), Store(store.folder), tmp_path / "out").read_text(
        encoding="utf-8"
    )
    lines = [[cell.strip() for cell in line.split(" | ")] for line in page.splitlines()]
    word, formula, missing = [line for line in lines if line[0] in ("| Word", "| Sentence")][:3]
    assert word[2:] == [
        "86.0 ± 2.8",
        "87.62",
        "45.0 ± 56.6",
        "10.0",
        "35.0",
        "1 of 3",
        "50%",
        "89%",
        "16.7%",
        "3",
        "1 diverged |",
    ]
    assert (formula[1], formula[-1]) == (r"=cmd\|\*", "partial: 1 of 2 settings; 1 at chance ACC |")
    assert missing[2:] == [""] * 9 + ["0", "missing |"]
    with (tmp_path / "out/grid.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert [rows[0][name] for name in ("acc", "paper_acc", "runs")] == ["86.00", "87.62", "3"]
    assert rows[1]["column"] == "'=cmd|*"
    assert (tmp_path / "out/grid-admitted.png").read_bytes().startswith(b"\x89PNG")

    add_record(store, sst2.with_seed(3), 80, 80, fingerprint="beef")
    with pytest.raises(SetupError, match="different sst2 data"):
        write_report([grid], Selection(), store, tmp_path / "out")


def test_a_picture_says_which_runs_it_shows(write_grid, drawn, tmp_path):
    selection, store = Selection(scale="tiny", only={"dataset": ["imdb"]}), Store(tmp_path / "results")
    paths = write_grid(TWO_ROWS, "table"), write_grid(f'kind = "curves"\n{TWO_ROWS}', "curves")
    grids = [load_grid(path, selection) for path in paths]
    add_record(store, grids[0].cells[0].configs[0], 80, 50)
    write_report(grids, selection, store, tmp_path)
    caveats = "\n(tiny scale; only dataset = imdb)"
    assert drawn["curves.png"].get_suptitle() == "A grid" + caveats
    assert drawn["table-admitted.png"].get_suptitle().endswith("in single runs of table" + caveats)


def test_a_rule_keeps_its_colour_between_figures(experiments, drawn, tmp_path):
    grids, store = [load_grid(experiments / f"figure{n}.toml") for n in (2, 5)], Store(tmp_path / "results")
    for grid in grids:
        add_record(store, next(c for c in grid.configs() if c.rule == "dim-krum"), 80, 50)
    write_report(grids, Selection(), store, tmp_path)
    (first,), (second,) = (figure.axes[0].lines for figure in drawn.values())
    assert (first.get_label(), first.get_color()) == ("Dim-Krum", second.get_color())


def test_an_indicator_that_cannot_be_drawn_is_named(write_grid, drawn, tmp_path):
    grid = load_grid(write_grid('kind = "indicators"\nrows = [{ label = "Text", measure = "indicators" }]'))
    measured = {"fractions": [0.01, 1], "dis_sum_ratio": [3, 1], "relative_strength": [None, 2]}
    store = Store(tmp_path / "results")
    add_record(store, grid.configs()[0], 80, 50, measured=measured)
    write_report([grid], Selection(), store, tmp_path)
    ratio, strength = (" ".join(axes.get_xlabel().split()) for axes in drawn["grid.png"].axes)
    assert drawn["grid.png"].axes[0].lines[0].get_label() == "Text (ASR 50), median round"
    assert "infinite" not in ratio and strength.endswith("round 1: infinite at 0.01")


def test_a_report_that_no_record_fits_says_so(cli, write_grid, tmp_path):
    path = write_grid(TWO_ROWS)
    add_record(Store(tmp_path), load_grid(path, Selection(overrides={"rounds": 2})).configs()[0], 80, 50)
    assert "Every cell is missing" in cli("report", path, "--results", tmp_path).out
    code, out, _ = cli("report", path, "--results", tmp_path, "--set", "rounds=2")
    assert code == 0 and "missing" not in out


def test_a_title_is_never_read_as_mathematics(write_grid, tmp_path):
    grid, store = load_grid(write_grid(f'kind = "curves"\n{TWO_ROWS}')), Store(tmp_path / "results")
    add_record(store, grid.configs()[0], 80, 50)
    write_report([replace(grid, title="Costs of $a_$ " * 12)], Selection(), store, tmp_path)
    assert (tmp_path / "grid.png").read_bytes().startswith(b"\x89PNG")


def test_no_evidence_is_drawn_where_buckets_hide_the_scores(cli, write_grid, tmp_path):
    row = '{ dataset = "generated", rule = "bucketing+dim-krum", rule_options = { memory = 0 } }'
    grid = write_grid(f"rows = [{row}]")
    cli("reproduce", grid, "--scale", "tiny", "--device", "cpu")
    assert cli("report", grid, "--scale", "tiny").code == 0
    assert [path.name for path in tmp_path.rglob("*.png")] == ["grid-admitted.png"]
