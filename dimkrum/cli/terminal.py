"""What commands with and without the experiment runner both print."""

from dimkrum.errors import printable
from dimkrum.rules import RULES, STEPS

RULE_HELP = f"{', '.join(RULES)}. Steps may come first, joined by +: {', '.join(STEPS)}."


def say(text: str = "") -> None:
    """Print at once, even into a pipe. Not through rich, which would read users' text as markup."""
    print(printable(text), flush=True)
