"""`dimkrum aggregate`: one round over files, for people with their own server."""

import hashlib
import json
import re
import sys
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Annotated, Any

import typer
from rich.console import Console
from rich.progress import BarColumn, Progress, TaskProgressColumn, TextColumn

from dimkrum import files
from dimkrum.cli.display import say
from dimkrum.cli.round_state import Resumed, counted_once
from dimkrum.integrations.rounds import Inbox
from dimkrum.ops.matrix import Progress as OnProgress
from dimkrum.rules import RULES, Result, Rule, make_rule
from dimkrum.simulation import SetupError
from dimkrum.simulation.settings import check_name, parse_assignments
from dimkrum.updates import ClientId, TooFewClientsError


def aggregate(
    clients: list[Path],
    output: Annotated[Path, typer.Option(help="The aggregate, in the format of the name's ending.")],
    rule: Annotated[str, typer.Option(help=f"{', '.join(RULES)}.")] = "dim-krum",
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
        list[str] | None, typer.Option("--buffer", help="A key that gets no noise. May be repeated.")
    ] = None,
    ties: Annotated[
        list[str] | None,
        typer.Option("--tie", metavar="KEY,KEY", help="Keys that are one tensor. May be repeated."),
    ] = None,
    device: Annotated[str, typer.Option(help="cpu, or cuda or cuda:N to stream through a GPU.")] = "cpu",
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object, for scripts.")] = False,
) -> None:
    """Aggregate one round of client files, and show each client's score and verdict.

    CLIENTS are .safetensors, .npy, .npz or .pt files, one for each client.

    A file that is damaged, or does not match the others, is rejected and the round goes on.
    """
    with _as_setup_errors():
        check_name(kind, ("delta", "weights"), "--kind")
        if not re.fullmatch(r"cpu|cuda(:\d+)?", device):
            raise ValueError(f"--device must be cpu, cuda or cuda:N; got {device!r}")
        if round_number and not state:
            raise ValueError("--round needs --state")
        aggregator = make_rule(rule, **parse_assignments(assignments or []))
        paths = _name_clients(clients, ids, id_pattern)
        counts = dict(zip(paths, _one_each(num_examples, clients, "--num-examples"), strict=False))
        _check_paths(clients, global_file, output, state)
        stamps = {path: _stamp(path) for path in clients}
        fingerprint = hashlib.sha256(repr(sorted(stamps.values())).encode()).hexdigest()
        keeping = state and counted_once(state, aggregator, list(paths), fingerprint, round_number)
        with keeping or nullcontext(Resumed(False, [])) as resumed, _progress_bar() as progress:
            result = _play(
                aggregator, paths, counts, global_file,
                kind=kind, final=final, device=device, progress=progress,
                buffers=buffers or (), ties=[group.split(",") for group in ties or ()],
            )  # fmt: skip
            for id_, path in paths.items():
                if id_ not in result.rejected and _stamp(path) != stamps[path]:
                    raise ValueError(f"{str(path)!r} changed while it was read, so nothing was written")
            files.save(output, result.update)

    verdicts = _verdicts(paths, result)
    if as_json:
        round_ = {"round": aggregator.rounds, "repeated": resumed.is_repeat}
        say(json.dumps({"rule": rule, **round_, "output": str(output), "clients": verdicts}))
    else:
        _print_table(verdicts)
        stage = f", round {aggregator.rounds}" + " again (counted once)" * resumed.is_repeat if state else ""
        say(f"{rule}{stage}: {len(result.selected)} of {len(paths)} clients are in {_printable(str(output))}")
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


def _one_each(values: list[Any] | None, clients: Sequence[Path], option: str) -> list[Any]:
    if values and len(values) != len(clients):
        raise ValueError(
            f"{option} must be given once for each of the {len(clients)} files; got {len(values)}"
        )
    return values or []


def _name_clients(clients: Sequence[Path], ids: list[str] | None, pattern: str | None) -> dict[Any, Path]:
    if ids and pattern:
        raise ValueError("give --id or --id-pattern, not both")
    names = _one_each(ids, clients, "--id") or [_id_in(path, pattern) for path in clients]
    paths: dict[str, Path] = {}
    for name, path in zip(names, clients, strict=True):
        if name in paths:
            raise ValueError(
                f"{str(paths[name])!r} and {str(path)!r} both have the id {name!r}: "
                f"leave one out, or tell them apart with --id or --id-pattern"
            )
        paths[name] = path
    return paths


def _id_in(path: Path, pattern: str | None) -> str:
    if pattern is None:
        return path.stem
    try:
        match = re.search(pattern, path.as_posix())
    except re.error as error:
        raise ValueError(f"--id-pattern is not a regular expression: {error}") from None
    if match is None:
        raise ValueError(f"--id-pattern does not match {str(path)!r}")
    return match[match.lastindex or 0]


def _check_paths(clients: Sequence[Path], global_file: Path | None, output: Path, state: Path | None) -> None:
    """Refuse, before any work, a file with two roles, whatever links lead to it."""
    files.writer_for(output)
    roles = {_identity(path): f"the client file {str(path)!r}" for path in clients}
    for option, path in (("--global", global_file), ("--output", output), ("--state", state)):
        if path is None:
            continue
        if (role := roles.setdefault(_identity(path), option)) != option:
            raise ValueError(f"{option} {str(path)!r} is also {role}; give it a file of its own")
        if path.exists() and not path.is_file():
            raise ValueError(f"{option} {str(path)!r} is not a regular file")


def _identity(path: Path) -> object:
    try:
        status = path.stat()
    except FileNotFoundError:
        return path.resolve()
    return status.st_dev, status.st_ino


def _stamp(path: Path) -> tuple[int, ...]:
    """Changes whenever the file does. A hash of the content would cost more than the round."""
    status = path.stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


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
    paths: Mapping[ClientId, Path],
    counts: dict[ClientId, object],
    global_file: Path | None,
    **options: Any,
) -> Result:
    global_weights = global_file and files.load(global_file, max_bytes=sys.maxsize)  # the server's own
    updates, rejected = files.load_clients(paths, like=global_file)
    try:
        return Inbox(updates, rejected, counts).aggregate(rule, global_weights=global_weights, **options)
    except TooFewClientsError as error:
        reasons = (f"\n  {str(paths[id_])!r}: {reason}" for id_, reason in error.rejected.items())
        raise ValueError(f"{error.args[0]}, so nothing was written{''.join(reasons)}") from None
    except (ValueError, TypeError) as error:
        raise ValueError(str(error).replace("global_weights", "--global")) from None


def _verdicts(paths: Mapping[ClientId, Path], result: Result) -> list[dict[str, Any]]:
    verdicts = dict.fromkeys(result.selected, "selected") | dict.fromkeys(result.rejected, "rejected")
    return [
        {
            "id": id_,
            "file": str(path),
            "verdict": verdicts.get(id_, "left out"),
            "score": result.scores.get(id_),
            "reason": result.rejected.get(id_),
        }
        for id_, path in paths.items()
    ]


def _print_table(verdicts: list[dict[str, Any]]) -> None:
    names = [_printable(client["id"]) for client in verdicts]
    width = max(map(len, ["client", *names]))
    say(f"{'client':<{width}}  {'score':>11}  verdict")
    for name, client in zip(names, verdicts, strict=True):
        score = "-" if client["score"] is None else f"{client['score']:.5g}"
        reason = f": {_printable(client['file'])}: {client['reason']}" if client["reason"] else ""
        say(f"{name:<{width}}  {score:>11}  {client['verdict']}{reason}")


def _printable(name: str) -> str:
    """A client may choose its file's name, and with it forge a line or steer the terminal."""
    return name if name.isprintable() else ascii(name)
