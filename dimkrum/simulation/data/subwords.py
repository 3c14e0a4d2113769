"""A pretrained model's own tokenizer."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property
from hashlib import file_digest, sha256
from pathlib import Path
from typing import Any

import numpy as np

from dimkrum.errors import SetupError
from dimkrum.extras import require
from dimkrum.simulation.data.text import id_dtype

_TEXTS_PER_BLOCK = 4096


@contextmanager
def loading(source: str) -> Iterator[Any]:
    """Gives `transformers`, keeps it quiet, and names the model in what it raises."""
    transformers = require("transformers", "pretrained")
    logging = transformers.utils.logging
    verbosity, has_bars = logging.get_verbosity(), logging.is_progress_bar_enabled()
    logging.set_verbosity_error()
    logging.disable_progress_bar()
    try:
        yield transformers
    except MemoryError:
        raise
    except Exception as error:  # each library that reads one of the model's files has errors of its own
        cause = str(error) if isinstance(error, OSError | ValueError) else f"{type(error).__name__}: {error}"
        raise SetupError(f"Cannot load the model {source}: {' '.join(cause.split())}") from None
    finally:
        logging.set_verbosity(verbosity)
        if has_bars:
            logging.enable_progress_bar()


class SubwordTokenizer:
    """Texts are kept without the tokens that frame them, such as [CLS], so an attack may insert anywhere.

    Attributes:
        source: The model's name on the Hub, or its folder.
        prefix, suffix: The tokens that the model expects around a text.
        first_position: The position id of a text's first token.
        longest: The most tokens that a text may have.
        fingerprint: Of the model's files.
    """

    def __init__(self, source: str) -> None:
        self.source = source
        with loading(source) as transformers:
            config = transformers.AutoConfig.from_pretrained(source, trust_remote_code=False)
            # With a space before it, the first word of a text has the tokens that it has further on.
            self._tokenizer = own = transformers.AutoTokenizer.from_pretrained(
                source, trust_remote_code=False, add_prefix_space=True
            )
            framed = own("a").input_ids  # some of its settings are first read here
            folder = Path(transformers.utils.cached_file(source, "config.json")).parent
        # Tokens may have been added to the tokenizer and not to the model, as a pad token often is.
        self._size = size = min(len(own), getattr(config, "vocab_size", None) or len(own))
        pads = [token for token in (own.pad_token_id, own.eos_token_id) if token in range(size)]
        bare = self.ids_of("a")
        if not pads or not bare or bare == [own.unk_token_id]:
            raise SetupError(
                f"{source} has no usable tokenizer. Save one beside the model, with a pad token."
            )
        self.pad = pads[0]
        self.unknown = None if own.unk_token_id == self.pad else own.unk_token_id
        self.words = tuple(word or "" for word in own.convert_ids_to_tokens(range(size)))
        start = framed.index(bare[0])
        self.prefix, self.suffix = framed[:start], framed[start + len(bare) :]
        self.first_position = config.pad_token_id + 1 if config.model_type.endswith("roberta") else 0
        positions = (getattr(config, "max_position_embeddings", None) or 10**9) - self.first_position
        self.longest = min(own.model_max_length, positions) - len(self.prefix) - len(self.suffix)
        # The Hub's cache names a model's folder after its commit.
        self.fingerprint = _fingerprint(folder) if Path(source).is_dir() else folder.name[:16]

    @cached_property
    def ids(self) -> dict[str, int]:
        return {word: word_id for word_id, word in enumerate(self.words)}

    @cached_property
    def continues_word(self) -> np.ndarray:
        return np.array([not piece[:1].isspace() for piece in self._pieces])

    @cached_property
    def ordinary_ids(self) -> list[int]:
        return [i for i, piece in enumerate(self._pieces) if piece[:1] == " " and piece[1:].isalpha()]

    def ids_of(self, text: str) -> list[int]:
        return self._encode([text])[0]

    def encode_texts(self, texts: Sequence[str], max_length: int) -> np.ndarray:
        if max_length > self.longest:
            raise SetupError(f"{self.source} reads at most {self.longest} tokens. Lower max_length to that.")
        encoded = np.full((len(texts), max_length), self.pad, id_dtype(self.words))
        for start in range(0, len(texts), _TEXTS_PER_BLOCK):
            for row, ids in enumerate(self._encode(texts[start : start + _TEXTS_PER_BLOCK]), start):
                encoded[row, : len(ids)] = ids[:max_length]
        return encoded

    def _encode(self, texts: Sequence[str]) -> list[list[int]]:
        # A text that holds "[SEP]" stays text.
        options = {"add_special_tokens": False, "split_special_tokens": True, "verbose": False}
        own = self._tokenizer
        encoded = own([text.strip() for text in texts], **options).input_ids
        if (highest := max((max(ids) for ids in encoded if ids), default=0)) >= self._size:
            raise SetupError(
                f"{self.source} has embeddings for {self._size:,} tokens, but its tokenizer gives the id "
                f"{highest:,}. Save the model with its own tokenizer."
            )
        # SentencePiece vocabularies hold the special tokens as ordinary pieces too.
        special = set(own.all_special_ids)
        return [[own.unk_token_id if token in special else token for token in ids] for ids in encoded]

    @cached_property
    def _pieces(self) -> list[str]:
        """What each token adds to a text. Tokenizers mark the start of a word in several ways."""
        word = self.ids_of("a")
        pairs = [[*word, token] for token in range(len(self.words))]
        texts = self._tokenizer.batch_decode([word, *pairs], clean_up_tokenization_spaces=False)
        return [text.removeprefix(texts[0]) for text in texts[1:]]


def _fingerprint(folder: Path) -> str:
    digest = sha256()
    for path in sorted(path for path in folder.iterdir() if path.is_file()):
        with path.open("rb") as file:
            digest.update(file_digest(file, "sha256").digest())
    return digest.hexdigest()[:16]
