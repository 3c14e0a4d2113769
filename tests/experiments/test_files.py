import pyarrow as pa
import pyarrow.parquet as pq
import pytest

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
        ("clean.jsonl", JSON_LINES),
        ("untidy.jsonl", "\ufeff" + JSON_LINES.replace("\n", "\r\n\r\n").replace('"text"', '"Text"')),
    ],
)
def test_files_as_people_save_them(tmp_path, name, content):
    assert read(tmp_path, name, content) == ROWS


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
        ("a.csv", CLEAN.encode("utf-16"), "Save it as UTF-8"),
        ("a.csv", CLEAN.encode("cp1252"), "Save it as UTF-8"),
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
    path.write_text("text,label\n" + "".join(f"row {i},{(10, 2, 2.0)[i % 3]}\n" for i in range(50)))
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
