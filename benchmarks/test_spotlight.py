"""A round of Spotlight at the paper's size, beside its matrix products and beside the round's training.

The products are each client's Gram matrix in float32, and its triangular filter times the table in the dtype
that Spotlight uses here: once for the round, and once for the history. Their floor counts the multiplications
that are done, at the best rate that torch reaches on square matrices of that dtype.
"""

import time
from functools import partial
from itertools import pairwise

import pytest
import torch

import dimkrum
from benchmarks.harness import DEVICES, PAPER_N, Target
from benchmarks.test_training import build, one_round, training_call
from dimkrum.ops import powers

TRIGGER = 12_345


def best_rate(dtype, device):
    """Floating-point operations a second."""
    rates = []
    for size in (512, 1024) if device == "cpu" else (4096, 8192):
        square = torch.randn(size, size, dtype=dtype, device=device)
        for _ in range(8):
            start = time.perf_counter()
            float((square @ square.T)[0, 0])
            rates.append(2 * size**3 / (time.perf_counter() - start))
    return max(rates)


def product_seconds(height, words, width, device):
    where = torch.empty(0, device=device).device
    banded = sum((end - top) * end for top, end in pairwise(powers.band_edges(width, where)))
    gram = 2 * height * width**2 / best_rate(torch.float32, device)
    filtering = 2 * words * banded / best_rate(powers.product_dtype(torch.float32, where), device)
    return 2 * PAPER_N * (gram + filtering)


@pytest.fixture(scope="module", params=DEVICES)
def trained(request, data_dir):
    """A round on SST-2 in which client 0 plants a trigger, and the seconds that its training took."""
    trainer = build("TextCNN", request.param, "bfloat16")
    inputs, labels = one_round(data_dir, "sst2", request.param)
    inputs[0, :, ::4, 0], labels[0, :, ::4] = TRIGGER, 0
    train = training_call(trainer, inputs, labels)
    updates = train().clone()  # also the warm-up
    start = time.perf_counter()
    float(train()[0, 0])
    return request.param, trainer, updates, time.perf_counter() - start


@pytest.mark.parametrize("beside", ["products", "training"])
def test_round(bench, trained, beside):
    (device, trainer, updates, seconds), case = trained, f"Spotlight on TextCNN, beside its {beside}"
    sent, weights = list(map(trainer.layout.views, updates)), trainer.layout.views(trainer.initial_weights())
    rule = dimkrum.Spotlight()
    call = partial(rule, sent, global_weights=weights)
    assert {client: why.rows[0] for client, why in call().suspects.items()} == {0: TRIGGER}

    if beside == "products":
        words, width = weights[trainer.embedding_name].shape
        height = sum(conv.weight.numel() for conv in trainer.model.convs) // width
        bench.computed(case, "matrix products", product_seconds(height, words, width, device), device)
        target = Target(floor=1.5, memory=2**25)  # the default max_memory at this size
    else:
        bench.computed(case, "training, bfloat16", seconds, device)
        target = Target(floor=0.05)
    histories = rule.state_dict()["state"]["histories"].values()
    written = updates[0].nbytes + sum(own.nbytes for history in histories for own in history["sums"].values())
    bench(case, "Spotlight", call, device, target=target, output_bytes=written)
