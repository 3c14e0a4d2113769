"""Finding the data that a run asks for, and preparing each data set once."""

from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from dimkrum.errors import SetupError
from dimkrum.simulation.attacks.text import STANDARD_TRIGGERS
from dimkrum.simulation.data.corpus import Corpus, Rows, fingerprints
from dimkrum.simulation.data.dataset import Dataset, Split
from dimkrum.simulation.data.files import read_corpus
from dimkrum.simulation.data.generated import GENERATED, generate_corpus
from dimkrum.simulation.data.sources import NAMED_DATASETS, SPLITS, read_named, read_rows
from dimkrum.simulation.data.subwords import SubwordTokenizer
from dimkrum.simulation.data.text import SplitTexts, Tokenizer, Vocabulary, split_words
from dimkrum.simulation.data.vectors import read_vectors
from dimkrum.simulation.one_run.config import RunConfig


class _Recipe(NamedTuple):
    """The settings that decide a prepared data set."""

    dataset: str
    test_file: str | None
    text_column: str
    label_column: str
    train_size: int | None
    test_size: int | None
    vocab_size: int
    max_length: int
    trigger: str | None
    pretrained_model: str | None


def paraphrase_paths(folder: Path, dataset: str) -> list[Path]:
    """Where the paraphrases of the training and the test set lie."""
    return [folder / Path(dataset).name / f"syntactic_{split}.parquet" for split in SPLITS]


class DataLibrary:
    """Loads data sets from `data_dir`, or from the Hugging Face Hub if there is none.

    HiddenKiller's paraphrases come from `paraphrase_dir`, by default `data_dir`.
    """

    def __init__(self, data_dir: Path | str | None = None, paraphrase_dir: Path | str | None = None) -> None:
        self.data_dir = Path(data_dir) if data_dir else None
        self.paraphrase_dir = Path(paraphrase_dir) if paraphrase_dir else self.data_dir
        for folder in (self.data_dir, self.paraphrase_dir):
            if folder and not folder.is_dir():
                raise SetupError(f"There is no folder {folder}. Check the path.")
        self._prepared: dict[tuple[object, ...], Dataset] = {}

    def lacks_paraphrases(self, config: RunConfig) -> bool:
        """Whether the run's attack needs paraphrases that are not here."""
        return config.make_attack().needs_paraphrases and not self._paraphrase_files(config)

    def load(self, config: RunConfig) -> Dataset:
        """The run's data, checked against its other settings."""
        recipe = _Recipe(*(getattr(config, name) for name in _Recipe._fields))
        if recipe not in self._prepared:
            self._prepared[recipe] = _prepare(self.read(config), config)
        data = self._prepared[recipe]
        needs_paraphrases = config.make_attack().needs_paraphrases
        key = (recipe, needs_paraphrases, config.vectors_file, config.model_options.get("embedding_dim"))
        if key not in self._prepared:
            if needs_paraphrases:
                data = self._with_paraphrases(data, config)
            if config.vectors_file:
                data = _with_vectors(data, config)
            self._prepared[key] = data
        if len(data.train.labels) < config.clients:
            raise SetupError(
                f"{config.dataset} has {len(data.train.labels)} training rows for {config.clients} clients. "
                "Use more rows or fewer clients."
            )
        data.class_of(config.target_label)
        return self._prepared[key]

    def read(self, config: RunConfig) -> Corpus:
        """The run's texts or images, before any preprocessing."""
        if config.dataset == GENERATED:
            return generate_corpus()
        if config.dataset in NAMED_DATASETS:
            return read_named(config.dataset, self.data_dir)
        test_file = Path(config.test_file) if config.test_file else None
        return read_corpus(Path(config.dataset), test_file, config.text_column, config.label_column)

    def _paraphrase_files(self, config: RunConfig) -> list[Path]:
        paths = paraphrase_paths(self.paraphrase_dir, config.dataset) if self.paraphrase_dir else []
        return paths if all(path.is_file() for path in paths) else []

    def _with_paraphrases(self, data: Dataset, config: RunConfig) -> Dataset:
        if not (paths := self._paraphrase_files(config)):
            train_path, test_path = paraphrase_paths(self.paraphrase_dir or Path("FOLDER"), config.dataset)
            raise SetupError(
                f"HiddenKiller needs the paraphrases {train_path} and {test_path.name}. Write them with "
                "`dimkrum paraphrase`, and give their folder with --paraphrase-dir."
            )
        assert data.vocabulary is not None
        rows = [read_rows(path, "text", len(data.classes)) for path in paths]
        train, test = (
            _encode(split.sample(size), data.vocabulary, config)
            for split, size in zip(rows, (config.train_size, config.test_size), strict=True)
        )
        described = data.fingerprints | fingerprints("paraphrases", *rows)
        return replace(data, paraphrases=(train, test), fingerprints=described)


def _prepare(corpus: Corpus, config: RunConfig) -> Dataset:
    train, test = corpus.train.sample(config.train_size), corpus.test.sample(config.test_size)
    described = (corpus.source, fingerprints("corpus", corpus.train, corpus.test), corpus.classes)
    if config.reads == "images":
        return Dataset(*described, Split.of_images(train), Split.of_images(test))
    if source := config.pretrained_model:
        tokenizer = SubwordTokenizer(source)
        splits = _encode(train, tokenizer, config), _encode(test, tokenizer, config)
        marks = described[1] | {f"model {source}": tokenizer.fingerprint}
        return Dataset(corpus.source, marks, corpus.classes, *splits, tokenizer)
    texts = SplitTexts.of(train.items)
    # Every attack's trigger is kept in every run, so that runs with one seed share their vocabulary.
    triggers = split_words(" ".join([*STANDARD_TRIGGERS, config.trigger or ""]))
    vocabulary = Vocabulary.most_common(texts, config.vocab_size, reserved=triggers)
    encoded = Split(vocabulary.encode(texts, config.max_length), train.labels)
    return Dataset(*described, encoded, _encode(test, vocabulary, config), vocabulary)


def _encode(rows: Rows, tokenizer: Tokenizer, config: RunConfig) -> Split:
    return Split(tokenizer.encode_texts(rows.items, config.max_length), rows.labels)


def _with_vectors(data: Dataset, config: RunConfig) -> Dataset:
    if not isinstance(data.vocabulary, Vocabulary) or "embedding_dim" not in config.model_options:
        raise SetupError("vectors_file needs a text model that has the option embedding_dim.")
    path = Path(str(config.vectors_file))
    vectors = read_vectors(path, data.vocabulary, config.model_options["embedding_dim"])
    return replace(data, vectors=vectors, fingerprints=data.fingerprints | {path.name: vectors.fingerprint})
