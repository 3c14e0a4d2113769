"""Updates as real training makes them: mostly zeros, with large values in runs."""

import math

import torch

import dimkrum
from dimkrum.simulation import DataLibrary, RunConfig
from dimkrum.simulation.one_run.federation import Federation

# TextCNN has a table and three convolutions for each dimension of its embeddings.
VALUES_PER_DIMENSION, VALUES_BESIDE_EMBEDDINGS = 28_074, 77_870


class Recorder(dimkrum.FedAvg):
    def __call__(self, updates, **options):
        self.updates = torch.stack([torch.cat([t.flatten() for t in own.values()]) for own in updates])
        return super().__call__(updates, **options)


def textcnn_updates(data_dir, device, n=10, d=8_500_070):
    """The (n, d) updates of the first full round on SST-2, with one BadSent attacker.

    The clients share the paper's 100,000 examples a round. For a smaller d, the embeddings are narrower.
    """
    width = math.ceil((d - VALUES_BESIDE_EMBEDDINGS) / VALUES_PER_DIMENSION)
    config = RunConfig(
        dataset="sst2",
        attack="badsent",
        clients=n,
        examples_per_round=100_000 // n,
        model_options={"embedding_dim": width},
    )
    recorder = Recorder()
    Federation(config, DataLibrary(data_dir).load(config), recorder, torch.device(device)).play_round(1)
    return recorder.updates[:, -d:].contiguous()
