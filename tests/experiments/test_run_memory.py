"""A finished run gives its memory back at once."""

import gc
import weakref

import pytest
import torch

from dimkrum.simulation import DataLibrary
from dimkrum.simulation.one_run.federation import Federation


@pytest.mark.parametrize("rule", ["fedavg", "fltrust"])
def test_a_trainer_is_freed_without_a_garbage_collection(data_dir, tiny, rule):
    config = tiny(rule=rule, attack="constrain-and-scale")
    federation = Federation(
        config, DataLibrary(data_dir).load(config), config.make_rule(), torch.device("cpu")
    )
    gc.disable()
    try:
        federation.play_round(1)
        trainer = weakref.ref(federation.trainer)
        del federation
        assert trainer() is None
    finally:
        gc.enable()
