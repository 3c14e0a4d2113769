import multiprocessing
import socket
import subprocess
import sys
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from dimkrum.simulation import DataLibrary, run
from dimkrum.simulation.many_runs import schedule
from dimkrum.simulation.many_runs.pools import ProcessPool
from dimkrum.simulation.many_runs.schedule import Scheduler
from dimkrum.simulation.one_run import federation
from dimkrum.simulation.one_run.jobs import RunJob
from dimkrum.simulation.one_run.store import Store
from tests.offline import run_offline

THREE_RULES = 'rows = [{ rule = ["dim-krum", "fedavg", "median"], learning_rate = 0.05 }]'


@pytest.fixture
def arguments(write_grid, data_dir):
    return [
        "reproduce",
        write_grid(THREE_RULES),
        "--scale",
        "tiny",
        "--data-dir",
        data_dir,
        "--device",
        "cpu",
    ]


def outcomes(folder):
    """All that does not depend on the machine."""
    records = sorted(
        Store(folder).records(), key=lambda record: (record.config["rule"], record.config["seed"])
    )
    return [(r.status, r.config, r.data, r.attackers, r.rounds) for r in records]


def test_a_dry_run_lists_and_estimates_but_writes_nothing(cli, arguments, tmp_path):
    code, out, _ = cli(*arguments, "--dry-run", "--seeds", 2, "--only", "rule=fedavg,median")
    assert (
        code == 0 and out.count("sst2, textcnn, badsent") == 4 and "Roughly" in out and "4 runs to do" in out
    )
    assert not (tmp_path / "runs").exists()


def test_runs_are_told_apart_by_their_unusual_settings(cli, experiments, tmp_path):
    out = cli("reproduce", experiments / "table3.toml", "--dry-run", "--seeds", 1, "--results", tmp_path).out
    assert "imdb, textcnn, badsent, dim-krum, rho=1e-05, seed 0" in out
    assert "imdb, textcnn, badsent, dim-krum, seed 0" in out


def test_published_records_neither_count_as_a_users_nor_get_in_the_way(cli, arguments, tmp_path):
    published, report = tmp_path / "results/tiny", ["report", arguments[1], "--scale", "tiny"]
    assert cli(*arguments, "--results", published).code == 0
    code, _, err = cli(*report)
    assert code == 1 and f"pass --results {published}" in err
    assert cli(*arguments).out.startswith("3 runs to do")
    assert cli(*report).code == 0 and (tmp_path / "runs/tiny/report/report.md").exists()


def test_a_failed_run_is_recorded_and_tried_again(cli, arguments, tmp_path, monkeypatch):
    play_round = federation.Federation.play_round

    def failing(self, number, *rest):
        if self.config.rule == "fedavg":
            raise MemoryError("no room")
        return play_round(self, number, *rest)

    with monkeypatch.context() as patch:
        patch.setattr(federation.Federation, "play_round", failing)
        code, out, _ = cli(*arguments)
    assert code == 1 and "failed: MemoryError: no room" in out
    assert [outcome[0] for outcome in outcomes(tmp_path / "runs/tiny")] == ["done", "failed", "done"]
    code, out, _ = cli(*arguments)
    assert code == 0 and out.startswith("1 runs to do; 2 already")


@pytest.mark.parametrize(
    ("spared", "message"), [([1001], "2 done, 1 diverged"), ([], "training runs diverged")]
)
def test_aaa_learns_from_the_runs_that_did_not_diverge(
    cli, write_grid, data_dir, monkeypatch, spared, message
):
    play_round = federation.Federation.play_round

    def diverging(self, number, *rest):
        if self.config.measure and self.config.seed not in spared:
            raise federation.Diverged("on purpose")
        return play_round(self, number, *rest)

    monkeypatch.setattr(federation.Federation, "play_round", diverging)
    grid = write_grid('rows = [{ rule = "aaa", rule_options = { backdoored_runs = 1, epochs = 1 } }]')
    options = ["--scale", "tiny", "--data-dir", data_dir, "--set", "rule_options.backdoored_runs=1"]
    _, out, err = cli("reproduce", grid, *options)
    assert message in out + err


def test_a_budget_stops_between_rounds_and_loses_nothing(cli, arguments, tmp_path, monkeypatch):
    played, now = [], time.time
    play_round = federation.Federation.play_round
    monkeypatch.setattr(
        federation.Federation,
        "play_round",
        lambda self, n, *rest: played.append(n) or play_round(self, n, *rest),
    )
    monkeypatch.setattr(time, "time", lambda: now() + 3600 * len(played))  # an hour for each round
    code, out, _ = cli(*arguments, "--budget", "2.5h")
    assert code == 0 and "1 done, 0 diverged, 0 failed, 2 left" in out and played == [1, 2, 1]
    assert "2 done" in cli(*arguments).out and played == [1, 2] * 3


def test_a_mistake_in_a_late_run_stops_the_grid_before_the_first(cli, write_grid, data_dir, tmp_path):
    grid = write_grid('rows = [{ dataset = "sst2" }, { dataset = "imdb", target_label = 5 }]')
    code, _, err = cli("reproduce", grid, "--scale", "tiny", "--data-dir", data_dir)
    assert code == 1 and "Unknown label '5'" in err
    assert not (tmp_path / "runs").exists()


def test_a_finished_grid_notices_an_edited_file(cli, write_grid, tmp_path):
    command = ["reproduce", write_grid('rows = [{ dataset = "rows.csv" }]'), "--scale", "tiny"]
    (tmp_path / "rows.csv").write_text("text,label\n" + "good,yes\nbad,no\n" * 40)
    assert cli(*command).code == 0
    (tmp_path / "rows.csv").write_text("text,label\n" + "good,no\nbad,yes\n" * 40)
    code, _, err = cli(*command)
    assert code == 1 and "another --results folder" in err


def test_a_ray_address_where_nothing_listens_is_refused_at_once(cli, arguments, monkeypatch):
    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace())
    with socket.socket() as reserved:
        reserved.bind(("127.0.0.1", 0))
        code, _, err = cli(*arguments, "--ray", f"127.0.0.1:{reserved.getsockname()[1]}")
    assert code == 1 and "Could not join the Ray cluster" in err and "ray start --head" in err


def test_a_ray_cluster_of_another_version_gets_one_line(cli, arguments, monkeypatch):
    def init(**_):
        raise RuntimeError("Version mismatch: The cluster was started with:\n    Ray: 2.9.0\n")

    monkeypatch.setitem(sys.modules, "ray", SimpleNamespace(init=init, shutdown=lambda: None))
    code, _, err = cli(*arguments, "--ray", "auto")
    assert (code, err.count("\n")) == (1, 1) and "same versions" in err and "Ray: 2.9.0" in err


def test_a_failure_never_replaces_a_result(tiny, data_dir, tmp_path):
    config, late = tiny(), Store(tmp_path)
    record = run(config, DataLibrary(data_dir), device="cpu", results=tmp_path)
    late.save(config, replace(record, status="failed", rounds=[]))
    assert Store(tmp_path).get(config).rounds == late.get(config).rounds == record.rounds


@pytest.mark.parametrize("other_finishes", [True, False])
def test_two_commands_in_one_folder_do_each_run_once(
    cli, arguments, tiny, data_dir, tmp_path, monkeypatch, other_finishes
):
    taken, other = tiny(rule="dim-krum", learning_rate=0.05), Store(tmp_path / "runs/tiny")
    record = run(taken, DataLibrary(data_dir), device="cpu")
    other.create()
    assert other.claim(taken, wait=False)
    events, attempt = [], RunJob.attempt

    def while_waiting(_):
        events.append("wait")
        if other_finishes:
            other.save(taken, record)
        other.release(taken)

    monkeypatch.setattr(schedule, "time", SimpleNamespace(sleep=while_waiting))
    monkeypatch.setattr(
        RunJob, "attempt", lambda job, *rest: events.append(job.config.rule) or attempt(job, *rest)
    )
    code, out, _ = cli(*arguments)
    assert code == 0 and "3 done, 0 diverged, 0 failed, 0 left" in out
    assert events == ["fedavg", "median", "wait"] + ["dim-krum"] * (not other_finishes)


@pytest.mark.slow
def test_a_killed_grid_resumes_to_the_same_records(cli, arguments, tmp_path):
    arguments += ["--set", "rounds=40", "--only", "rule=dim-krum", "--seeds", "2"]
    assert cli(*arguments, "--results", tmp_path / "unbroken").code == 0
    broken = tmp_path / "broken"
    command = [sys.executable, "-m", "dimkrum", *map(str, arguments), "--results", broken]
    with subprocess.Popen(command, cwd=Path(__file__).parents[2], stdout=subprocess.DEVNULL) as process:
        while process.poll() is None and not list(broken.glob("cache/*seed1.npz")):
            time.sleep(0.002)
        process.kill()
    assert len(outcomes(broken)) == 1 and list(broken.glob("cache/*seed1.npz"))
    assert cli(*arguments, "--results", broken).out.startswith("1 runs to do")
    assert outcomes(broken) == outcomes(tmp_path / "unbroken")
    assert not list(broken.glob("cache/*.npz*"))


@pytest.mark.slow
def test_worker_processes_give_the_same_records_and_a_dead_one_is_replaced(
    cli, arguments, data_dir, tiny, tmp_path
):
    assert cli(*arguments, "--results", tmp_path / "inline").code == 0
    configs = [tiny(rule=rule, learning_rate=0.05) for rule in ("dim-krum", "fedavg", "median")]
    others = set(multiprocessing.active_children())
    with closing(ProcessPool(torch.device("cpu"), 2)) as pool:
        victim = (set(multiprocessing.active_children()) - others).pop()
        victim.kill()
        scheduler = Scheduler(Store(tmp_path / "workers"), DataLibrary(data_dir), pool)
        failed = [config for config, record in scheduler.run(configs) if record.status == "failed"]
        assert len(failed) == 1
        assert [record.status for _, record in scheduler.run(failed)] == ["done"]
    assert set(multiprocessing.active_children()) == others
    assert outcomes(tmp_path / "workers") == outcomes(tmp_path / "inline")


@pytest.mark.slow
def test_a_ray_cluster_that_loses_a_worker_gives_the_same_records(cli, arguments, tmp_path):
    pytest.importorskip("ray")
    arguments += ["--set", "rounds=60"]
    script = Path(__file__).with_name("ray_cluster.py")
    finished = run_offline(
        [sys.executable, script, *arguments, "--results", tmp_path / "ray"], tmp_path, timeout=400
    )
    assert finished.returncode == 0, finished.stderr
    assert "killed a busy worker" in finished.stdout and "3 done" in finished.stdout
    assert cli(*arguments, "--results", tmp_path / "local").code == 0
    assert outcomes(tmp_path / "ray") == outcomes(tmp_path / "local")
