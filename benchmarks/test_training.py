"""A round of local training at the paper's size, on real text, beside the plain PyTorch loop.

A round is 10 clients x 313 batches x 32 texts of 200 tokens. Clients are independent, so where one round
would take minutes, a share of it is timed and scaled up. `-k "cpu and TextCNN and sst2"` picks one case.
"""

from functools import cache
from math import ceil

import pytest
import torch

from benchmarks.conftest import ROWS
from benchmarks.harness import DEVICES, PAPER_N, Row, Target, in_turns
from dimkrum.simulation import models
from dimkrum.simulation.one_run.config import RunConfig
from dimkrum.simulation.one_run.library import DataLibrary
from dimkrum.simulation.training import TrainingSettings, make_trainer

STEPS, BATCH = 313, 32
MOST_MEMORY = 8e9
SPEEDUPS = {
    ("TextCNN", "sst2"): {"cpu": 20, "cuda": 40},
    ("TextCNN", "imdb"): {"cpu": 3, "cuda": 15},
    ("BiGRU", "sst2"): {"cpu": 3, "cuda": 3},
    ("BiLSTM", "sst2"): {"cpu": 3, "cuda": 3},
}
# The plain loop gets TF32 on a GPU, since cuDNN uses it by default.
PLAIN_PRECISION = {"cpu": "float32", "cuda": "tf32"}
PLAIN_STEPS = {"cpu": 20, "cuda": 100}
PRECISIONS = {"cpu": ["float32", "bfloat16"], "cuda": ["float32", "tf32", "bfloat16"]}
# Adam's first steps follow the gradient's sign, which rounding flips wherever the gradient is near zero.
TOLERANCE = {"float32": 1e-3, "tf32": 0.3, "bfloat16": 0.5}

each_case = pytest.mark.parametrize(("model_name", "dataset"), SPEEDUPS)
each_precision = pytest.mark.parametrize(
    ("device", "precision"), [(device, precision) for device in DEVICES for precision in PRECISIONS[device]]
)


@cache
def load(data_dir, dataset):
    return DataLibrary(data_dir).load(RunConfig(dataset=dataset))


def one_round(data_dir, dataset, device, clients=PAPER_N, steps=STEPS):
    examples = load(data_dir, dataset).train.to(device)
    shape = (clients, steps, BATCH)
    chosen = examples[torch.randint(len(examples.labels), shape, generator=torch.Generator().manual_seed(0))]
    return chosen.inputs, chosen.labels


def build(model_name, device, precision, clients=PAPER_N, fast=True, **options):
    torch.manual_seed(0)
    model = getattr(models, model_name)(**options)
    trainer = make_trainer(model, clients, TrainingSettings(precision=precision), device, fast=fast)
    assert (trainer.name != "plain") == fast
    return trainer


def check_against_plain(model_name, device, precision, batches):
    expected, found = (
        trainer.train(trainer.initial_weights(), *batches, round_index=0)
        for trainer in (
            build(model_name, device, "float32", clients=1, fast=False, dropout=0.0),
            build(model_name, device, precision, clients=1, dropout=0.0),
        )
    )
    assert (found - expected).norm() <= TOLERANCE[precision] * expected.norm()


def training_call(trainer, inputs, labels):
    weights, clients = trainer.initial_weights(), range(len(labels))
    out = weights.new_zeros(len(labels), len(weights))
    return lambda: trainer.train(weights, inputs, labels, round_index=0, clients=clients, out=out)


@each_case
@pytest.mark.parametrize("device", DEVICES)
def test_plain_round(bench, data_dir, device, model_name, dataset):
    precision, steps = PLAIN_PRECISION[device], PLAIN_STEPS[device]
    trainer = build(model_name, device, precision, clients=1, fast=False)
    call = training_call(trainer, *one_round(data_dir, dataset, device, clients=1, steps=steps))
    case = f"training round, {model_name}, {dataset}"
    bench(case, f"plain loop, {precision}", call, device, role="rival", scale=PAPER_N * STEPS / steps)


@each_case
@each_precision
def test_fast_round(bench, data_dir, device, precision, model_name, dataset):
    check_against_plain(
        model_name, device, precision, one_round(data_dir, dataset, device, clients=1, steps=2)
    )
    at_once = min(PAPER_N, torch.get_num_threads()) if device == "cpu" else PAPER_N
    call = training_call(build(model_name, device, precision), *one_round(data_dir, dataset, device, at_once))
    target = Target(rival=SPEEDUPS[model_name, dataset][device])
    case = f"training round, {model_name}, {dataset}"
    bench(case, f"fast, {precision}", call, device, target=target, scale=ceil(PAPER_N / at_once))


@each_case
def test_cpu_precisions_in_turns(data_dir, model_name, dataset, pytestconfig):
    """A shared host's speed drifts by more than 16-bit products gain, so they take turns with float32."""
    clients, steps = min(PAPER_N, torch.get_num_threads()), 100 if model_name == "TextCNN" else 40
    batches = one_round(data_dir, dataset, "cpu", clients, steps // 3 if dataset == "imdb" else steps)
    calls = [training_call(build(model_name, "cpu", own, clients), *batches) for own in PRECISIONS["cpu"]]
    times = in_turns(calls, pytestconfig.getoption("seconds"), 5)
    case = f"{batches[1].shape[1]} steps of {clients} clients, {model_name}, {dataset}"
    for precision, role, seconds in zip(PRECISIONS["cpu"], ("rival", "ours"), times, strict=True):
        ROWS.append(Row(case, "cpu", precision, role, seconds, None, None))


@pytest.mark.parametrize("fast", [True, False], ids=["fast", "plain"])
@pytest.mark.parametrize("device", DEVICES)
def test_evaluation(bench, data_dir, device, fast):
    tokens = load(data_dir, "imdb").test.to(device).inputs
    trainer, plain = (build("TextCNN", device, "float32", clients=1, fast=f) for f in (fast, False))
    weights = trainer.initial_weights()
    if fast:
        found, expected = (t.logits(weights, tokens[:64]) for t in (trainer, plain))
        torch.testing.assert_close(found, expected, rtol=1e-3, atol=1e-5)
    share = tokens if fast or device == "cuda" else tokens[:512]
    bench(
        "predicting 25,000 IMDB reviews, TextCNN",
        "fast" if fast else "plain loop",
        lambda: trainer.predict(weights, share),
        device,
        role="ours" if fast else "rival",
        scale=len(tokens) / len(share),
    )


@pytest.mark.parametrize("model_name", ["TextCNN", "BiLSTM"])
@pytest.mark.parametrize("device", DEVICES)
def test_memory(bench, data_dir, device, model_name):
    """Everything that training holds: ten clients' Adam state and updates, the batches, and scratch."""
    steps = STEPS if device == "cuda" else 2  # a CPU's scratch is for one batch; the rest is 25 kB a step
    tokens = load(data_dir, "imdb").test.inputs[: None if device == "cuda" else 500]

    def start_a_run():
        trainer = build(model_name, device, "float32")
        inputs, labels = one_round(data_dir, "imdb", device)
        training_call(trainer, inputs[:, :steps], labels[:, :steps])()
        trainer.predict(trainer.initial_weights(), torch.tensor(tokens))

    case = f"building a trainer and taking {steps} steps, {model_name}, imdb"
    bench(case, "fast, float32", start_a_run, device, target=Target(memory=MOST_MEMORY))
