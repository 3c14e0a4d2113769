"""One run, from its config to its record."""

from pathlib import Path

from dimkrum.simulation.aaa_training import train_aaa, training_runs
from dimkrum.simulation.config import RunConfig
from dimkrum.simulation.data.library import DataLibrary
from dimkrum.simulation.jobs import Job, OnRound, choose_device
from dimkrum.simulation.records import Record
from dimkrum.simulation.store import Store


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
            interrupted on a CPU goes on from its last round.
        on_round: called with the config and the record so far, after each round.
    """
    chosen_device = choose_device(device)
    data = data or DataLibrary()
    dataset = data.load(config)
    store = None if results is None else Store(results)
    if store:
        store.check_same_data(config.dataset, dataset)
        if store.is_finished(config) and (stored := store.get(config)):
            return stored
        store.create()

    training = [
        run(c, data, device=device, results=results, on_round=on_round) for c in training_runs(config)
    ]
    rule = train_aaa(config, training) if training else config.make_rule()
    checkpoint = store.checkpoint_path(config) if store else None
    record = Job(config=config, data=dataset, rule=rule, device=chosen_device, checkpoint=checkpoint).run(
        on_round
    )
    assert record is not None  # there is no deadline
    if store:
        store.save(config, record)
    return record
