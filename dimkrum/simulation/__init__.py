"""Federated training under attack: the paper's experiments, and your own. See docs/experiments.md."""

from dimkrum.simulation.attacks import Attack, Backdoor
from dimkrum.simulation.config import RunConfig
from dimkrum.simulation.data.library import DataLibrary
from dimkrum.simulation.records import Record, RoundResult
from dimkrum.simulation.settings import SetupError
from dimkrum.simulation.single import run

__all__ = ["Attack", "Backdoor", "DataLibrary", "Record", "RoundResult", "RunConfig", "SetupError", "run"]
