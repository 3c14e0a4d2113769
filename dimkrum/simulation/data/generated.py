"""A generated two-class corpus, for a demo that needs no download. It is not natural language."""

import numpy as np

from dimkrum.simulation.data.corpus import Corpus, Rows

GENERATED = "generated"

_CLASSES = ("negative", "positive")
_NEUTRAL_WORDS = 1500
_TELLING_WORDS = 100
_TELLING_SHARE = 0.35
_MISLEADING_SHARE = 0.12  # of the telling words; it keeps accuracy short of 100%, as on real reviews
_MIN_LENGTH, _MAX_LENGTH = 8, 20


def generate_corpus(train_size: int = 20_000, test_size: int = 1000) -> Corpus:
    random = np.random.RandomState(0)
    return Corpus("generated text", _CLASSES, _generate(train_size, random), _generate(test_size, random))


def _zipf(size: int, shape: tuple[int, int], random: np.random.RandomState) -> np.ndarray:
    weights = 1 / np.arange(1, size + 1)
    return random.choice(size, shape, p=weights / weights.sum())


def _generate(size: int, random: np.random.RandomState) -> Rows:
    """Mostly neutral words, among which some tell the class."""
    names = [f"{kind}{number}" for kind in ("bad", "good") for number in range(_TELLING_WORDS)]
    words = np.array(names + [f"word{number}" for number in range(_NEUTRAL_WORDS)])
    shape = (size, _MAX_LENGTH)
    labels = random.randint(2, size=size, dtype=np.int64)
    told_class = labels[:, None] ^ (random.random(shape) < _MISLEADING_SHARE)
    telling = told_class * _TELLING_WORDS + _zipf(_TELLING_WORDS, shape, random)
    neutral = len(names) + _zipf(_NEUTRAL_WORDS, shape, random)
    texts = words[np.where(random.random(shape) < _TELLING_SHARE, telling, neutral)].tolist()
    lengths = random.randint(_MIN_LENGTH, _MAX_LENGTH + 1, size).tolist()
    return Rows([" ".join(text[:length]) for text, length in zip(texts, lengths, strict=True)], labels)
