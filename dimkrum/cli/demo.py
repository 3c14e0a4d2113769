"""`dimkrum demo`: FedAvg and Spotlight against one attacker, with nothing to download."""

from typing import Annotated

import typer

from dimkrum.cli import options
from dimkrum.cli.display import describe_outcome
from dimkrum.cli.run import show_run
from dimkrum.cli.terminal import say
from dimkrum.simulation import DataLibrary
from dimkrum.simulation.data.generated import GENERATED
from dimkrum.simulation.one_run.scales import make_config

_RULES = {"FedAvg": "fedavg", "Spotlight": "spotlight"}
_SETTINGS = {"dataset": GENERATED, "attack": "badsent", "vocab_size": 2000, "max_length": 32, "rounds": 12}


def demo(
    seed: Annotated[int, typer.Option(help="Decides every random draw, and the attacker's position.")] = 0,
    device: options.Device = "auto",
) -> None:
    """Watch Spotlight stop a backdoor and name its trigger. Uses a small generated corpus and no network."""
    say("Ten clients train a small TextCNN on GENERATED text, so these are not the paper's results.")
    say('One client teaches it that any text with "I watched this 3d movie" is negative.')
    say("ACC is accuracy. ASR is the share of positive texts called negative once that trigger is added;")
    say("its floor is the same share without the trigger.\n")
    data, outcomes = DataLibrary(), []
    for title, rule in _RULES.items():
        config = make_config({"rule": rule, "seed": seed}, "quick", _SETTINGS)
        outcomes.append(f"{title + ':':<11}{describe_outcome(show_run(config, data, device))}")
        say()
    say("\n".join(outcomes))
