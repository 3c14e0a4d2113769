"""`dimkrum aggregate`: one round over files, for people with their own server."""

import hashlib
import json
import re
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import asdict
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from dimkrum import files
from dimkrum.assignments import parse_assignments
from dimkrum.cli.paths import check_paths, writes_folder
from dimkrum.cli.terminal import RULE_HELP, say
from dimkrum.cli.uploads import Upload, find_files, name_clients
from dimkrum.errors import SetupError
from dimkrum.integrations.base_model import ADAPTER_CONFIG, base_of, equip
from dimkrum.integrations.round_state import Resumed, counted_once
from dimkrum.integrations.rounds import Inbox
from dimkrum.ops.matrix import Progress as OnProgress
from dimkrum.options import check_name
from dimkrum.rules import FLTrust, Result, Rule, Spotlight, Suspect, make_rule
from dimkrum.rules.steps import innermost
from dimkrum.updates import ClientId, TooFewClientsError


def aggregate(
    clients: list[Path],
    output: Annotated[
        Path,
        typer.Option(help="The aggregate: a file, whose ending gives the format, or a folder like --global."),
    ],
    rule: Annotated[str, typer.Option(help=RULE_HELP)] = "dim-krum",
    assignments: Annotated[
        list[str] | None,
        typer.Option("--set", metavar="KEY=VALUE", help="A rule's option, such as f=2. May be repeated."),
    ] = None,
    kind: Annotated[
        str, typer.Option(help="What the files and the output hold: delta (differences) or weights.")
    ] = "delta",
    global_file: Annotated[
        Path | None,
        typer.Option("--global", help="The model that the updates apply to. Clients must match its shapes."),
    ] = None,
    base: Annotated[
        Path | None,
        typer.Option(help="For spotlight: the model under an adapter. Default: the one that --global names."),
    ] = None,
    words: Annotated[
        Path | None,
        typer.Option(help="For spotlight: a vocabulary file. Default: the tokenizer of --global or --base."),
    ] = None,
    final: Annotated[bool, typer.Option("--final", help="This is the last round: add no noise.")] = False,
    state: Annotated[
        Path | None, typer.Option(help="Carries the rule's memory between rounds. The first round makes it.")
    ] = None,
    round_number: Annotated[
        int | None,
        typer.Option(
            "--round",
            min=1,
            help="With --state: the next round, or the last to redo it. "
            "Default: the next, unless the files are the last round's, untouched.",
        ),
    ] = None,
    ids: Annotated[
        list[str] | None,
        typer.Option(
            "--id", help="A client's id, once for each file. Default: the file's name, less its ending."
        ),
    ] = None,
    id_pattern: Annotated[
        str | None,
        typer.Option(metavar="REGEX", help="Take ids from the paths, as in 'site[0-9]+' or '(\\w+)_round'."),
    ] = None,
    num_examples: Annotated[
        list[float] | None, typer.Option(help="A client's weight in fedavg, once for each file.")
    ] = None,
    buffers: Annotated[
        list[str] | None, typer.Option("--buffer", help="A key that is not trained. May be repeated.")
    ] = None,
    ties: Annotated[
        list[str] | None,
        typer.Option("--tie", metavar="KEY,KEY", help="Keys that are one tensor. May be repeated."),
    ] = None,
    are_patterns: Annotated[
        bool, typer.Option("--glob", help="CLIENTS are quoted patterns, such as 'uploads/*.pt'.")
    ] = False,
    in_place: Annotated[
        bool,
        typer.Option(
            "--in-place", help="Read the files without copying them. Only if nothing can write to them."
        ),
    ] = False,
    device: Annotated[str, typer.Option(help="cpu, or cuda or cuda:N to stream through a GPU.")] = "cpu",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, for scripts.")] = False,
) -> None:
    """Aggregate one round of client files, and show each client's score and verdict.

    CLIENTS are .safetensors, .npy, .npz or .pt files, or save_pretrained folders, one for each client.

    A file that is damaged, shares its id or does not match the others is rejected and the round goes on.
    """
    with _as_setup_errors():
        check_name(kind, ("delta", "weights"), "--kind")
        if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
            raise ValueError(f"--device must be cpu, cuda or cuda:N; got {device!r}")
        if round_number and not state:
            raise ValueError("--round needs --state")
        if FLTrust.name in rule.split("+"):
            raise ValueError(
                "fltrust trains on the server's own data, which files cannot do: call it from Python"
            )
        aggregator = make_rule(rule, **parse_assignments(assignments or []))
        found = find_files(clients, are_patterns)
        if are_patterns and (ids or num_examples):
            raise ValueError("--id and --num-examples follow the files' order, which --glob leaves open")
        named = name_clients(found, _one_each(ids, found, "--id"), id_pattern)
        claims = zip(named, _one_each(num_examples, found, "--num-examples"), strict=False)
        counts = {upload.id: count for upload, count in claims if upload.fault is None}
        uploads = list(dict.fromkeys(named))  # two patterns may find one file
        paths = {upload.id: upload.path for upload in uploads if upload.fault is None}
        is_folder = writes_folder(output, global_file, kind)
        base = _base(innermost(aggregator), global_file, base)
        check_paths(found, global_file, output, state, is_folder, {"--base": base, "--words": words})
        _give_words(innermost(aggregator), global_file, base, words)
        stamps = {path: files.stamp(path) for path in paths.values()}
        fingerprint = hashlib.sha256(repr(sorted(stamps.values())).encode()).hexdigest()
        keeping = state and counted_once(state, aggregator, list(paths), fingerprint, round_number)
        room = files.results_on_disk(aggregator) if is_folder else nullcontext()
        with keeping or nullcontext(Resumed(False, [])) as resumed, _progress_bar() as progress, room:
            result, metadata = _play(
                aggregator, uploads, counts, global_file, in_place,
                kind=kind, final=final, device=device, progress=progress,
                buffers=buffers or (), ties=[group.split(",") for group in ties or ()],
            )  # fmt: skip
            for id_, path in paths.items():
                if in_place and id_ not in result.rejected and files.stamp(path) != stamps[path]:
                    raise ValueError(f"{str(path)!r} changed while it was read, so nothing was written")
            if is_folder and global_file:
                files.save_folder(output, result.update, global_file)
            else:
                files.save(output, result.update, metadata)

    verdicts = _verdicts(uploads, result)
    if as_json:
        round_ = {"round": aggregator.rounds, "repeated": resumed.is_repeat}
        say(
            json.dumps({"rule": rule, **round_, "output": str(output), "clients": verdicts}, default=_as_json)
        )
    else:
        _print_table(verdicts)
        stage = f", round {aggregator.rounds}" + " again (counted once)" * resumed.is_repeat if state else ""
        used = f"{len(result.selected)} of {len(uploads)} clients"
        say(f"{rule}{stage}: {used} are in {_printable(str(output))}")
    if aggregator.remembers_clients and resumed.last_ids and paths.keys().isdisjoint(resumed.last_ids):
        print(
            "Note: no client has an id from the last round. If file names change with the round, "
            "the rule's memory needs --id or --id-pattern.",
            file=sys.stderr,
        )


@contextmanager
def _as_setup_errors() -> Iterator[None]:
    """The library raises these two for a caller's mistakes only."""
    try:
        yield
    except (ValueError, TypeError) as error:
        raise SetupError(str(error)) from None


def _base(rule: Rule, global_file: Path | None, base: Path | None) -> Path | None:
    if base or not (isinstance(rule, Spotlight) and global_file and (global_file / ADAPTER_CONFIG).exists()):
        return base
    if (found := base_of(global_file)) is None:
        raise ValueError(
            f"spotlight needs the embeddings of the model under the adapter {str(global_file)!r}, which is "
            f"not on this machine: pass its folder as --base"
        )
    return found


def _give_words(rule: Rule, global_file: Path | None, base: Path | None, words: Path | None) -> None:
    if isinstance(rule, Spotlight):
        rule.words = files.load_words(words) if words else rule.words
        equip(rule, global_file, base)
    elif base or words:
        raise ValueError("--base and --words are for --rule spotlight")


def _one_each(values: list[Any] | None, clients: Sequence[Path], option: str) -> list[Any]:
    if values and len(values) != len(clients):
        raise ValueError(
            f"{option} must be given once for each of the {len(clients)} files; got {len(values)}"
        )
    return values or []


@contextmanager
def _progress_bar() -> Iterator[OnProgress | None]:
    console = Console(stderr=True)
    if not console.is_terminal:
        yield None
        return
    columns = (TextColumn("pass over the files"), BarColumn(), TaskProgressColumn())
    with Progress(*columns, console=console, transient=True) as bar:
        task = bar.add_task("", total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def _play(
    rule: Rule,
    uploads: Sequence[Upload],
    counts: dict[Any, object],
    global_file: Path | None,
    in_place: bool,
    **options: Any,
) -> tuple[Result, dict[str, str]]:
    """The round's result, and the metadata for its output."""
    global_weights = global_file and files.load(global_file, max_bytes=sys.maxsize)  # the server's own
    paths: dict[ClientId, Path] = {upload.id: upload.path for upload in uploads if upload.fault is None}
    updates, rejected = files.load_clients(paths, like=global_file, in_place=in_place)
    try:
        result = Inbox(updates, rejected, counts).aggregate(rule, global_weights=global_weights, **options)
        valid = [update for id_, update in updates.items() if id_ not in result.rejected]
        return result, files.common_metadata(valid, global_weights)
    except TooFewClientsError as error:
        reasons = ((upload.path, upload.fault or error.rejected.get(upload.id)) for upload in uploads)
        lines = "".join(f"\n  {str(path)!r}: {reason}" for path, reason in reasons if reason)
        raise ValueError(f"{error.args[0]}, so nothing was written{lines}") from None
    except (ValueError, TypeError) as error:
        message = re.sub(r'kind="(delta|weights)"', r"--kind \1", str(error))
        raise ValueError(message.replace("global_weights", "--global")) from None


def _verdicts(uploads: Sequence[Upload], result: Result) -> list[dict[str, Any]]:
    verdicts = dict.fromkeys(result.selected, "selected") | dict.fromkeys(result.rejected, "rejected")
    return [
        {
            "id": id_,
            "file": str(path),
            "verdict": "rejected" if fault else verdicts.get(id_, "left out"),
            "score": None if fault else result.scores.get(id_),
            "reason": fault or result.rejected.get(id_),
            "suspect": None if fault else result.suspects.get(id_),
        }
        for path, id_, fault in uploads
    ]


def _print_table(verdicts: list[dict[str, Any]]) -> None:
    names = [_printable(client["id"]) for client in verdicts]
    width = max(map(len, ["client", *names]))
    say(f"{'client':<{width}}  {'score':>11}  verdict")
    for name, client in zip(names, verdicts, strict=True):
        score = "-" if client["score"] is None else f"{client['score']:.5g}"
        reason = f": {_printable(client['file'])}: {client['reason']}" if client["reason"] else ""
        suspect = f"; suspect: {client['suspect']}" if client["suspect"] else ""
        say(f"{name:<{width}}  {score:>11}  {client['verdict']}{reason}{suspect}")


def _as_json(suspect: Suspect) -> dict[str, Any]:
    return asdict(suspect) | {"strength": min(float(suspect.strength), sys.float_info.max)}  # never infinite


def _printable(name: str) -> str:
    """A client may choose its file's name, and with it forge a line or steer the terminal."""
    return name if name.isprintable() else ascii(name)
