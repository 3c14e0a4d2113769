"""Updates as real training makes them: mostly zeros, with large values in runs."""

import torch

import dimkrum
from dimkrum.simulation import DataLibrary, RunConfig
from dimkrum.simulation.one_run.federation import Federation


class Recorder(dimkrum.FedAvg):
    def __call__(self, updates, **options):
        self.updates = torch.stack([torch.cat([t.flatten() for t in own.values()]) for own in updates])
        return super().__call__(updates, **options)


def textcnn_updates(data_dir, device):
    """The (10, 8,500,070) updates of the first full round on SST-2, with one BadSent attacker."""
    config, recorder = RunConfig(dataset="sst2", attack="badsent"), Recorder()
    Federation(config, DataLibrary(data_dir).load(config), recorder, torch.device(device)).play_round(1)
    return recorder.updates
