"""A folder of run records."""

from pathlib import Path

from dimkrum.simulation.config import RunConfig, settings_key
from dimkrum.simulation.data.dataset import Dataset
from dimkrum.simulation.records import Record
from dimkrum.simulation.settings import SetupError
from dimkrum.storage import replacing


class Store:
    """Records lie in the folder. What is bulky and can be made again lies in its `cache`, which git ignores.

    Records are found by their settings, and not by their file names. So they still count when a later
    version adds a setting, which they are taken to have at its default.
    """

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self._cache = self.folder / "cache"
        self._paths: dict[tuple[str, int], Path] = {}
        self._records: dict[tuple[str, int], Record] = {}
        for path in sorted([*self.folder.glob("*.json"), *self._cache.glob("*.json")]):
            record = Record.read(path)
            try:
                key = RunConfig.from_settings(record.config).key
            except SetupError:  # it names a class that is not part of the package
                key = settings_key(record.config)
            run = (key, record.config["seed"])
            if run not in self._records or self._records[run].status == "failed":
                self._paths[run], self._records[run] = path, record

    def records(self) -> list[Record]:
        return list(self._records.values())

    def get(self, config: RunConfig) -> Record | None:
        return self._records.get((config.key, config.seed))

    def is_finished(self, config: RunConfig) -> bool:
        """A run that diverged has its result. One that failed, perhaps for want of memory, has none."""
        record = self.get(config)
        return record is not None and record.status != "failed"

    def path_of(self, config: RunConfig) -> Path:
        folder = self._cache if config.measure == "aaa-features" else self.folder
        return self._paths.get((config.key, config.seed), folder / f"{config.name}.json")

    def checkpoint_path(self, config: RunConfig) -> Path:
        return self._cache / f"{config.name}.npz"

    def create(self) -> None:
        """Make the folders, so that one that cannot be written is found out before any training."""
        self._cache.mkdir(parents=True, exist_ok=True)
        (self._cache / ".gitignore").write_text("*\n")

    def check_same_data(self, dataset: str, data: Dataset) -> None:
        """Refuse to put runs on different data under one name, where a report would average them."""
        for record in self._records.values():
            if record.config["dataset"] == dataset and record.status != "failed":
                for part, earlier in record.data["fingerprints"].items():
                    if data.fingerprints.get(part, earlier) != earlier:
                        raise SetupError(
                            f"{self.folder} holds runs on other {dataset} data: their {part} has the "
                            f"fingerprint {earlier} ({record.data['source']}), and yours has "
                            f"{data.fingerprints[part]} ({data.source}). Use another --results folder."
                        )

    def save(self, config: RunConfig, record: Record) -> None:
        with replacing(self.path_of(config)) as partial:
            partial.write_text(record.to_json(), encoding="utf-8")
        self._records[config.key, config.seed] = record
        if record.status != "failed":
            # The pattern also takes any copy that a kill left half written.
            for path in self._cache.glob(f"*{self.checkpoint_path(config).name}*"):
                path.unlink(missing_ok=True)
