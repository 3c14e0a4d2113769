import csv
import io

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dimkrum.assignments import parse_assignments
from dimkrum.simulation import DataLibrary, SetupError
from dimkrum.simulation.data import files
from dimkrum.simulation.data.files import read_corpus, read_labelled

CLEAN = 'text,label\n"Good, really",pos\nCafé noir,neg\n'
ROWS = (["Good, really", "Café noir"], ["pos", "neg"])
JSON_LINES = '{"text": "Good, really", "label": "pos"}\n{"label": "neg", "text": "Café noir"}\n'


def read(tmp_path, name, content):
    path = tmp_path / name
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_labelled(path, "text", "label")


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("clean.csv", CLEAN),
        ("bom.csv", "\ufeff" + CLEAN),
        ("crlf.csv", CLEAN.replace("\n", "\r\n")),
        ("cr.csv", CLEAN.replace("\n", "\r")),
        ("blank.csv", "\n" + CLEAN.replace("pos\n", "pos\n\n,\n  \n")),
        ("case.CSV", CLEAN.replace("text,label", " Text , LABEL")),
        ("title.csv", "Reviews, March\n\n" + CLEAN),
        ("joined.csv", CLEAN.replace("pos\n", "pos\ntext,label\n")),
        ("labels.csv", CLEAN.replace("pos", " POS ")),
        ("semicolons.csv", "id;label;text;\n1;pos;Good, really;\n2;neg;Café noir;\n"),
        ("tabs.tsv", "text\tlabel\nGood, really\tpos\nCafé noir\tneg"),
        ("quoted.tsv", '"text"\t"label"\n"Good, really"\tpos\nCafé noir\tneg'),
        ("excel.csv", CLEAN.encode("cp1252")),
        ("excel.txt", "text\tlabel\r\nGood, really\tpos\r\nCafé noir\tneg\r\n".encode("utf-16")),
        ("big-endian.csv", ("\ufeff" + CLEAN).encode("utf-16-be")),
        ("powershell.jsonl", JSON_LINES.encode("utf-16")),
        ("clean.jsonl", JSON_LINES),
        ("untidy.jsonl", "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n").replace('"text"', '"Text"')),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == ROWS


@pytest.mark.parametrize(
    "texts",
    [['"so bad, they said', "a joy", 'it is 40"'], ['"Up" is a joy', '"Fine"'], ["dull", '"never closed']],
)
def test_stray_quotes_in_a_tsv_file_are_text(tmp_path, texts):
    content = "text\tlabel\n" + "".join(f"{text}\t{number}\n" for number, text in enumerate(texts))
    assert read(tmp_path, "a.tsv", content)[0] == texts


@pytest.mark.parametrize("delimiter", ",;\t")
@pytest.mark.parametrize("breaks", [[], ["Dear Ann, hello\nthanks", "a\tb\n\nc"]])
def test_what_a_spreadsheet_quotes_is_read_back(tmp_path, delimiter, breaks):
    texts, file = ['"Up" is a joy', 'it is 40"', "a\u2028b\x0cc", *breaks], io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows([("text", "label"), *((text, "pos") for text in texts)])
    assert read(tmp_path, "a.csv", file.getvalue())[0] == texts


@pytest.mark.parametrize("text", ["Ã© â€™ é ###$$@@", "😀🎉", "とても良い映画", "§§ ±± ÷"])
def test_odd_utf8_is_not_taken_for_another_encoding(tmp_path, text):
    assert read(tmp_path, "a.csv", "text,label\n" + f"{text},1\n" * 30)[0] == [text] * 30


@pytest.mark.parametrize("labels", [["1.1", "1.10"], ["1000", "1e3"], [str(2**53), str(2**53 + 1)]])
def test_numbers_that_differ_as_text_are_different_labels(tmp_path, labels):
    assert read(tmp_path, "a.csv", "text,label\n" + "".join(f"a,{label}\n" for label in labels))[1] == labels
    lines = "".join(f'{{"text": "a", "label": {label}}}\n' for label in labels)
    assert read(tmp_path, "a.jsonl", lines)[1] == labels


def test_a_target_that_looks_like_a_number_finds_its_label(tmp_path, tiny):
    (tmp_path / "a.csv").write_text("text,label\n" + "a,01\nb,1.1\nc,1.10\n" * 10)
    data = DataLibrary().load(tiny(dataset="a.csv"))
    typed = [parse_assignments([f"target_label={label}"])["target_label"] for label in ("1", "1.1", "1.10")]
    assert [data.classes[data.class_of(label)] for label in typed] == ["01", "1.1", "1.10"]


@pytest.mark.parametrize(("target", "status"), [(0, 0), ("absent", 1)])
def test_escape_codes_in_labels_do_not_reach_the_terminal(cli, tmp_path, target, status):
    (tmp_path / "a.csv").write_text("text,label\n" + "good,a\nbad,\x1b[31mb\x9b\n" * 30, encoding="utf-8")
    code, out, err = cli("run", "--dataset", "a.csv", "--scale", "tiny", "--set", f"target_label={target}")
    assert code == status and r"\x1b[31mb\x9b" in out + err and not {"\x1b", "\x9b"} & set(out + err)


def test_parquet(tmp_path):
    pq.write_table(pa.table({"Label": [1.0, None, 0.0], "TEXT": ["a", None, "b"]}), tmp_path / "rows.parquet")
    assert read_labelled(tmp_path / "rows.parquet", "text", "label") == (["a", "b"], ["1", "0"])


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        (
            "a.csv",
            "review,stars\nfine,3\n",
            r"no column 'text' \(its columns: 'review', 'stars'\).*--text-column",
        ),
        ("a.csv", "text,label,Label\na,b,c\n", "2 columns named 'label'"),
        ("a.csv", "text,label\nGood, really,pos\n", "line 2: 3 cells under 2 headings"),
        ("a.csv", 'text,label\nok,a\n"Good,pos\nbad,neg\n', "line 3: unexpected end"),
        ("a.csv", "text,label\nok,a\n\nfine,\n", "line 4: 'label' is empty"),
        ("a.csv", "text,label\n", "no rows"),
        ("a.csv", "", "no column"),
        ("a.csv", ("text,label\n" + "очень хороший фильм,1\n" * 9).encode("cp1251"), "Save it as UTF-8"),
        (
            "a.csv",
            'text,label\n"so bad,neg\na joy,pos\nit is 40",pos\ndull,neg\n',
            "line 2: quotes join it to line 4",
        ),
        ("a.tsv", 'label\ttext\tnote\n0\t"so bad\n1\t40"\t\n1\tfine\n', "line 2: quotes join it to line 3"),
        ("a.jsonl", JSON_LINES + "[1]\n", "line 3 is not a JSON object"),
        ("a.jsonl", '{"text": "a", "label": [1, 2]}', "line 1: expected a text and one label"),
        ("a.jsonl", '{"text": "\\ud83d", "label": 1}', "not UTF-8 text"),
        ("a.parquet", CLEAN, "cannot be read as Parquet"),
        ("a.xlsx", "", "Save it as one of"),
    ],
)
def test_bad_files_name_the_cause(tmp_path, name, content, message):
    with pytest.raises(SetupError, match=message):
        read(tmp_path, name, content)


def test_size_limit(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "MAX_FILE_BYTES", 10)
    with pytest.raises(SetupError, match="larger than the limit"):
        read(tmp_path, "a.csv", CLEAN)


def test_a_tenth_is_held_out_and_numbers_sort_as_numbers(tmp_path):
    path = tmp_path / "a.csv"
    path.write_text("text,label\n" + "".join(f"row {i},{(10, '2.00e+00', 2.0)[i % 3]}\n" for i in range(50)))
    corpus = read_corpus(path, None, "text", "label")
    assert corpus.classes == ("2", "10")
    assert len(corpus.test.items) == 5
    assert len({*corpus.train.items, *corpus.test.items}) == 50
    for text, label in zip(corpus.train.items, corpus.train.labels, strict=True):
        assert label == (int(text.split()[1]) % 3 == 0)


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ("Total,2\n", "only one row has the label '2'"),
        ("a,NaN\n" * 2, "'nan' marks"),
        ("a,#DIV/0!\n" * 2, "marks"),
    ],
)
def test_a_stray_label_does_not_become_a_class(tmp_path, rows, message):
    (tmp_path / "a.csv").write_text("text,label\n" + "good,1\nbad,0\n" * 2 + rows)
    with pytest.raises(SetupError, match=message):
        read_corpus(tmp_path / "a.csv", None, "text", "label")


def test_a_test_file_needs_known_labels(tmp_path):
    (tmp_path / "train.csv").write_text(CLEAN * 2, encoding="utf-8")
    (tmp_path / "test.csv").write_text("text,label\nhm,neutral\n")
    with pytest.raises(SetupError, match="'neutral'"):
        read_corpus(tmp_path / "train.csv", tmp_path / "test.csv", "text", "label")


def test_the_target_may_be_a_word(tmp_path, tiny):
    path = tmp_path / "a.csv"
    path.write_text("text,label\n" + "good,Praise\nbad,Blame\n" * 10)
    data = DataLibrary().load(tiny(dataset=str(path)))
    assert [data.class_of(label) for label in ("Praise", "blame", 1)] == [1, 0, 1]
    with pytest.raises(SetupError, match="Did you mean 'praise'"):
        DataLibrary().load(tiny(dataset=str(path), target_label="prase"))
