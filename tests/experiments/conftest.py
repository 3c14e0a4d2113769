from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from dimkrum.simulation.data.generated import generate_corpus
from dimkrum.simulation.data.sources import NAMED_DATASETS
from dimkrum.simulation.one_run.scales import make_config


@pytest.fixture(scope="session")
def data_dir(tmp_path_factory):
    """Generated rows under the names of the paper's data sets. Only SST-2 and AG News have paraphrases."""
    folder = tmp_path_factory.mktemp("data")
    corpus = generate_corpus(300, 60)
    random = np.random.default_rng(0)
    for name, dataset in NAMED_DATASETS.items():
        (folder / name).mkdir()
        for split, rows in (("train", corpus.train), ("test", corpus.test)):
            labels = (
                rows.labels
                if len(dataset.classes) == 2
                else np.arange(len(rows.items)) % len(dataset.classes)
            )
            items = {"image": [random.bytes(784) for _ in labels]} if dataset.images else {"text": rows.items}
            pq.write_table(pa.table({**items, "label": labels}), folder / name / f"{split}.parquet")
            if name in ("sst2", "agnews"):
                texts = [f"word1 , {text}" for text in rows.items]
                table = pa.table({"text": texts, "label": labels, "source": rows.items})
                pq.write_table(table, folder / name / f"syntactic_{split}.parquet")
    return folder


@pytest.fixture(autouse=True)
def in_a_folder_of_its_own(tmp_path, monkeypatch):
    """By default, commands keep their records under the working directory."""
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def tiny():
    """Makes a config of the tiny scale."""
    return lambda **settings: make_config({}, "tiny", {"rule": "fedavg", **settings})


@pytest.fixture
def experiments():
    return Path(__file__).parents[2] / "experiments"


@pytest.fixture
def write_grid(tmp_path):
    def write(body, name="grid", seeds=1):
        path = tmp_path / f"{name}.toml"
        path.write_text(f'version = 1\ntitle = "A grid"\nseeds = {seeds}\n{body}')
        return path

    return write
