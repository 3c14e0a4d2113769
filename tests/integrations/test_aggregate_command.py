import json
import os
import sys
from pathlib import Path

import numpy as np
import pytest
import torch

import dimkrum
from dimkrum import files
from dimkrum.integrations.round_state import counted_once
from tests.integrations.models import assert_same, initial_weights, trained

IDS = [f"site{client}" for client in range(5)]
OUT = ("--output", "out.safetensors")
STATE = (*OUT, "--state", "state")


@pytest.fixture(autouse=True)
def in_empty_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_round(round_=0, name="{}.safetensors"):
    updates = [trained(initial_weights(), client, round_) for client in range(len(IDS))]
    paths = [name.format(id_) for id_ in IDS]
    for path, update in zip(paths, updates, strict=True):
        files.save(path, update)
    return paths, updates


@pytest.fixture
def aggregate(cli):
    def call(*arguments):
        outcome = cli("aggregate", *arguments, "--json")
        assert outcome.code == 0, outcome.err
        return json.loads(outcome.out)

    return call


def scores_in(report):
    return {client["id"]: client["score"] for client in report["clients"]}


def folder_content():
    return {
        path: path.read_bytes() for path in Path().rglob("*") if path.is_file() and path.suffix != ".lock"
    }


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_rounds_with_state_equal_the_api(aggregate, device):
    rule = dimkrum.DimKrum(rho=0.1, seed=3)
    files.save("global.pt", initial_weights())
    options = ["--set", "rho=0.1", "--set", "seed=3", "--kind", "weights", "--global", "global.pt"]
    for round_ in (1, 2, 3):
        paths, updates = write_round(round_)
        expected = rule(updates, IDS, initial_weights(), "weights", final=round_ == 3, device=device)
        report = aggregate(*paths[::-1], *STATE, *options, "--device", device, *["--final"] * (round_ == 3))
        assert_same(files.load("out.safetensors"), expected.update)
        assert (report["round"], report["repeated"], scores_in(report)) == (round_, False, expected.scores)
        assert sorted(c["id"] for c in report["clients"] if c["verdict"] == "selected") == expected.selected
    resumed = dimkrum.DimKrum(rho=0.1)
    resumed.load("state")
    assert resumed.state_dict() == rule.state_dict()


def test_bad_files_are_rejected_by_name_and_the_round_goes_on(cli):
    paths, updates = write_round()
    Path("cut.safetensors").write_bytes(Path(paths[0]).read_bytes()[:-4])
    Path("\x1b[2J\nsite9 [red]selected.txt").write_text("hello")
    files.save("other.npz", {"w\n": np.ones(3)})
    files.save("nan.pt", {**updates[0], "0.bias": np.full(8, np.nan, np.float32)})
    outcome = cli("aggregate", *sorted(os.listdir()), *OUT, "--final")
    assert outcome.code == 0
    assert_same(files.load("out.safetensors"), dimkrum.DimKrum()(updates, final=True).update)
    lines = outcome.out.splitlines()
    assert len(lines) == 11 and all(map(str.isprintable, lines))
    for text in ("cut.safetensors: is truncated", "other.npz: lacks the key", "nan.pt: has values", "[red]"):
        assert any(text in line and "rejected" in line for line in lines)
    assert lines[-1] == "dim-krum: 3 of 9 clients are in out.safetensors"


def test_counts_buffers_and_ties_reach_the_rule(aggregate):
    paths, updates = write_round()
    aggregate(*paths, *OUT, "--rule", "fedavg", *(f"--num-examples={count}" for count in range(5)))
    assert_same(files.load("out.safetensors"), dimkrum.FedAvg()(updates, num_examples=range(5)).update)
    aggregate(*paths, *OUT, "--set", "seed=1", "--buffer", "2.bias", "--tie", "0.bias,1.bias")
    expected = dimkrum.DimKrum(seed=1)(updates, buffers=["2.bias"], ties=[["0.bias", "1.bias"]])
    assert_same(files.load("out.safetensors"), expected.update)


def test_ids(cli, aggregate):
    paths, _ = write_round(name="{}/model.pt")
    assert "both have the id 'model'" in cli("aggregate", *paths, *OUT).err
    assert list(scores_in(aggregate(*paths, *OUT, "--id-pattern", "(.*)/"))) == IDS
    assert list(scores_in(aggregate(*paths, *OUT, *(f"--id={id_}" for id_ in "abcde")))) == list("abcde")


def test_names_that_change_each_round_get_a_note(cli):
    first, second, third = (write_round(round_, f"{{}}_round{round_}.pt")[0] for round_ in range(3))
    assert not cli("aggregate", *first, *STATE, "--id-pattern", r"site\d").err
    assert not cli("aggregate", *second, *STATE, "--id-pattern", r"site\d").err
    assert "no client has an id from the last round" in cli("aggregate", *third, *STATE).err


def test_the_same_files_again_repeat_the_round(aggregate, cli):
    paths, _ = write_round()
    first, output = aggregate(*paths, *STATE), Path("out.safetensors").read_bytes()
    assert aggregate(*paths, *STATE) == {**first, "repeated": True}
    assert Path("out.safetensors").read_bytes() == output
    assert "round 1 again" in cli("aggregate", *paths, *STATE).out
    second = aggregate(*paths, *STATE, "--round", 2)
    assert (second["round"], second["repeated"]) == (2, False) and scores_in(second) != scores_in(first)
    assert aggregate(*write_round()[0], *STATE, "--round", 2) == {**second, "repeated": True}
    for wrong in (1, 4):
        assert f"is 3, not {wrong}" in cli("aggregate", *paths, *STATE, "--round", wrong).err


class Crash(BaseException):
    pass


@pytest.mark.parametrize(
    "step", range(4), ids=["before output", "after output", "before state", "after state"]
)
@pytest.mark.parametrize("crashing_round", [1, 2])
def test_a_crash_at_any_step_counts_the_round_once(aggregate, monkeypatch, step, crashing_round):
    steps, replace = iter(range(4)), os.replace

    def crashing_replace(source, target):
        if next(steps) == step:
            raise Crash
        replace(source, target)
        if next(steps) == step:
            raise Crash

    rule = dimkrum.DimKrum(seed=0)
    for round_ in (1, 2, 3):
        paths, updates = write_round(round_)
        if round_ == crashing_round:
            with monkeypatch.context() as patch, pytest.raises(Crash):
                patch.setattr(os, "replace", crashing_replace)
                aggregate(*paths, *STATE, "--set", "seed=0")
        report, expected = aggregate(*paths, *STATE, "--set", "seed=0"), rule(updates, IDS)
        assert (report["round"], scores_in(report)) == (round_, expected.scores)
        assert report["repeated"] == (round_ == crashing_round and step == 3)
        assert_same(files.load("out.safetensors"), expected.update)


def test_a_second_run_on_one_state_is_refused(cli, aggregate):
    paths, _ = write_round()
    os.symlink("state", "alias")
    with counted_once(Path("alias"), dimkrum.DimKrum(), [], "", None):
        assert "another run is using the state" in cli("aggregate", *paths, *STATE).err
    assert not Path("out.safetensors").exists()
    assert aggregate(*paths, *STATE)["round"] == 1


def after_loading(monkeypatch, action):
    load_clients = files.load_clients

    def load_then_act(*arguments, **options):
        loaded = load_clients(*arguments, **options)
        action()
        return loaded

    monkeypatch.setattr(files, "load_clients", load_then_act)


def test_a_file_that_changes_while_it_is_read_in_place_stops_the_round(cli, monkeypatch):
    paths, updates = write_round()
    after_loading(monkeypatch, lambda: files.save(paths[0], updates[1]))
    outcome = cli("aggregate", *paths, *STATE, "--in-place")
    assert "'site0.safetensors' changed while it was read" in outcome.err
    assert not Path("out.safetensors").exists() and not Path("state").exists()


def assert_median_of(updates):
    assert_same(files.load("out.safetensors"), dimkrum.Median()(updates).update)


def reasons_in(report):
    return {client["file"]: client["reason"] for client in report["clients"] if client["reason"]}


@pytest.mark.parametrize("action", [os.remove, lambda path: os.truncate(path, 0)], ids=["removed", "emptied"])
def test_a_file_that_goes_during_the_round_does_not_matter(aggregate, monkeypatch, action):
    paths, updates = write_round()
    after_loading(monkeypatch, lambda: action(paths[0]))
    assert not reasons_in(aggregate(*paths, *STATE, "--rule", "median"))
    assert_median_of(updates)


@pytest.mark.parametrize(
    ("name", "others", "options"),
    [
        ("{}.safetensors", ["site4.bin"], []),
        ("{}/model.pt", [f"site4/{number}.pt" for number in range(9)], ["--id-pattern", r"site\d"]),
    ],
)
def test_an_uploader_with_several_files_loses_only_its_own_place(aggregate, name, others, options):
    paths, updates = write_round(name=name)
    for path in others:
        files.save(path, updates[4])
    report = aggregate(*paths, *others, *OUT, "--rule", "median", *options)
    assert reasons_in(report) == dict.fromkeys([paths[4], *others], "has the id of another file")
    assert_median_of(updates[:4])


@pytest.mark.parametrize("options", [[], ["--id-pattern", "eve"]])
def test_a_mistake_in_the_ids_does_not_leave_the_round_to_one_client(cli, options):
    paths, updates = write_round(name="{}/model.pt")
    files.save("site9/eve.pt", updates[0])
    outcome = cli("aggregate", *paths, "site9/eve.pt", *OUT, *options)
    assert outcome.code == 1 and "--id-pattern" in outcome.err


def test_odd_names_cost_the_others_nothing(aggregate):
    paths, updates = write_round()
    Path("site0.json").write_text("{}")
    for name in ("notes.pt", "-site7.txt.pt", "x" * 252 + ".pt"):
        files.save(name, {"w": torch.ones(1)})
    os.mkdir("site8.pt")
    os.symlink("nowhere", "site9.pt")
    os.symlink("site6.pt", "site6.pt")
    names = os.listdir()
    report = aggregate(*names, paths[0], *STATE, "--rule", "median", "--id-pattern", r"site\d")
    assert reasons_in(report).keys() == {*names} - {*paths}
    assert_median_of(updates)


def test_a_file_cannot_pass_as_an_option(cli):
    write_round()
    Path("--rule=fedavg").touch()
    outcome = cli("aggregate", *os.listdir(), *OUT)
    assert outcome.code == 1 and "could be an option" in outcome.err


def test_patterns_find_the_files_that_are_there_by_then(cli, aggregate, tmp_path):
    _, updates = write_round(name="in/{}/model.pt")
    for stray in ("in/notes.txt", "in/site0/.upload.pt"):
        Path(stray).touch()
    patterns = [f"{tmp_path}/in/*/*.pt", "in/*/model.npz", "--glob", "--id-pattern", r"site\d"]
    assert list(scores_in(aggregate(*patterns, *OUT, "--rule", "median"))) == IDS
    assert_median_of(updates)
    assert "no file matches 'out/*'" in cli("aggregate", "out/*", "--glob", *OUT).err


def test_metadata_is_the_global_models_or_the_majoritys(aggregate):
    paths, updates = write_round()
    for client, (path, update) in enumerate(zip(paths, updates, strict=True)):
        files.save(path, update, {"alpha": "32", "base": "gpt2"} if client else {"alpha": "1e9", "own": ""})
    for junk in range(5):  # rejected clients have no vote
        files.save(f"junk{junk}.safetensors", {str(junk): torch.ones(1)}, {"alpha": "1e9"})
    aggregate(*os.listdir(), *OUT)
    assert files.metadata_of(files.load(OUT[1])) == {"format": "pt", "alpha": "32", "base": "gpt2"}
    files.save("global.safetensors", initial_weights(), {"alpha": "16"})
    aggregate(*paths, *OUT, "--global", "global.safetensors", "--kind", "weights")
    assert files.metadata_of(files.load(OUT[1])) == {"format": "pt", "alpha": "16", "base": "gpt2"}


@pytest.mark.parametrize("step", ["dimkrum.files.snapshot", "dimkrum.Median.aggregate"])
def test_a_lack_of_memory_is_the_servers_and_changes_no_file(cli, monkeypatch, step):
    paths, _ = write_round()
    before = folder_content()
    monkeypatch.setattr(step, lambda *_: torch.empty(2**60, dtype=torch.uint8))
    outcome = cli("aggregate", *paths, *STATE, "--rule", "median")
    assert outcome.code == 1 and "this machine is out of memory" in outcome.err
    assert folder_content() == before


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["--output", "site0.safetensors"], "is also the client file 'site0.safetensors'"),
        (["--output", "soft.pt"], "is also the client file"),
        (["--output", "hard.pt"], "is also the client file"),
        (["--state", "here/hard.pt"], "is also the client file"),
        (["--state", "here/new.pt", "--output", "new.pt"], "is also --output"),
        (["--global", "global.pt", "--output", "here/global.pt"], "is also --global"),
        (["--global", "soft.pt"], "is also the client file"),
        (["--global", "absent.pt"], "absent.pt"),
        (["--global", "cut.pt"], "'cut.pt': is truncated"),
        (["--global", "other.pt"], "'site4.safetensors': lacks the key 'w'"),
        (["--state", "here"], "not a regular file"),
        (["--state", "global.pt"], "not a dimkrum state file"),
        (["--output", "out.csv"], "must end in one of"),
        (["--output", "out.npy"], "holds one array"),
        (["--rule", "median"], "state is of the rule 'dim-krum'"),
        (["--rule", "dimkrum"], "Did you mean 'dim-krum'"),
        (["--rule", "krum", "--set", "f=2", "--state", "new"], "needs at least 7 valid clients; got 5"),
        (["--rule", "crfl", "--state", "new"], "needs --global"),
        (["--set", "rho=high"], "rho must be a number"),
        (["--kind", "weight"], "Did you mean 'weights'"),
        (["--device", "gpu"], "--device must be"),
        (["--id", "a"], "once for each of the 5 files"),
        ([f"--id={id_}" for id_ in "abcda"], "both have the id 'a'"),
        (["--glob", "--id", "a"], "which --glob leaves open"),
        (["--id-pattern", "("], "not a regular expression"),
        (["--id-pattern", "bank"], "does not match 'site0.safetensors'"),
        (["--buffer", "absent"], "names 'absent'"),
        (["absent.npy"], "absent.npy"),
    ],
)
def test_a_mistake_is_named_and_changes_no_file(cli, aggregate, arguments, message):
    aggregate(*write_round(1)[0], *STATE)
    paths, _ = write_round(2)
    files.save("global.pt", initial_weights())
    files.save("other.pt", {"w": torch.ones(3)})
    Path("cut.pt").write_bytes(Path("global.pt").read_bytes()[:-9])
    os.symlink(paths[0], "soft.pt")
    os.link(paths[1], "hard.pt")
    os.symlink(".", "here")
    before = folder_content()
    outcome = cli("aggregate", *paths, *STATE, *arguments)
    assert outcome.code == 1 and message in outcome.err
    assert folder_content() == before


def test_a_terminal_gets_a_progress_bar_and_the_same_result(cli, monkeypatch):
    paths, updates = write_round()
    monkeypatch.setenv("FORCE_COLOR", "1")
    assert "pass over the files" in cli("aggregate", *paths, *OUT, "--set", "seed=0").err
    assert_same(files.load("out.safetensors"), dimkrum.DimKrum(seed=0)(updates).update)


@pytest.mark.parametrize(("package", "extra"), [("flwr", "flower"), ("nvflare", "nvflare")])
def test_a_missing_framework_names_its_extra(monkeypatch, package, extra):
    monkeypatch.setitem(sys.modules, package, None)
    monkeypatch.delitem(sys.modules, f"dimkrum.integrations.{extra}", raising=False)
    with pytest.raises(dimkrum.MissingExtraError, match=f"'{extra}' extra"):
        __import__(f"dimkrum.integrations.{extra}")
