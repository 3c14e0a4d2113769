"""Carrying one run from its first round, or from a checkpoint, to its record."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

import torch

from dimkrum.errors import SetupError
from dimkrum.ops.backends import why_unavailable
from dimkrum.rules import Rule
from dimkrum.simulation.data.dataset import Dataset
from dimkrum.simulation.one_run.config import RunConfig
from dimkrum.simulation.one_run.federation import Diverged, Federation
from dimkrum.simulation.one_run.records import Record, describe_environment
from dimkrum.simulation.one_run.tasks import return_trainer
from dimkrum.storage import load_state, save_state

CHECKPOINT_VERSION = 1
CHECKPOINT_SHARE = 0.02
"""Of a run's time. Writing one after every round would take up to a fifth."""

OnRound = Callable[[RunConfig, Record], None]
"""Called after each round, with the record so far."""


def choose_device(name: str) -> torch.device:
    """The name "auto" gives a GPU if there is one, and Triton to drive it."""
    if name == "auto":
        name = "cuda" if torch.cuda.is_available() and not why_unavailable("triton") else "cpu"
    if name == "cpu":
        return torch.device(name)
    kind, _, index = name.partition(":")
    if kind != "cuda" or (index or "0") not in map(str, range(torch.cuda.device_count())):
        raise SetupError(
            f"There is no device {name!r}: PyTorch sees {torch.cuda.device_count()} CUDA GPUs. "
            "Choose auto, cpu, cuda or cuda:N."
        )
    if reason := why_unavailable("triton"):
        raise SetupError(f"Cannot train on {name}: {reason}. Install it, or use --device cpu.")
    return torch.device(name)


@dataclass(frozen=True, kw_only=True)
class RunJob:
    """All that a process needs for one run. It reads no data files, so it may be on another machine."""

    config: RunConfig
    data: Dataset
    rule: Rule
    device: torch.device
    checkpoint: Path | None = None
    """Written between rounds on a CPU. On a GPU, writing one would take longer than the round."""
    deadline: float | None = None
    """No round starts after this `time.time()`."""

    def run(self, on_round: OnRound | None = None) -> Record | None:
        """None if the deadline came first."""
        run = RunInProgress(self)
        while not run.is_over:
            if self.is_late:
                run.save()
                return None
            run.play_round(on_round)
        run.return_trainer()
        return run.record

    @property
    def is_late(self) -> bool:
        return self.deadline is not None and time.time() > self.deadline

    def attempt(self, on_round: OnRound | None = None) -> Record | None:
        """As `run`, but an exception becomes a record, so that a grid can go on."""
        try:
            return self.run(on_round)
        except Exception as error:
            return self.failure(f"{type(error).__name__}: {error}")

    def failure(self, reason: str) -> Record:
        record = self.new_record({"device": self.device.type})
        record.status, record.error = "failed", reason[:500]
        return record

    def new_record(self, environment: dict[str, object]) -> Record:
        config = self.config
        return Record(
            config=config.describe(),
            revisions=config.revisions,
            data=self.data.describe(),
            attackers=config.attacker_positions,
            environment=environment,
        )


class RunInProgress:
    """A job's federation, and its record so far. `beside` is as for `Federation`."""

    def __init__(self, job: RunJob, beside: Federation | None = None) -> None:
        started = time.perf_counter()
        self.job, self._checkpoint = job, job.checkpoint if job.device.type == "cpu" else None
        self.federation = Federation(job.config, job.data, job.rule, job.device, beside)
        self.record = self._resume() or job.new_record(describe_environment(job.device))
        self.record.trigger = self.federation.trigger
        self._seconds = self.record.seconds + time.perf_counter() - started
        self._rounds_saved, self._save_due = len(self.record.rounds), 0.0

    @property
    def is_over(self) -> bool:
        return self.record.status == "diverged" or len(self.record.rounds) == self.job.config.rounds

    def play_round(self, on_round: OnRound | None, honest_are_trained: bool = False) -> None:
        record, federation, started = self.record, self.federation, time.perf_counter()
        try:
            record.rounds.append(federation.play_round(len(record.rounds) + 1, honest_are_trained))
        except Diverged as error:
            record.status, record.error = "diverged", str(error)
        self._seconds += time.perf_counter() - started
        record.trainer, record.seconds = federation.trainer.name, round(self._seconds, 2)
        if not self.is_over and self._seconds >= self._save_due:
            self.save()
        if on_round and record.status != "diverged":
            try:
                on_round(self.job.config, record)
            except BaseException:  # a caller's way to stop a run
                if not self.is_over:
                    self.save()
                raise

    def return_trainer(self) -> None:
        return_trainer(self.federation.trainer, self.job.config, self.job.data, self.job.device)

    def save(self) -> None:
        if self._checkpoint and self._rounds_saved < len(self.record.rounds):
            started = time.perf_counter()
            state = {"version": CHECKPOINT_VERSION, "record": self.record.to_json()}
            save_state(self._checkpoint, state | self.federation.state_dict())
            self._rounds_saved = len(self.record.rounds)
            self._save_due = self._seconds + (time.perf_counter() - started) / CHECKPOINT_SHARE

    def _resume(self) -> Record | None:
        """Load the checkpoint, if there is one that this run can continue exactly."""
        job, path = self.job, self._checkpoint
        if not (path and path.exists()):
            return None
        try:
            state = load_state(path)
        except ValueError as error:
            raise SetupError(f"{path} is damaged. Delete it to start this run again.") from error
        if state.get("version") != CHECKPOINT_VERSION:
            return None
        record = Record.from_json(state["record"])
        # The weights differ in number if the model's class was edited, or counted frozen ones.
        if job.data.differences(record.data) or state["weights"].shape != self.federation.weights.shape:
            return None
        record.data, record.revisions = job.data.describe(), job.config.revisions
        self.federation.load_state_dict(state)
        return record
