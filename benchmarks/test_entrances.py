"""The same round through each way in, in turns with the rule on a stacked matrix."""

import logging
import shutil
from contextlib import redirect_stdout
from typing import NamedTuple

import pytest
import torch

import dimkrum
from benchmarks.conftest import ROWS
from benchmarks.harness import PAPER_N, Row, Target, in_turns
from dimkrum import files
from dimkrum.cli.aggregate import aggregate

pytest.importorskip("flwr")

from flwr.app import ConfigRecord

from dimkrum.integrations.flower import RobustStrategy
from tests.integrations.flower_grid import (
    LocalGrid,
    as_server_app,
    content_of,
    reply_from,
    to_record,
    to_weights,
)


class Model(NamedTuple):
    n: int
    num_tensors: int
    shape: tuple[int, int]
    target: float | None = None  # for state dicts under FedAvg, as a multiple of the stacked time

    def __str__(self):
        return f"{self.n} clients of {self.num_tensors} x {self.shape[0] * self.shape[1]:,}"


MODELS = [
    Model(PAPER_N, 10, (2834, 300)),
    Model(100, 20, (100, 500)),
    Model(100, 448, (8, 512), target=1.3),  # LoRA on seven matrices in each of 32 layers
    Model(100, 26, (2, 768), target=2),  # on two in each of six, and a head
]


@pytest.fixture(scope="module", params=MODELS, ids=lambda model: f"{model.n}x{model.num_tensors}")
def round_(request, tmp_path_factory):
    model, folder = request.param, tmp_path_factory.mktemp("clients")
    x = torch.randn(model.n, model.num_tensors, *model.shape, generator=torch.Generator().manual_seed(0))
    dicts = [{f"layers.{i:03}.lora.weight": own.clone() for i, own in enumerate(row)} for row in x]
    paths = [folder / f"client{client:03}.safetensors" for client in range(model.n)]
    for path, update in zip(paths, dicts, strict=True):
        files.save(path, update)
    yield model, x.flatten(1), dicts, paths
    shutil.rmtree(folder)


@pytest.fixture(autouse=True)
def quiet_server_app(caplog):
    with as_server_app(), caplog.at_level(logging.ERROR, "flwr"):
        yield


def through_flower(name, arrays):
    strategy = RobustStrategy(dimkrum.make_rule(name), num_rounds=1)
    replies = [reply_from(node, content_of(own)) for node, own in enumerate(arrays)]
    model = to_record({key: 0 * array for key, array in arrays[0].items()})
    strategy.configure_train(1, model, ConfigRecord(), LocalGrid(range(len(replies)), None))
    return lambda: strategy.aggregate_train(1, replies)[0]


def flat(update):
    return torch.cat([torch.as_tensor(update[key]).flatten() for key in sorted(update)])


@pytest.mark.parametrize("name", ["fedavg", "dim-krum"])
def test_entrances(round_, name, pytestconfig):
    """Each is a last round, which has no noise, so that all must give one answer."""
    model, x, dicts, paths = round_
    arrays = [{key: tensor.numpy() for key, tensor in update.items()} for update in dicts]
    rule, output = dimkrum.make_rule(name), paths[0].with_name("out.safetensors")

    def command():
        with redirect_stdout(None):
            aggregate(paths, output, rule=name, final=True, in_place=True)
        return files.load(output)

    calls = {
        "stacked": lambda: rule(x, final=True).update,
        "state dicts": lambda: rule(dicts, final=True).update,
        "NumPy dicts": lambda: rule(arrays, final=True).update,
        "Flower": through_flower(name, arrays),
        "dimkrum aggregate --in-place": command,
    }
    expected, *results = (call() for call in calls.values())
    for title, result in zip(list(calls)[1:], results, strict=True):
        torch.testing.assert_close(flat(to_weights(result) if title == "Flower" else result), expected)
    for title, seconds in zip(
        calls, in_turns(calls.values(), pytestconfig.getoption("seconds"), 3), strict=True
    ):
        target = Target(floor=model.target) if (name, title) == ("fedavg", "state dicts") else None
        role = "floor" if title == "stacked" else "ours"
        ROWS.append(Row(f"{model}, {name}", "cpu", title, role, seconds, None, target))
