"""One run, from its config to its record."""

from pathlib import Path

from dimkrum.simulation.one_run.config import RunConfig
from dimkrum.simulation.one_run.jobs import OnRound, RunJob, choose_device
from dimkrum.simulation.one_run.learnt_rules import LearntRule
from dimkrum.simulation.one_run.library import DataLibrary
from dimkrum.simulation.one_run.records import Record
from dimkrum.simulation.one_run.store import Store


def run(
    config: RunConfig,
    data: DataLibrary | None = None,
    *,
    device: str = "auto",
    results: Path | str | None = None,
    on_round: OnRound | None = None,
) -> Record:
    """Run one federated experiment. If its rule is AAA, do that rule's training runs first.

    Args:
        data: where named data sets come from; by default, the Hugging Face Hub.
        results: a folder for the record. A run that it holds is not repeated, and one that was
            interrupted on a CPU goes on from its last round. If another process is doing the run, this
            one waits for its record.
        on_round: called with the config and the record so far, after each round.
    """
    chosen_device = choose_device(device)
    data = data or DataLibrary()
    dataset = data.load(config)

    def play(checkpoint: Path | None) -> Record:
        rule = config.make_rule()
        if isinstance(rule, LearntRule):
            earlier = rule.training_runs(config)
            rule = rule.learn(
                [run(c, data, device=device, results=results, on_round=on_round) for c in earlier]
            )
        job = RunJob(config=config, data=dataset, rule=rule, device=chosen_device, checkpoint=checkpoint)
        record = job.run(on_round)
        assert record is not None  # there is no deadline
        return record

    if results is None:
        return play(None)
    store = Store(results)
    if not store.is_finished(config):
        store.check_same_data(config.dataset, dataset)
        store.create()
        store.claim(config, wait=True)
        try:
            if not store.is_finished(config):
                store.save(config, play(store.checkpoint_path(config)))
        finally:
            store.release(config)
    store.check_same_data(config.dataset, dataset)
    stored = store.get(config)
    assert stored is not None
    return stored
