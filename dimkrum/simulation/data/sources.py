"""The paper's data sets, from a folder of Parquet files or from the Hugging Face Hub."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np

from dimkrum.errors import SetupError
from dimkrum.extras import require
from dimkrum.simulation.data.corpus import Corpus, Rows
from dimkrum.simulation.data.files import read_parquet

SPLITS = ("train", "test")


@dataclass(frozen=True)
class NamedDataset:
    hub_id: str
    classes: tuple[str, ...]
    hub_columns: tuple[str, ...] = ("text",)
    hub_splits: tuple[str, str] = ("train", "test")
    images: bool = False


_SENTIMENT = ("negative", "positive")
NAMED_DATASETS = {
    # GLUE hides the labels of SST-2's test split, so the 872 validation rows serve, as in the paper.
    "sst2": NamedDataset("stanfordnlp/sst2", _SENTIMENT, ("sentence",), ("train", "validation")),
    "imdb": NamedDataset("stanfordnlp/imdb", _SENTIMENT),
    # The paper's corpus (Blitzer et al. 2007) has no official copy on the Hub. This is another one
    # (Zhang et al. 2015), cut to the paper's size.
    "amazon": NamedDataset(
        "fancyzhx/amazon_polarity", _SENTIMENT, ("title", "content"), ("train[:50000]", "test[:20000]")
    ),
    "agnews": NamedDataset("fancyzhx/ag_news", ("world", "sports", "business", "sci/tech")),
    "mnist": NamedDataset("ylecun/mnist", tuple("0123456789"), ("image",), images=True),
}


def read_named(name: str, data_dir: Path | None) -> Corpus:
    dataset = NAMED_DATASETS[name]
    if data_dir is None:
        return Corpus(f"Hub {dataset.hub_id}", dataset.classes, *_read_hub(name, dataset))
    column = "image" if dataset.images else "text"
    splits = []
    for split in SPLITS:
        path = data_dir / name / f"{split}.parquet"
        if not path.is_file():
            raise SetupError(
                f"There is no file {path}. --data-dir must hold {name}/train.parquet and "
                f"{name}/test.parquet; leave it out to download from the Hugging Face Hub."
            )
        splits.append(read_rows(path, column, len(dataset.classes)))
    return Corpus("data folder", dataset.classes, *splits)


def read_rows(path: Path, column: str, num_classes: int) -> Rows:
    """Read a file of the data folder, whose labels are class numbers."""
    items, labels = read_parquet(path, (column, "label"))
    if not labels or not set(labels) <= set(range(num_classes)):
        raise SetupError(f"{path} needs rows whose 'label' is a number from 0 to {num_classes - 1}.")
    if column == "image":
        if set(map(type, items)) != {bytes} or set(map(len, items)) != {28 * 28}:
            raise SetupError(f"{path}: each 'image' must be 784 bytes, 28 x 28 pixels row by row.")
    elif set(map(type, items)) != {str}:
        raise SetupError(f"{path}: every row needs a text in {column!r}.")
    return Rows(items, np.array(labels, np.int64))


def _read_hub(name: str, dataset: NamedDataset) -> list[Rows]:
    datasets = require("datasets", "hub")
    try:
        splits = datasets.load_dataset(dataset.hub_id, split=list(dataset.hub_splits))
    except Exception as error:  # `datasets` and its HTTP clients share no narrower base class
        reason = str(error).strip().partition("\n")[0][:200]
        raise SetupError(
            f"Could not load {dataset.hub_id} from the Hugging Face Hub ({type(error).__name__}: {reason}). "
            f"Check the connection, or pass --data-dir with {name}/train.parquet and {name}/test.parquet."
        ) from error
    return [_hub_rows(split[:], dataset) for split in splits]


def _hub_rows(columns: dict[str, list[Any]], dataset: NamedDataset) -> Rows:
    labels = np.array(columns["label"], np.int64)
    if dataset.images:
        return Rows([image.tobytes() for image in columns["image"]], labels)
    parts = zip(*(columns[name] for name in dataset.hub_columns), strict=True)
    return Rows([". ".join(part) for part in parts], labels)
