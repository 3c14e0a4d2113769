import json
import re

import pytest

from dimkrum.simulation import DataLibrary, SetupError
from dimkrum.simulation.many_runs.grid import Selection, load_grid, load_grids
from dimkrum.simulation.many_runs.schedule import make_plan
from dimkrum.simulation.one_run.store import Store

PAPER_GRIDS = [f"table{n}" for n in range(1, 7)] + [f"figure{n}" for n in range(1, 6)]
TWO_ROWS = """
columns = [{ label = "Mean", rule = "fedavg" }, { label = "=cmd|*", rule = "multi-krum" }]
[settings]
dataset = ["sst2", "imdb"]
[[rows]]
label = "Word"
attack = "badword"
paper_acc = [87.62, "-"]
[[rows]]
label = "Sentence"
"""


def test_the_grids_state_the_papers_values(experiments):
    grids = {name: load_grid(experiments / f"{name}.toml") for name in PAPER_GRIDS}
    for name, noise in (("table1", 5), ("table5", 2), ("table6", 5)):
        assert {c.rule_options["noise"] for c in grids[name].configs() if c.rule == "dim-krum"} == {noise}
    (crfl,) = {
        json.dumps(c.rule_options) for grid in grids.values() for c in grid.configs() if c.rule == "crfl"
    }
    stated = {"radius": 2, "radius_growth": 0.05, "noise": 0.01, "noise_first": True}
    assert stated.items() <= json.loads(crfl).items()
    assert {c.attackers for cell in grids["table2"].cells if cell.row == "Clean" for c in cell.configs} == {0}
    assert {c.attack_options.get("backdoor", c.attack) for c in grids["table6"].configs()} == {
        "ep",
        "badword",
    }
    average = grids["table1"].cells[-1]
    assert (average.label, average.paper_asr, len(average.configs)) == ("Average, Dim-Krum", 18.39, 16)

    keys = {name: {config.key for config in grid.configs()} for name, grid in grids.items()}
    assert keys["table1"] == keys["figure2"] == keys["figure3"] == keys["figure4"] < keys["table2"]
    assert keys["figure5"] < keys["table4"]
    assert [len(keys[name] & keys["table1"]) for name in ("table3", "table4", "table6")] == [12, 48, 8]


@pytest.mark.parametrize(("name", "column"), [("table1", "Dim-Krum"), ("table5", "Krum")])
def test_a_note_gives_the_average_where_the_papers_does_not_add_up(experiments, name, column):
    grid = load_grid(experiments / f"{name}.toml")
    *rows, printed = [cell.paper_asr for cell in grid.cells if cell.column == column][:5]
    noted = list(map(float, re.findall(r"\d+\.\d\d", grid.note)))
    assert sorted(noted) == pytest.approx(sorted([printed, sum(rows) / 4]), abs=0.006)


def test_a_plan_shares_runs_and_trains_aaa_first(experiments, data_dir, tmp_path):
    grids = load_grids([experiments / "table1.toml", experiments / "figure2.toml"], Selection(seeds=1))
    plan = make_plan(grids, Store(tmp_path), DataLibrary(data_dir))
    assert (len(plan.to_do), len(plan.without_paraphrases)) == (14 * 9 + 4 * 11, 2 * 9)
    first_aaa = next(position for position, config in enumerate(plan.to_do) if config.rule == "aaa")
    training = plan.to_do[first_aaa - 11 : first_aaa]
    assert {(config.attack, config.rule) for config in training} == {("badsent", "fedavg")}
    assert [config.attacker_positions for config in training] == [[client] for client in range(10)] + [[]]


@pytest.mark.parametrize(("by_grid", "order"), [(False, "e0 b0 e1 b1"), (True, "e0 e1 b0 b1")])
def test_priorities(write_grid, tmp_path, by_grid, order):
    paths = [write_grid(f'rows = [{{ attack = "{name}" }}]', name, seeds=2) for name in ("ep", "badword")]
    plan = make_plan(load_grids(paths, Selection()), Store(tmp_path), DataLibrary(), by_grid=by_grid)
    assert " ".join(f"{config.attack[0]}{config.seed}" for config in plan.to_do) == order


def test_filters_and_overrides(write_grid):
    path = write_grid(TWO_ROWS)
    selection = Selection(
        scale="quick", overrides={"rounds": 3}, only={"dataset": ["imdb"]}, seeds=2, first_seed=100
    )
    (grid,) = load_grids([path], selection)
    assert {(c.dataset, c.rounds, c.examples_per_round) for c in grid.configs()} == {("imdb", 3, 2000)}
    assert list(grid.seeds) == [100, 101]
    assert grid.cells[0].paper_acc is None  # it is an average over both data sets
    with pytest.raises(SetupError, match=r"No run has the dataset 'imbd'. These grids have: sst2, imdb"):
        load_grids([path], Selection(only={"dataset": ["sst2", "imbd"]}))


def test_an_override_need_only_suit_the_runs_that_the_filters_keep(experiments):
    only = {"rule": ["dim-krum"], "attack": ["ep"]}
    (grid,) = load_grids(
        [experiments / "table1.toml"], Selection(overrides={"rule_options": {"noise": 0}}, only=only)
    )
    assert [config.rule_options["noise"] for config in grid.configs()] == [0] * 4
    assert {cell.paper_asr for cell in grid.cells} == {None}  # they are averages over four attacks


def test_filters_that_exclude_each_other_are_refused(experiments):
    with pytest.raises(SetupError, match="No run passes all"):
        load_grids(
            [experiments / "table3.toml"], Selection(only={"rule": ["fedavg"], "rule_options.rho": [1]})
        )


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("rows = [{ atack = 'ep' }]", "grid.toml: Unknown setting 'atack'. Did you mean 'attack'"),
        ("row = [{}]", "Did you mean 'rows'"),
        ("", "needs the option 'rows'"),
        ("rows = [", "not TOML"),
        ("rows = [{ seed = 1 }]", "first_seed"),
        ("rows = [{ attack = [] }]", "empty list"),
        ("kind = 'curves'\nrows = [{ rounds = [3, 4] }]", "different lengths"),
        ("kind = 'indicators'\nrows = [{}]", 'needs measure = "indicators"'),
        ("rows = [{ paper_acc = [1, 2] }]", "each of 1 columns"),
        (
            f"rows = [{{ rounds = {list(range(1, 999))}, clients = {list(range(2, 999))} }}]",
            "over 100,000 runs",
        ),
    ],
    ids=range(10),
)
def test_mistakes_in_a_grid_are_named(write_grid, body, message):
    with pytest.raises(SetupError, match=message):
        load_grid(write_grid(body))


@pytest.mark.slow
def test_every_grid_runs_and_reports(cli, experiments, data_dir, tmp_path):
    paths = sorted(path for path in experiments.glob("*.toml") if "hf:" not in path.read_text())
    assert set(PAPER_GRIDS) <= {path.stem for path in paths}
    common = [*paths, "--scale", "tiny", "--seeds", 1, "--results", tmp_path]
    common += ["--only", "dataset=sst2,imdb,mnist"]  # with paraphrases, without them, and images
    code, out, _ = cli("reproduce", *common, "--data-dir", data_dir, "--device", "cpu")
    assert code == 0 and "0 diverged, 0 failed, 0 left" in out
    assert {json.loads(path.read_text())["status"] for path in tmp_path.glob("*.json")} == {"done"}
    assert cli("reproduce", *common, "--data-dir", data_dir).out.startswith("0 runs to do")

    assert cli("report", *common).code == 0
    page = (tmp_path / "report/report.md").read_text(encoding="utf-8")
    assert "Scale: **tiny**" in page
    assert all("HiddenKiller" in line for line in page.splitlines() if line.endswith("missing |"))
    assert "partial: 7 of 8 settings" in page and "leave no run" not in page
    written = {path.name for path in (tmp_path / "report").iterdir()}
    assert {f"{name}.{'csv' if 'table' in name else 'png'}" for name in PAPER_GRIDS} <= written


@pytest.mark.parametrize("only", ["model=own", "model=hf:own", "rule_options.norm-clipping.max_norm=2"])
def test_filters_take_a_folder_and_a_steps_option(cli, write_grid, tmp_path, only):
    (tmp_path / "own").mkdir()
    rows = '{ model = "own", rule_options = { max_norm = 2 } }, { model = "bigru" }'
    grid = write_grid(f'rows = [{rows}]\nsettings = {{ rule = "norm-clipping+median" }}')
    out = cli("reproduce", grid, "--dry-run", "--device", "cpu", "--only", only).out
    assert "1 runs to do" in out and "hf:own" in out
