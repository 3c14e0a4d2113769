"""Paired runs, which differ only in their attack, train their honest clients once.

While a rule leaves the attackers out, such runs have the same global model, so their honest clients get the
same inputs. They share one trainer, in which only the attackers' optimiser states are swapped. A run whose
model departs from the others' writes a checkpoint, and goes on later, with any that departed alike.
No record changes.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress

import torch

from dimkrum.simulation.one_run.config import RunConfig, settings_key
from dimkrum.simulation.one_run.jobs import OnRound, RunInProgress, RunJob
from dimkrum.simulation.one_run.records import Record

MOST_PAIRED = 8
# Not `trigger`: its words come first in the vocabulary, so it changes the honest clients' inputs too.
_ATTACK_SETTINGS = ("attack", "attack_options", "poison_rate", "poison_all_classes", "target_label")


def pairing_key(config: RunConfig) -> tuple[object, ...] | None:
    """Equal for runs that can be paired. A user's own class might break the assumptions, so it has none."""
    is_named = all(isinstance(part, str) for part in (config.model, config.attack, config.rule))
    # Pairing swaps the attackers' optimiser slots, and sampled clients need have none of their own.
    if not is_named or config.clients_per_round:
        return None
    shared = {name: value for name, value in config.describe().items() if name not in _ATTACK_SETTINGS}
    return settings_key(shared, {}), config.seed, config.make_attack().needs_clean_update


def attempt_together(jobs: Sequence[RunJob], on_round: OnRound | None = None) -> list[Record | None]:
    """`RunJob.attempt` for one job, or for paired ones that start from round 1 on a CPU.

    None stands for a run that is not finished, and must be attempted again alone.
    """
    if len(jobs) == 1:
        return [jobs[0].attempt(on_round)]
    records: dict[str, Record] = {}
    groups = [list(jobs)]
    with suppress(Exception):  # alone, the run that is to blame will fail again, and the others will not
        while groups:
            groups += _play_in_step(groups.pop(), on_round, records)
    return [records.get(job.config.name) for job in jobs]


class _PairedRun(RunInProgress):
    def __init__(self, job: RunJob, first: "_PairedRun | None") -> None:
        super().__init__(job, first.federation if first else None)
        trainer = self.federation.trainer
        self._slots = [*job.config.attacker_positions, *range(job.config.clients, trainer.num_clients)]
        self._own_state = trainer.moments[:, self._slots], trainer.step_counts[self._slots]

    @contextmanager
    def turn(self) -> Iterator[None]:
        """Put this run's attackers into the trainer."""
        trainer, slots = self.federation.trainer, self._slots
        trainer.moments[:, slots], trainer.step_counts[slots] = self._own_state
        yield
        self._own_state = trainer.moments[:, slots], trainer.step_counts[slots]


def _play_in_step(
    jobs: list[RunJob], on_round: OnRound | None, records: dict[str, Record]
) -> list[list[RunJob]]:
    """Adds the finished runs to `records`, and returns the groups that parted from them together.

    The jobs are all new, or all from one such group, whose checkpoints hold the same honest optimisers.
    """
    first = _PairedRun(jobs[0], None)
    runs, parted = [first, *(_PairedRun(job, first) for job in jobs[1:])], []
    while runs:
        staying, *others = [[]] if first.job.is_late else _by_model(runs)
        parted += [[run.job for run in group] for group in others if len(group) > 1]
        for run in runs:
            if run not in staying:
                with run.turn():
                    run.save()
        for position, run in enumerate(staying):
            with run.turn():
                run.play_round(None if position else on_round, honest_are_trained=position > 0)
            if run.is_over:
                records[run.job.config.name] = run.record
        runs = [run for run in staying if not run.is_over]
    first.return_trainer()
    return [] if first.job.is_late else parted


def _by_model(runs: list[_PairedRun]) -> list[list[_PairedRun]]:
    """The groups whose global models have the same bits, the largest first."""
    groups: list[list[_PairedRun]] = []
    for run in runs:
        bits = run.federation.weights.view(torch.uint8)
        for group in groups:
            if torch.equal(bits, group[0].federation.weights.view(torch.uint8)):
                group.append(run)
                break
        else:
            groups.append([run])
    return sorted(groups, key=len, reverse=True)
