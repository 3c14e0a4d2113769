"""Federated training under attack: the paper's experiments, and your own. See docs/experiments.md."""

from dimkrum.errors import SetupError
from dimkrum.simulation.attacks import Attack, Backdoor
from dimkrum.simulation.one_run.config import RunConfig
from dimkrum.simulation.one_run.library import DataLibrary
from dimkrum.simulation.one_run.records import Record, RoundResult
from dimkrum.simulation.one_run.single import run

__all__ = ["Attack", "Backdoor", "DataLibrary", "Record", "RoundResult", "RunConfig", "SetupError", "run"]
