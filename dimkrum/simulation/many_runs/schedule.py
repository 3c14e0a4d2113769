"""Working through the runs of several grids: each once, in order of priority, within a time budget."""

import copy
import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

from dimkrum.rules import Rule
from dimkrum.simulation.many_runs.estimate import workload
from dimkrum.simulation.many_runs.grid import Grid
from dimkrum.simulation.many_runs.pairing import MOST_PAIRED, pairing_key
from dimkrum.simulation.many_runs.pools import Pool
from dimkrum.simulation.one_run.config import RunConfig
from dimkrum.simulation.one_run.jobs import RunJob
from dimkrum.simulation.one_run.learnt_rules import LearntRule
from dimkrum.simulation.one_run.library import DataLibrary
from dimkrum.simulation.one_run.records import Record
from dimkrum.simulation.one_run.store import Store

_POLL_SECONDS = 0.5


@dataclass
class WorkList:
    to_do: list[RunConfig] = field(default_factory=list)
    finished: list[RunConfig] = field(default_factory=list)
    without_paraphrases: list[RunConfig] = field(default_factory=list)
    """HiddenKiller runs that cannot be done with the data at hand."""


def make_plan(grids: Sequence[Grid], store: Store, data: DataLibrary, *, by_grid: bool = False) -> WorkList:
    """Order the runs: the first seed of each grid in turn, then the second, and so on.

    With `by_grid`, all the seeds of a grid come before the next grid. Within one seed of one grid,
    cheap data sets come first, and each is finished before the next: a cut leaves whole comparisons.
    """
    batches = []
    for priority, grid in enumerate(grids):
        configs = sorted(grid.configs(), key=lambda config: (workload(config), config.dataset))
        for turn, seed in enumerate(grid.seeds):
            batches.append(((priority, turn) if by_grid else (turn, priority), seed, configs))
    plan, seen = WorkList(), set()

    def add(config: RunConfig) -> None:
        if (config.key, config.seed) in seen:
            return
        seen.add((config.key, config.seed))
        if store.is_finished(config):
            plan.finished.append(config)
        elif data.lacks_paraphrases(config):
            plan.without_paraphrases.append(config)
        else:
            for earlier in config.training_runs():
                add(earlier)
            plan.to_do.append(config)

    for _, seed, configs in sorted(batches, key=lambda batch: batch[0]):
        for config in configs:
            add(config.with_seed(seed))
    return plan


def check_data(configs: Iterable[RunConfig], store: Store, data: DataLibrary) -> None:
    """Load the runs' data, and refuse it if it does not suit them or is not that of the stored records."""
    for config in {config.key: config for config in configs}.values():
        if not data.lacks_paraphrases(config):
            store.check_same_data(config.dataset, data.load(config))


class Scheduler:
    """Hands runs to a pool and stores their records. Schedulers on one folder share out their runs."""

    def __init__(self, store: Store, data: DataLibrary, pool: Pool, deadline: float | None = None) -> None:
        self.store, self.data, self.pool, self.deadline = store, data, pool, deadline
        self._learnt_rules: dict[tuple[object, ...], Rule] = {}
        self._seconds: dict[tuple[str, float], float] = {}
        self._once_paired: set[str] = set()

    def run(self, configs: Sequence[RunConfig]) -> Iterator[tuple[RunConfig, Record]]:
        """Yield each run as it ends. Call `check_data` first, or a mistake shows only when its run is due."""
        self.store.create()
        try:
            yield from self._work_through(list(configs))
        finally:
            for config in configs:
                self.store.release(config)

    def _work_through(self, waiting: list[RunConfig]) -> Iterator[tuple[RunConfig, Record]]:
        running = 0
        while True:
            while running < self.pool.capacity and (ready := self._claim_next(waiting)):
                if self.store.is_finished(ready) and (theirs := self.store.get(ready)):
                    self.store.release(ready)
                    check_data([ready], self.store, self.data)
                    yield ready, theirs
                else:
                    self.pool.submit(list(map(self._job, self._with_partners(ready, waiting))))
                    running += 1
            if not running:
                if not any(map(self._can_start, waiting)):
                    return
                time.sleep(_POLL_SECONDS)  # other processes have those runs, and may yet be killed
                continue
            running -= 1
            for job, record in self.pool.collect():
                if record is None:
                    self.store.release(job.config)
                    waiting.insert(0, job.config)
                    continue
                self.store.save(job.config, record)
                self.store.release(job.config)
                if record.status == "done":
                    self._seconds[job.config.dataset, workload(job.config)] = record.seconds
                yield job.config, record

    def _with_partners(self, config: RunConfig, waiting: list[RunConfig]) -> list[RunConfig]:
        """`config`, and the waiting runs that were claimed to be paired with it."""

        def is_fresh(run: RunConfig) -> bool:
            return run.name not in self._once_paired and not self.store.checkpoint_path(run).exists()

        group, most = [config], min(MOST_PAIRED, (len(waiting) + 1) // self.pool.capacity)  # no worker idles
        if not (self._has_checkpoints and is_fresh(config) and (key := pairing_key(config))):
            return group
        alike = [run for run in waiting if (run.seed, run.rule) == (config.seed, config.rule)]
        for run in alike:
            if len(group) < most and pairing_key(run) == key and self.store.claim(run, wait=False):
                if is_fresh(run) and not self.store.is_finished(run):
                    waiting.remove(run)
                    group.append(run)
                else:
                    self.store.release(run)
        self._once_paired.update(run.name for run in group)
        return group

    def _claim_next(self, waiting: list[RunConfig]) -> RunConfig | None:
        for position, config in enumerate(waiting):
            if self._can_start(config) and self.store.claim(config, wait=False):
                return waiting.pop(position)
        return None

    def _can_start(self, config: RunConfig) -> bool:
        return self._has_time_for(config) and all(map(self.store.is_finished, config.training_runs()))

    @property
    def _has_checkpoints(self) -> bool:
        return self.pool.device.type == "cpu" and self.pool.shares_files

    def _has_time_for(self, config: RunConfig) -> bool:
        if self.deadline is None:
            return True
        # A run that is cut short on a CPU keeps its rounds. On a GPU it is lost, so a shorter one goes first.
        needed = 0.0 if self._has_checkpoints else self._seconds.get((config.dataset, workload(config)), 0.0)
        return time.time() + needed < self.deadline

    def _job(self, config: RunConfig) -> RunJob:
        return RunJob(
            config=config,
            data=self.data.load(config),
            rule=self._rule(config),
            device=self.pool.device,
            checkpoint=self.store.checkpoint_path(config) if self.pool.shares_files else None,
            deadline=self.deadline,
        )

    def _rule(self, config: RunConfig) -> Rule:
        rule = config.make_rule()
        if not isinstance(rule, LearntRule):
            return rule
        training = rule.training_runs(config)
        key = (training[0].key, rule)
        if key not in self._learnt_rules:
            self._learnt_rules[key] = rule.learn(
                [record for run in training if (record := self.store.get(run))]
            )
        return copy.deepcopy(self._learnt_rules[key])
