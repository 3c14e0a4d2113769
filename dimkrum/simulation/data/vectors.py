"""Pretrained word vectors in the text format of GloVe and fastText."""

from dataclasses import dataclass
from hashlib import file_digest
from pathlib import Path

import numpy as np

from dimkrum.errors import SetupError
from dimkrum.simulation.data.text import Vocabulary


@dataclass(frozen=True)
class Vectors:
    word_ids: np.ndarray
    values: np.ndarray
    """(len(word_ids), dimensions), float32."""
    fingerprint: str


def read_vectors(path: Path, vocabulary: Vocabulary, dimensions: int) -> Vectors:
    """Read the vectors of the vocabulary's words from lines of the form `word 0.1 -0.2 ...`."""
    found: dict[int, np.ndarray] = {}
    try:
        with path.open(encoding="utf-8-sig", newline="\n") as file:
            for number, line in enumerate(file, 1):
                word, _, rest = line.partition(" ")
                if word not in vocabulary.ids:
                    continue
                values = rest.split()
                if number == 1 and len(values) == 1:  # fastText starts with the two sizes
                    continue
                if len(values) == dimensions:
                    found.setdefault(vocabulary.ids[word], np.array(values, np.float32))
                elif not found:  # later on, such a line is an entry of several words
                    raise ValueError(f"line {number} has {len(values)} values")
    except (OSError, ValueError) as error:
        raise SetupError(
            f"Cannot read word vectors from {path}: {error}. It must be UTF-8 text with a word and "
            f"{dimensions} numbers (model_options.embedding_dim) on each line."
        ) from None
    if not found:
        raise SetupError(f"{path} has a vector for none of the vocabulary's lower-case words.")
    with path.open("rb") as raw:
        fingerprint = file_digest(raw, "sha256").hexdigest()[:16]
    return Vectors(np.array(list(found), np.int64), np.stack(list(found.values())), fingerprint)
