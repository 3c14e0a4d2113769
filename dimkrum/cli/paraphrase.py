"""`dimkrum paraphrase`: the files that HiddenKiller reads."""

from functools import partial
from pathlib import Path
from typing import Annotated

import typer
from rich.progress import Progress

from dimkrum.cli import options
from dimkrum.cli.terminal import say
from dimkrum.simulation import DataLibrary, RunConfig
from dimkrum.simulation.data.paraphrase import (
    DOWNLOAD_NOTICE,
    check_requirements,
    load_scpn,
    write_paraphrases,
)
from dimkrum.simulation.one_run.jobs import choose_device
from dimkrum.simulation.one_run.library import paraphrase_paths


def paraphrase(
    output: Annotated[Path, typer.Option(help="The folder to write to. Runs take it as --paraphrase-dir.")],
    dataset: options.DataSet = "sst2",
    text_column: options.TextColumn = "text",
    label_column: options.LabelColumn = "label",
    test_file: options.TestFile = None,
    data_dir: options.DataDir = None,
    limit: Annotated[int | None, typer.Option(min=1, help="At most this many rows of each split.")] = None,
    model_dir: Annotated[Path, typer.Option(help="Where OpenAttack keeps its downloads.")] = Path(
        "~/.cache/dimkrum/openattack"
    ),
    device: options.Device = "auto",
    yes: Annotated[bool, typer.Option("--yes", help="Agree to the download without being asked.")] = False,
) -> None:
    """Write syntactic paraphrases for the HiddenKiller attack, with OpenAttack's SCPN.

    Needs the 'paraphrase' extra, Python 3.11, Java and a download of about 760 MB, which it asks for first.
    """
    config = RunConfig(
        dataset=dataset,
        text_column=text_column,
        label_column=label_column,
        test_file=test_file,
        attack="hiddenkiller",
    )
    paths = paraphrase_paths(output, dataset)
    if all(path.exists() for path in paths):
        say(f"{paths[0].parent} has its paraphrases already. Delete them to write new ones.")
        return
    chosen_device = choose_device(device)
    check_requirements()
    corpus = DataLibrary(data_dir).read(config)
    say(f"{DOWNLOAD_NOTICE} They go to {model_dir}.")
    if not yes:
        typer.confirm("Go on?", abort=True)
    paraphraser = load_scpn(model_dir.expanduser(), chosen_device)
    for path, split in zip(paths, (corpus.train, corpus.test), strict=True):
        if path.exists():
            say(f"Keeping {path}.")
            continue
        rows = split.sample(limit)
        with Progress(transient=True) as progress:
            task = progress.add_task(path.name, total=len(rows.items))
            written = write_paraphrases(rows, paraphraser, path, partial(progress.advance, task))
        say(f"Wrote {written:,} paraphrases to {path}; {len(rows.items) - written:,} texts failed.")
