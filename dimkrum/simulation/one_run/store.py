"""A folder of run records."""

from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from dimkrum.errors import SetupError
from dimkrum.simulation.data.dataset import Dataset
from dimkrum.simulation.one_run.config import RunConfig, settings_key
from dimkrum.simulation.one_run.records import Record
from dimkrum.storage import replacing


class Store:
    """Records lie in the folder. What is bulky and can be made again lies in its `cache`, which git ignores.

    Records are found by their settings and revisions, and not by their file names. So they still count when
    a later version adds a setting, and stop counting when it revises one of their algorithms.

    Several processes may share the folder, if each does a run only while it holds that run's `claim`.
    """

    def __init__(self, folder: Path | str) -> None:
        self.folder = Path(folder)
        self._cache = self.folder / "cache"
        self._paths: dict[tuple[str, int], Path] = {}
        self._records: dict[tuple[str, int], Record] = {}
        self._outdated: set[tuple[str, int]] = set()
        self._claims: dict[str, BaseFileLock] = {}
        for path in sorted([*self.folder.glob("*.json"), *self._cache.glob("*.json")]):
            self._read(path)

    def records(self) -> list[Record]:
        return list(self._records.values())

    def get(self, config: RunConfig) -> Record | None:
        return self._records.get((config.key, config.seed))

    def is_finished(self, config: RunConfig) -> bool:
        """A run that diverged has its result. One that failed, perhaps for want of memory, has none."""
        record = self.get(config)
        return record is not None and record.status != "failed"

    def is_outdated(self, config: RunConfig) -> bool:
        """Whether the run has a record from another revision of its algorithms."""
        return (config.key, config.seed) in self._outdated

    def path_of(self, config: RunConfig) -> Path:
        folder = self._cache if config.measure == "aaa-features" else self.folder
        return self._paths.get((config.key, config.seed), folder / f"{config.name}.json")

    def checkpoint_path(self, config: RunConfig) -> Path:
        return self._cache / f"{config.name}.npz"

    def create(self) -> None:
        """Make the folders, so that one that cannot be written is found out before any training."""
        self._cache.mkdir(parents=True, exist_ok=True)
        (self._cache / ".gitignore").write_text("*\n")

    def claim(self, config: RunConfig, *, wait: bool) -> bool:
        """Reserve a run until `release` or the end of this process. False if another process has it.

        The run may have been finished meanwhile, so ask `is_finished` afterwards.
        """
        lock = FileLock(self._cache / f"{config.name}.lock")
        try:
            lock.acquire(blocking=wait)
        except Timeout:
            return False
        self._claims[config.name] = lock
        self._refresh(config)
        return True

    def release(self, config: RunConfig) -> None:
        if lock := self._claims.pop(config.name, None):
            lock.release()

    def check_same_data(self, dataset: str, data: Dataset) -> None:
        """Refuse to put runs on different data under one name, where a report would average them."""
        for record in self._records.values():
            counts = record.config["dataset"] == dataset and record.status != "failed"
            if counts and (parts := data.differences(record.data)):
                part = parts[0]
                raise SetupError(
                    f"{self.folder} holds runs on other {dataset} data: their {part} has the fingerprint "
                    f"{record.data['fingerprints'][part]} ({record.data['source']}), and yours has "
                    f"{data.fingerprints[part]} ({data.source}). Use another --results folder."
                )

    def save(self, config: RunConfig, record: Record) -> None:
        """Store the record, unless it is a failure and the run has a result."""
        if record.status == "failed":
            self._refresh(config)
            if self.is_finished(config):
                return
        with replacing(self.path_of(config)) as partial:
            partial.write_text(record.to_json(), encoding="utf-8")
        self._records[config.key, config.seed] = record
        if record.status != "failed":
            # The pattern also takes any copy that a kill left half written.
            for path in self._cache.glob(f"*{self.checkpoint_path(config).name}*"):
                path.unlink(missing_ok=True)

    def _refresh(self, config: RunConfig) -> None:
        if (path := self.path_of(config)).exists():
            self._read(path)

    def _read(self, path: Path) -> None:
        record = Record.read(path)
        seed = record.config["seed"]
        try:
            config = RunConfig.from_record(record.config)
        except SetupError:  # it names a class that is not part of the package
            key = settings_key(record.config, record.revisions)
        else:
            key = config.key_at(record.revisions)
            if key != config.key:
                self._outdated.add((config.key, seed))
        run = (key, seed)
        if run not in self._records or self._records[run].status == "failed":
            self._paths[run], self._records[run] = path, record
