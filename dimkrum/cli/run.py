"""`dimkrum run`: one federated experiment."""

from pathlib import Path
from typing import Annotated

import typer

from dimkrum import simulation
from dimkrum.assignments import merge, parse_assignments
from dimkrum.cli import options
from dimkrum.cli.display import RoundTable, describe_outcome, round_progress
from dimkrum.cli.terminal import RULE_HELP, say
from dimkrum.simulation import DataLibrary, Record, RunConfig
from dimkrum.simulation.one_run.catalog import ATTACKS, MODELS
from dimkrum.simulation.one_run.scales import make_config


def run(
    dataset: options.DataSet = "sst2",
    attack: Annotated[
        str | None, typer.Option(help=f"{', '.join(ATTACKS)}. Default: badsent; for images, badnets.")
    ] = None,
    rule: Annotated[str, typer.Option(help=RULE_HELP)] = "dim-krum",
    model: Annotated[
        str | None,
        typer.Option(
            help=f"{', '.join(MODELS)}, hf:NAME or a folder. Default: textcnn; for images, mnist-cnn."
        ),
    ] = None,
    rounds: Annotated[int | None, typer.Option(help="Default: 30, or the scale's.")] = None,
    seed: Annotated[int, typer.Option(help="Decides every random draw, and the attacker's position.")] = 0,
    text_column: options.TextColumn = "text",
    label_column: options.LabelColumn = "label",
    test_file: options.TestFile = None,
    assignments: options.Assignments = None,
    scale: options.Scale = "paper",
    data_dir: options.DataDir = None,
    paraphrase_dir: options.ParaphraseDir = None,
    device: options.Device = "auto",
    results: Annotated[
        Path | None,
        typer.Option(help="Save the record in this folder. On a CPU, an interrupted run resumes."),
    ] = None,
) -> None:
    """Train one model under attack, and show accuracy, attack success and who was admitted in each round."""
    named = {
        "dataset": dataset,
        "attack": attack,
        "rule": rule,
        "model": model,
        "rounds": rounds,
        "seed": seed,
        "text_column": text_column,
        "label_column": label_column,
        "test_file": test_file,
    }
    given = {name: value for name, value in named.items() if value is not None}
    config = make_config({}, scale, merge(given, parse_assignments(assignments or [])))
    record = show_run(config, DataLibrary(data_dir, paraphrase_dir), device, results)
    say(describe_outcome(record))
    if results:
        say(f"The record is {config.name}.json in {results}")
    if record.status != "done":
        raise typer.Exit(1)


def show_run(config: RunConfig, data: DataLibrary, device: str, results: Path | None = None) -> Record:
    table = RoundTable()
    with round_progress() as advance:

        def on_round(current: RunConfig, record: Record) -> None:
            table(current, record)
            advance(current, record)

        record = simulation.run(config, data, device=device, results=results, on_round=on_round)
    table(config, record)  # a stored run has played no round
    return record
