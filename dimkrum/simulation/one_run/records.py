"""What a run leaves behind: one small JSON file."""

import json
import math
import platform
from collections.abc import Sequence
from dataclasses import dataclass, field, fields
from itertools import takewhile
from pathlib import Path
from typing import Any, Literal

import numpy as np
import torch

from dimkrum import __version__
from dimkrum.errors import SetupError
from dimkrum.simulation.one_run.evidence import Suspects, pack_suspects, unpack_suspects

RECORD_VERSION = 4
"""Version 3 lacks `sampled`; 2 also `trigger`, `suspects` and `scores`; 1 also `revisions` and row order."""
CHANCE_MARGIN = 5.0
"""Points of ACC."""


@dataclass(frozen=True, kw_only=True)
class RoundResult:
    """The global model after one round. Scores are percentages."""

    acc: float
    asr: float | None = None
    """None if the attack has no target."""
    floor: float | None = None
    """The ASR of the same test examples without the trigger. None if there is no trigger."""
    sampled: list[int] | None = None
    """The clients that took part. None if all did."""
    admitted: list[int]
    """The clients whose updates the rule used."""
    rejected: list[int] | None = None
    """The clients whose updates were malformed, if any."""
    suspects: Suspects | None = None
    """Client -> why the rule distrusts it, if it distrusts any."""
    scores: list[float | None] | None = None
    """The evidence against each client in the round, to three digits. None if the rule names no suspects."""
    measured: Any = None
    """What the config's `measure` asks for."""

    @property
    def backdoored(self) -> bool | None:
        return None if self.asr is None else self.asr > (100 + (self.floor or 0)) / 2


@dataclass(kw_only=True)
class Record:
    status: Literal["done", "diverged", "failed"] = "done"
    error: str | None = None
    config: dict[str, Any]
    revisions: dict[str, int] = field(default_factory=dict)
    """Of the model, attack, rule and data preparation. One that is not listed is 1."""
    data: dict[str, Any]
    attackers: list[int]
    trigger: list[str] | None = None
    """The words that the attack inserts, if it inserts any."""
    environment: dict[str, Any]
    trainer: str | None = None
    seconds: float = 0.0
    rounds: list[RoundResult] = field(default_factory=list)

    def clients_in(self, result: RoundResult) -> Sequence[int]:
        return range(self.config["clients"]) if result.sampled is None else result.sampled

    @property
    def backdoored(self) -> bool | None:
        """Whether the last ASR is nearer 100 than its floor. Outcomes are bistable, so means mislead."""
        return self.rounds[-1].backdoored

    @property
    def lifespan(self) -> int | None:
        """For how many rounds in a row after the attack's end the model stays backdoored.

        None if there is no such round, or no backdoor to lose. If it spans them all, it is a lower bound.
        """
        end = self.config.get("attack_end")
        if not (end and end < len(self.rounds) and self.rounds[end - 1].backdoored):
            return None
        return len(list(takewhile(lambda result: result.backdoored, self.rounds[end:])))

    @property
    def outlasts_run(self) -> bool | None:
        """Whether the `lifespan` was cut short by the last round."""
        if self.lifespan is None:
            return None
        return self.config["attack_end"] + self.lifespan == len(self.rounds)

    @property
    def at_chance(self) -> bool:
        """Whether the model ended up useless, in which case a low ASR is no defence."""
        return self.rounds[-1].acc < self.data["chance"] + CHANCE_MARGIN

    @property
    def attacked_rounds(self) -> list[RoundResult]:
        """Those of the attack in which an attacker took part."""
        during = self.rounds[self.config.get("attack_start", 1) - 1 : self.config.get("attack_end")]
        return [result for result in during if not set(self.attackers).isdisjoint(self.clients_in(result))]

    @property
    def attacker_admissions(self) -> int:
        """The number of attacked rounds in which an attacker was admitted."""
        return sum(not set(self.attackers).isdisjoint(result.admitted) for result in self.attacked_rounds)

    @property
    def late_honest_clients(self) -> set[int]:
        """Those that took part in the last third of the rounds."""
        return {client for result in self._late_rounds for client in self.clients_in(result)} - {
            *self.attackers
        }

    @property
    def shut_out(self) -> list[int]:
        """The honest clients that took part in the last third of the rounds, and were left out of all."""
        return sorted(self.late_honest_clients - {c for result in self._late_rounds for c in result.admitted})

    @property
    def _late_rounds(self) -> list[RoundResult]:
        return self.rounds[-math.ceil(len(self.rounds) / 3) :]

    @property
    def honest_updates(self) -> int:
        return sum(len({*self.clients_in(result)} - {*self.attackers}) for result in self.rounds)

    @property
    def honest_admissions(self) -> int:
        return sum(client not in self.attackers for result in self.rounds for client in result.admitted)

    @property
    def false_alarms(self) -> int | None:
        """The honest updates whose client was a suspect. None if the record holds no evidence at all."""
        if not any(result.scores or result.suspects for result in self.rounds):
            return None
        return sum(client not in self.attackers for result in self.rounds for client in result.suspects or ())

    @property
    def trigger_words_named(self) -> list[str] | None:
        """Those named against an attacker. None without evidence, an attacker or inserted words."""
        if self.false_alarms is None or not (self.trigger and self.attackers):
            return None
        named = {
            word
            for result in self.rounds
            for client, suspect in (result.suspects or {}).items()
            if client in self.attackers
            for word in suspect.words
        }
        return [word for word in self.trigger if word in named]

    def to_json(self) -> str:
        """One line for each part, with the rounds stored by column and empty columns left out."""
        parts = {"version": RECORD_VERSION, **{part.name: getattr(self, part.name) for part in fields(self)}}
        del parts["rounds"]
        for column in fields(RoundResult):
            values = [getattr(result, column.name) for result in self.rounds]
            if any(value is not None for value in values):
                parts[column.name] = pack_suspects(values) if column.name == "suspects" else values
        lines = (f'"{name}":{json.dumps(part, separators=(",", ":"))}' for name, part in parts.items())
        return "{\n" + ",\n".join(lines) + "\n}\n"

    @classmethod
    def from_json(cls, text: str) -> "Record":
        parts = dict(json.loads(text))
        if (version := parts.pop("version", None)) not in range(1, RECORD_VERSION + 1):
            raise ValueError(f"it has version {version}, and this dimkrum reads up to {RECORD_VERSION}")
        columns = {
            column.name: parts.pop(column.name) for column in fields(RoundResult) if column.name in parts
        }
        if "suspects" in columns:
            columns["suspects"] = unpack_suspects(columns["suspects"])
        rows = zip(*columns.values(), strict=True)
        return cls(**parts, rounds=[RoundResult(**dict(zip(columns, row, strict=True))) for row in rows])

    @classmethod
    def read(cls, path: Path) -> "Record":
        try:
            return cls.from_json(path.read_text(encoding="utf-8-sig"))
        except (LookupError, TypeError, ValueError) as error:
            raise SetupError(f"{path} is not a run record ({error}). Move it out of that folder.") from None


def hardware_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    cpu_info = Path("/proc/cpuinfo")
    lines = cpu_info.read_text().splitlines() if cpu_info.exists() else []
    names = (line.partition(":")[2].strip() for line in lines if line.startswith("model name"))
    return next(names, platform.processor() or platform.machine())


def describe_environment(device: torch.device) -> dict[str, Any]:
    return {
        "dimkrum": __version__,
        "python": platform.python_version(),
        "torch": str(torch.__version__),
        "numpy": np.__version__,
        "device": device.type,
        "hardware": hardware_name(device),
        "simd": torch.backends.cpu.get_cpu_capability(),  # virtual machines give many CPUs one name
        "threads": torch.get_num_threads(),
    }
