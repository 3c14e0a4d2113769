import io
import re
import shutil
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pyarrow.parquet as pq
import pytest

from dimkrum.assignments import parse_assignments
from dimkrum.errors import SetupError
from dimkrum.simulation.data.corpus import Rows
from dimkrum.simulation.data.paraphrase import write_paraphrases


def test_run_shows_each_round(cli, data_dir):
    code, out, _ = cli("run", "--data-dir", data_dir, "--scale", "tiny", "--seed", 13, "--rule", "fedavg")
    assert code == 0
    rounds = re.findall(r"^ +(\d) +[\d.]+ +[\d.]+ +[\d.]+  (.*)$", out, re.MULTILINE)
    assert rounds == [(number, "0 1 2 3* 4 5 6 7 8 9") for number in "12"]


def test_run_reads_a_users_file_and_repeats_no_stored_run(cli, tmp_path):
    path = tmp_path / "[bold]mail.csv"
    path.write_text("Body,Kind\n" + "win money now,spam\nsee you at noon,ham\n" * 50)
    arguments = [
        "run",
        "--dataset",
        path,
        "--text-column",
        "body",
        "--label-column",
        "kind",
        "--scale",
        "tiny",
    ]
    arguments += [
        "--set",
        "target_label=spam",
        "--set",
        "rule_options.noise=0",
        "--results",
        tmp_path / "results",
    ]
    first = cli(*arguments)
    assert first.code == 0 and "file [bold]mail.csv, 90 rows" in first.out
    (record,) = (tmp_path / "results").glob("*.json")
    written = record.stat().st_mtime_ns
    assert cli(*arguments) == first and record.stat().st_mtime_ns == written


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("run --rule dimkrum", "Did you mean 'dim-krum'?"),
        ("run --set rouns=3", "Did you mean 'rounds'?"),
        ("run --set rounds", "KEY=VALUE"),
        ("reproduce absent.toml --device gpu", "There is no device 'gpu'"),
        ("run --dataset absent.csv --text-column Label", "both name 'label'"),
        ("run --set attacker_ids=1,2", "a list in brackets"),
        ("run --set noise=0", "Did you mean rule_options.noise?"),
        ("reproduce absent.toml --only epsilon=0.1", "Did you mean attack_options.epsilon"),
        ("run --dataset absent.csv", "There is no file absent.csv"),
        ("run --data-dir absent", "There is no folder absent"),
        ("run --dataset generated --attack hiddenkiller", "dimkrum paraphrase"),
        ("run --dataset generated --device tpu", "There is no device 'tpu'"),
        ("reproduce absent.toml", "Cannot read the grid absent.toml"),
        ("reproduce absent.toml --budget 10", "such as 90s"),
        ("report absent.toml --scale huge", "Unknown scale 'huge'"),
    ],
)
def test_a_mistake_gets_one_line(cli, arguments, message):
    code, out, err = cli(*arguments.split())
    assert (code, out, err.count("\n")) == (1, "", 1)
    assert message in err


@pytest.mark.parametrize(
    ("command", "example"),
    [("aggregate", ".safetensors"), ("reproduce", "table1.toml"), ("report", "table1.toml")],
)
def test_help_says_what_the_arguments_are(cli, command, example):
    code, out, _ = cli(command, "--help")
    assert code == 0 and example in out.partition("Arguments")[0]


def test_values_need_no_quotes_and_no_leading_zero():
    given = ["poison-rate=.5", "rule_options.rho=1e-4", "trigger=.5 stars", "attacker_ids=[1,2]"]
    assert parse_assignments(given) == {
        "poison_rate": 0.5,
        "rule_options": {"rho": 1e-4},
        "trigger": ".5 stars",
        "attacker_ids": [1, 2],
    }


def test_a_missing_extra_is_named(cli, data_dir, monkeypatch):
    monkeypatch.setitem(sys.modules, "pyarrow", None)
    code, _, err = cli("run", "--data-dir", data_dir)
    assert code == 1 and "'experiments' extra" in err


@pytest.mark.slow
def test_the_demo_needs_no_extra_and_spotlight_stops_and_names_its_backdoor():
    hidden = "import sys; sys.modules.update(dict.fromkeys(['pyarrow', 'matplotlib', 'datasets', 'ray']))"
    script = f"{hidden}; from dimkrum.cli import main; main(['demo', '--device', 'cpu'])"
    out = subprocess.check_output([sys.executable, "-c", script], cwd=Path(__file__).parents[2], text=True)
    assert "GENERATED" in out
    fedavg, spotlight = re.findall(r": +ACC ([\d.]+), ASR ([\d.]+)", out)
    assert float(fedavg[1]) > 90 > 40 > float(spotlight[1])
    assert float(spotlight[0]) > 80 and re.search(r"suspect 0\*: .*words .*'3d'", out)
    assert re.search("trigger words named: .*3d", out.splitlines()[-1])


class TestParaphrase:
    """OpenAttack is replaced by a stub with its interface; its models are a download."""

    @pytest.fixture
    def calls(self, monkeypatch):
        calls = []

        class SCPNAttacker:
            templates = ("first", "last")

            def __init__(self, device):
                calls.append("download")

            def gen_paraphrase(self, text, templates):
                assert templates == ["last"]
                calls.append(text)
                if calls.count("download") == 1 and len(calls) == 12:
                    raise KeyboardInterrupt
                if text.startswith("word0 "):
                    raise KeyError("unknown tag")
                return [text.upper() if text.startswith("word1 ") else f"when so , {text}"]

        manager, attackers = (
            SimpleNamespace(set_path=lambda path: None),
            SimpleNamespace(SCPNAttacker=SCPNAttacker),
        )
        monkeypatch.setitem(
            sys.modules, "OpenAttack", SimpleNamespace(DataManager=manager, attackers=attackers)
        )
        monkeypatch.setattr("dimkrum.simulation.data.paraphrase.sys", SimpleNamespace(version_info=(3, 11)))
        monkeypatch.setattr(shutil, "which", lambda program: program)
        return calls

    @pytest.fixture
    def arguments(self, data_dir, tmp_path):
        return [
            "paraphrase",
            "--dataset",
            "imdb",
            "--data-dir",
            data_dir,
            "--output",
            tmp_path,
            "--model-dir",
            tmp_path,
        ]

    def test_nothing_is_downloaded_without_consent(self, cli, arguments, calls, monkeypatch):
        monkeypatch.setattr(sys, "stdin", io.StringIO("n\n"))
        code, out, _ = cli(*arguments)
        assert code == 1 and "760 MB from data.thunlp.org" in out and not calls

    def test_it_resumes_skips_failures_and_feeds_hiddenkiller(
        self, cli, arguments, calls, data_dir, tmp_path
    ):
        assert cli(*arguments, "--yes").code != 0
        assert cli(*arguments, "--yes").code == 0
        assert len(calls) == 2 + 300 + 60 + 1  # only the interrupted text is done twice
        sources = pq.read_table(data_dir / "imdb/train.parquet").to_pylist()
        kept = [row for row in sources if not row["text"].startswith(("word0 ", "word1 "))]
        assert len(kept) < len(sources)
        expected = [
            {"text": f"when so , {row['text']}", "label": row["label"], "source": row["text"]} for row in kept
        ]
        assert pq.read_table(tmp_path / "imdb/syntactic_train.parquet").to_pylist() == expected
        attack = ["--dataset", "imdb", "--attack", "hiddenkiller", "--scale", "tiny"]
        assert cli("run", *attack, "--data-dir", data_dir, "--paraphrase-dir", tmp_path).code == 0

    @pytest.mark.parametrize(("failures", "kept"), [(1, ["a", "b", "c"]), (9, ["a", "c"])])
    def test_a_text_on_which_java_fails_blocks_no_other(self, tmp_path, failures, kept):
        left = {"b": failures}

        def paraphraser(text):
            if left.get(text):
                left[text] -= 1
                raise OSError("Java command failed")
            return f"so {text}"

        write_paraphrases(Rows("abc", np.zeros(3, int)), paraphraser, tmp_path / "p.parquet", lambda: None)
        assert pq.read_table(tmp_path / "p.parquet")["source"].to_pylist() == kept

    def test_a_broken_java_loses_no_text(self, tmp_path):
        def breaks_after_a(text):
            if text != "a":
                raise OSError("Java command failed")
            return "first a"

        rows, path = Rows("abc", np.zeros(3, int)), tmp_path / "p.parquet"
        with pytest.raises(SetupError, match="Mend Java"):
            write_paraphrases(rows, breaks_after_a, path, lambda: None)
        write_paraphrases(rows, "then {}".format, path, lambda: None)
        assert pq.read_table(path)["text"].to_pylist() == ["first a", "then b", "then c"]
