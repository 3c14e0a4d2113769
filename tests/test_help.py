"""Help is where typer, click and rich meet, so it is the first thing that a bad mix of them breaks."""

import pytest

from dimkrum.cli import COMMANDS


@pytest.mark.parametrize("words", [[], *([name] for name in COMMANDS)], ids=["dimkrum", *COMMANDS])
def test_help(cli, words):
    outcome = cli(*words, "--help")
    assert outcome.code == 0 and " ".join(["dimkrum", *words]) in outcome.out


def test_a_usage_error_is_a_message(cli):
    outcome = cli("aggregate", "a.pt")
    assert outcome.code == 2 and "Missing option" in outcome.err
