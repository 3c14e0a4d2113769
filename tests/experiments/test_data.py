import shutil

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from dimkrum.simulation import DataLibrary, SetupError
from dimkrum.simulation.data.corpus import Rows, fingerprints
from dimkrum.simulation.data.shards import ClientRows, assign_clients
from dimkrum.simulation.data.sources import read_named
from dimkrum.simulation.data.text import SplitTexts, Vocabulary, split_words


def test_words_are_lower_case_and_marks_stand_alone():
    assert split_words("It's GREAT!<br />Cafe\u0301\u2014“no”") == [
        "it",
        "'",
        "s",
        "great",
        "!",
        "café",
        "\u2014",
        "“",
        "no",
        "”",
    ]


def test_vocabulary_keeps_reserved_words_then_the_commonest():
    vocabulary = Vocabulary.most_common(SplitTexts.of(["b a c c", "d b a c"]), 3, reserved=["cf"])
    assert vocabulary.words == ("<pad>", "<unk>", "cf", "c", "a")
    encoded = vocabulary.encode(SplitTexts.of(["A zebra", "", "c c a cf"]), max_length=3)
    assert encoded.tolist() == [[4, 1, 0], [0, 0, 0], [3, 3, 4]]


@given(st.lists(st.text(max_size=30), max_size=8))
def test_block_encoding_equals_text_by_text(texts):
    split = SplitTexts.of(texts)
    vocabulary = Vocabulary.most_common(split, 1000)
    for text, row in zip(texts, vocabulary.encode(split, 6).tolist(), strict=True):
        assert [vocabulary.words[i] for i in row if i] == split_words(text.replace("\0", " "))[:6]


def test_one_fingerprint_follows_the_content_and_one_the_order_too():
    rows = Rows(["a", "b", "c"], np.array([0, 1, 1]))

    def changed(other):
        return {part for part, _ in fingerprints("x", rows).items() - fingerprints("x", other).items()}

    assert changed(rows.take(np.array([2, 0, 1]))) == {"x row order"}
    assert changed(Rows(["a", "b", "c"], np.array([1, 0, 1]))) == {"x", "x row order"}
    assert changed(Rows(["a", "b", "d"], rows.labels)) == {"x", "x row order"}


@pytest.mark.parametrize("clients", [1, 2, 3, 10])
def test_the_most_skewed_split_leaves_every_client_a_row(clients):
    labels = np.arange(400) % 4
    splits = [assign_clients(labels, clients, 1e-3, seed) for seed in range(50)]
    assert all(np.bincount(owners, minlength=clients).all() for owners in splits)
    assert np.mean([np.bincount(owners[labels == 0]).max() for owners in splits]) > 90


def test_iid_shards_are_equal_and_dirichlet_shards_are_skewed():
    labels = np.repeat([0, 1], 5000)

    def positive_shares(dirichlet):
        owners = assign_clients(labels, 10, dirichlet, seed=1)
        return np.bincount(owners, labels) / np.bincount(owners)

    assert set(np.bincount(assign_clients(labels, 10, None, seed=1))) == {1000}
    assert positive_shares(None).std() < 0.03
    assert positive_shares(0.9).std() > 0.15
    assert np.bincount(assign_clients(labels[::500], 10, 1e-3, seed=1), minlength=10).min() >= 1


def test_clients_cycle_through_their_own_shards():
    owners = torch.tensor([0, 1, 1, 0, 1, 1, 1, 1, 0, 1])
    rows = ClientRows(owners).draw(3, 2, torch.Generator().manual_seed(0)).flatten(1)
    assert sorted(rows[0].tolist()) == [0, 0, 3, 3, 8, 8]
    assert len(set(rows[1].tolist())) == 6
    assert owners[rows[1]].eq(1).all()


def test_a_data_set_is_prepared_once_and_holds_every_trigger(data_dir, tiny):
    library = DataLibrary(data_dir)
    data = library.load(tiny(attack="badword"))
    assert library.load(tiny(attack="badsent", seed=3)) is data
    assert library.load(tiny(attack="hiddenkiller")).train is data.train
    assert {"cf", "mb", "3d", "watched"} <= set(data.vocabulary.words)
    assert "zebra" in library.load(tiny(trigger="Zebra!")).vocabulary.words


def test_images_are_resized_and_normalised(data_dir, tiny):
    images = DataLibrary(data_dir).load(tiny(dataset="mnist")).train.inputs
    assert images.shape[1:] == (1, 32, 32)
    assert images.mean() == pytest.approx((0.5 - 0.1307) / 0.3081, abs=0.02)


def test_a_data_folder_with_bad_labels_is_refused(data_dir, tmp_path):
    shutil.copytree(data_dir / "sst2", tmp_path / "sst2")
    pq.write_table(pa.table({"text": ["a"], "label": [-1]}), tmp_path / "sst2/test.parquet")
    with pytest.raises(SetupError, match="from 0 to 1"):
        read_named("sst2", tmp_path)


@pytest.mark.slow
class TestHub:
    """`datasets.load_dataset` is replaced, so no host is contacted."""

    @pytest.fixture
    def datasets(self):
        return pytest.importorskip("datasets")

    def test_columns_and_splits(self, datasets, monkeypatch):
        image = pytest.importorskip("PIL.Image").frombytes("L", (28, 28), bytes(range(28)) * 28)
        served = {
            "stanfordnlp/sst2": {"sentence": ["fine"], "label": [1], "idx": [0]},
            "fancyzhx/amazon_polarity": {"title": ["Bad"], "content": ["It broke"], "label": [0]},
            "ylecun/mnist": {"image": [image], "label": [7]},
        }
        asked = []

        def load_dataset(hub_id, split):
            asked.append(split)
            return [datasets.Dataset.from_dict(served[hub_id]) for _ in split]

        monkeypatch.setattr(datasets, "load_dataset", load_dataset)
        assert read_named("sst2", None).test.items == ["fine"]
        assert asked == [["train", "validation"]]
        amazon = read_named("amazon", None)
        assert (amazon.source, amazon.train.items) == ("Hub fancyzhx/amazon_polarity", ["Bad. It broke"])
        assert read_named("mnist", None).train.items == [bytes(range(28)) * 28]

    def test_unreachable(self, datasets, monkeypatch, cli):
        def load_dataset(*_, **__):
            raise ConnectionError("Couldn't reach the Hub\nmany more lines")

        monkeypatch.setattr(datasets, "load_dataset", load_dataset)
        code, out, err = cli("run", "--dataset", "imdb")
        assert (code, out, err.count("\n")) == (1, "", 1)
        assert "stanfordnlp/imdb" in err and "Couldn't reach" in err and "--data-dir" in err
