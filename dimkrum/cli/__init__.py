"""The `dimkrum` command. Each subcommand has a module of its own."""

import io
import sys
from collections.abc import Sequence
from importlib import import_module

import typer

from dimkrum.cli.uploads import shield_file_names
from dimkrum.errors import BackendUnavailableError, MissingExtraError, SetupError
from dimkrum.system_errors import unmasking_system_errors

COMMANDS = ("info", "demo", "aggregate", "run", "reproduce", "report", "paraphrase")

_USER_ERRORS = (SetupError, MissingExtraError, BackendUnavailableError, OSError)
"""What a user can cause and mend. Anything else is a bug, and keeps its traceback."""


def _make_app(words: Sequence[str]) -> typer.Typer:
    """Only the command that is asked for is imported, so a server does not load the experiment runner."""
    app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)
    app.callback(help="Backdoor-resistant federated aggregation.")(lambda: None)
    for name in words[:1] if words and words[0] in COMMANDS else COMMANDS:
        app.command()(getattr(import_module(f"dimkrum.cli.{name}"), name))
    return app


def main(arguments: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # users' text may not fit the terminal's encoding
    words = list(sys.argv[1:] if arguments is None else arguments)
    try:
        with unmasking_system_errors():
            app = _make_app(words)
            app(shield_file_names(words) if words[:1] == ["aggregate"] else words, prog_name="dimkrum")
    except MemoryError as error:
        print("Error: this machine is out of memory" + f" ({error})" * bool(str(error)), file=sys.stderr)
        sys.exit(1)
    except _USER_ERRORS as error:
        print(f"Error: {error}", file=sys.stderr)
        sys.exit(1)
