"""The paper's preprocessing: lower case, a vocabulary of the commonest words, padding and truncation."""

import itertools
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from dimkrum.simulation.models import PAD

UNKNOWN = 1
SPECIAL_WORDS = ("<pad>", "<unk>")

# Whole blocks of texts go through `str` methods at once, so Python loops over characters' kinds
# and not over words. NUL marks the end of each text in a block.
_END = "\0"
_TEXTS_PER_BLOCK = 2048
_ASCII_PUNCTUATION = [chr(code) for code in range(33, 127) if not chr(code).isalnum()]


class Tokenizer(Protocol):
    """What the runner and the text attacks need of a vocabulary, whether of whole words or of pieces."""

    @property
    def words(self) -> Sequence[str]:
        """By id."""

    @property
    def pad(self) -> int:
        """Fills the places after a text's end, and occurs in no text."""

    @property
    def unknown(self) -> int | None: ...

    @property
    def ordinary_ids(self) -> Sequence[int]:
        """Those that are words on their own, with the commonest about first."""

    @property
    def continues_word(self) -> np.ndarray | None:
        """By id: whether the token joins on to the one before it. None if none does."""

    def ids_of(self, text: str) -> list[int]: ...

    def encode_texts(self, texts: Sequence[str], max_length: int) -> np.ndarray:
        """Ids (texts, max_length), truncated or padded on the right."""


def id_dtype(words: Sequence[str]) -> type[np.signedinteger]:
    return np.int16 if len(words) <= 2**15 else np.int32


def split_words(text: str) -> list[str]:
    """Lower-case `text` and split it at white space. Each punctuation mark or symbol is a word."""
    text = text.lower().replace("<br />", " ")  # IMDB's line breaks
    marks = list(_ASCII_PUNCTUATION)
    if not text.isascii():
        text = unicodedata.normalize("NFC", text)
        codes = np.frombuffer(text.encode("utf-32-le"), np.uint32)
        others = map(chr, np.unique(codes[codes > 127]).tolist())
        marks += [character for character in others if unicodedata.category(character)[0] in "PS"]
    for mark in marks:
        text = text.replace(mark, f" {mark} ")
    return text.split()


@dataclass(frozen=True)
class SplitTexts:
    """Many texts as one stream of positions in `words`. Position 0 ends a text."""

    words: list[str]
    stream: np.ndarray

    @classmethod
    def of(cls, texts: Sequence[str]) -> "SplitTexts":
        positions: defaultdict[str, int] = defaultdict(itertools.count(1).__next__, {_END: 0})
        blocks = [np.empty(0, np.int32)]
        for start in range(0, len(texts), _TEXTS_PER_BLOCK):
            block = [text.replace(_END, " ") for text in texts[start : start + _TEXTS_PER_BLOCK]]
            words = split_words(f" {_END} ".join([*block, ""]))
            blocks.append(np.fromiter(map(positions.__getitem__, words), np.int32, len(words)))
        return cls(list(positions), np.concatenate(blocks))


@dataclass(frozen=True)
class Vocabulary:
    """`words[i]` is the word with id i. A small corpus may leave some of the model's rows without one."""

    words: tuple[str, ...]
    pad, unknown, continues_word = PAD, UNKNOWN, None

    @classmethod
    def most_common(cls, texts: SplitTexts, size: int, reserved: Iterable[str] = ()) -> "Vocabulary":
        """The `reserved` words and the commonest others, `size` in all, after the two special ones."""
        counts = np.bincount(texts.stream, minlength=len(texts.words))
        ranked = sorted(zip((-counts[1:]).tolist(), texts.words[1:], strict=True))
        words = dict.fromkeys(itertools.chain(reserved, (word for _, word in ranked)))
        return cls((*SPECIAL_WORDS, *itertools.islice(words, size)))

    @cached_property
    def ids(self) -> dict[str, int]:
        return {word: word_id for word_id, word in enumerate(self.words)}

    @property
    def ordinary_ids(self) -> range:
        return range(len(SPECIAL_WORDS), len(self.words))

    def ids_of(self, text: str) -> list[int]:
        return [self.ids.get(word, UNKNOWN) for word in split_words(text)]

    def encode_texts(self, texts: Sequence[str], max_length: int) -> np.ndarray:
        return self.encode(SplitTexts.of(texts), max_length)

    def encode(self, texts: SplitTexts, max_length: int) -> np.ndarray:
        """Word ids (texts, max_length), truncated or padded on the right, in the smallest type that fits."""
        dtype = id_dtype(self.words)
        word_ids = np.array([self.ids.get(word, UNKNOWN) for word in texts.words], dtype)
        ends = np.flatnonzero(texts.stream == 0)
        lengths = np.diff(ends, prepend=-1) - 1
        windows = sliding_window_view(np.pad(word_ids[texts.stream], (0, max_length)), max_length)
        return np.where(np.arange(max_length) < lengths[:, None], windows[ends - lengths], dtype(PAD))
