"""Showing runs in a terminal."""

import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager

from rich.console import Console
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from dimkrum.cli.terminal import say
from dimkrum.simulation import Record, RoundResult, RunConfig
from dimkrum.simulation.one_run.jobs import OnRound


@contextmanager
def round_progress() -> Iterator[OnRound]:
    """A bar for the rounds of the run in progress. It shows on a terminal only."""
    if not (console := Console()).is_terminal:  # older versions of rich print a line for a disabled bar
        yield lambda config, record: None
        return
    columns = (TextColumn("round"), MofNCompleteColumn(), BarColumn(), TimeRemainingColumn())
    with Progress(*columns, console=console, transient=True) as progress:
        task = progress.add_task("", total=None)

        def advance(config: RunConfig, record: Record) -> None:
            if len(record.rounds) == 1:
                progress.reset(task)
            progress.update(task, total=config.rounds, completed=len(record.rounds))

        yield advance


def describe_run(config: RunConfig, changes: Iterable[str] = ()) -> str:
    names = map(config.name_of, ("model", "attack", "rule"))
    return ", ".join([config.dataset, *names, *changes, f"seed {config.seed}"])


def describe_runs(configs: Sequence[RunConfig]) -> dict[str, str]:
    """By name: each run's main settings, and any in which it differs from most of the others."""
    settings = {config.key: _minor_settings(config) for config in configs}
    counts: defaultdict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for minor in settings.values():
        for setting, value in minor.items():
            counts[setting][value] += 1
    usual = {setting: values.most_common(1)[0][0] for setting, values in counts.items()}
    return {
        config.name: describe_run(
            config, (f"{s[1]}={v}" for s, v in settings[config.key].items() if v != usual[s])
        )
        for config in configs
    }


def _minor_settings(config: RunConfig) -> dict[tuple[str, str], str]:
    """By owner and name, as two rules may each have an option of one name."""
    settings = config.describe()
    minor: dict[tuple[str, str], str] = {}
    for part in ("model", "attack", "rule"):
        owner = settings.pop(part)
        minor |= {(owner, name): str(value) for name, value in settings.pop(f"{part}_options").items()}
    del settings["dataset"], settings["seed"]
    return minor | {(config.reads, name): str(value) for name, value in settings.items()}


def describe_outcome(record: Record) -> str:
    if record.status != "done":
        return f"{record.status}: {record.error}"
    last = record.rounds[-1]
    text = f"ACC {last.acc:.1f}" + " (chance)" * record.at_chance
    if last.asr is not None:
        text += f", ASR {last.asr:.1f}" + ("" if last.floor is None else f" (floor {last.floor:.1f})")
    if record.attackers:
        text += f", attacker admitted in {record.attacker_admissions} of {len(record.attacked_rounds)} rounds"
    if record.lifespan is not None:
        lasted = "at least " * bool(record.outlasts_run) + str(record.lifespan)
        text += f", backdoor lasted {lasted} rounds after the attack"
    if record.false_alarms:
        text += f", {record.false_alarms} of {record.honest_updates} honest updates suspected"
    if words := record.trigger_words_named:
        text += f", trigger words named: {' '.join(words)}"
    return f"{text}, {record.seconds:.1f} s"


class RoundTable:
    """Prints a line for each round as it ends, under a heading for each run."""

    def __init__(self) -> None:
        self._config: RunConfig | None = None
        self._shown = 0

    def __call__(self, config: RunConfig, record: Record) -> None:
        if config is not self._config:
            self._config, self._shown = config, 0
            _print_heading(config, record)
        for result in record.rounds[self._shown :]:  # a resumed run brings several
            self._shown += 1
            say(f"{self._shown:>5} {_format_round(result, record.attackers)}")
            for client, suspect in (result.suspects or {}).items():
                say(f"{'':>7}suspect {_marked(client, record.attackers)}: {suspect}")


def _print_heading(config: RunConfig, record: Record) -> None:
    data, attackers = record.data, ", ".join(map(str, record.attackers)) or "none"
    say(describe_run(config) + (" (a training run for AAA)" if config.measure == "aaa-features" else ""))
    say(f"Data: {data['source']}, {data['train_rows']:,} rows to train on, {data['test_rows']:,} to test")
    say(f"Classes: {textwrap.shorten(', '.join(data['classes']), 100)}")
    sampled = f", {config.clients_per_round} in each round" if config.clients_per_round else ""
    say(f"Clients: {config.clients}{sampled}; attackers (marked *): {attackers}")
    say(f"Trainer: {record.trainer}, on {record.environment['hardware']}")
    say(f"{'round':>5} {'ACC':>6} {'ASR':>6} {'floor':>6}  admitted")


def _marked(client: int, attackers: list[int]) -> str:
    return f"{client}{'*' * (client in attackers)}"


def _format_round(result: RoundResult, attackers: list[int]) -> str:
    scores = " ".join(
        f"{'-':>6}" if v is None else f"{v:6.1f}" for v in (result.acc, result.asr, result.floor)
    )
    admitted = " ".join(_marked(client, attackers) for client in result.admitted)
    rejected = f"  (malformed: {' '.join(map(str, result.rejected))})" if result.rejected else ""
    others = [_marked(client, attackers) for client in result.sampled or () if client not in result.admitted]
    left_out = f"  (left out: {' '.join(others)})" if others else ""
    return f"{scores}  {admitted or 'nobody'}{left_out}{rejected}"
