"""Which device carries values between ranks."""

import pytest
import torch
import torch.distributed as dist

from dimkrum.ops.shards import Shards


@pytest.mark.parametrize(
    ("config", "home", "carrier"),
    [
        ("cuda:nccl", "cpu", "cuda"),  # also what init_process_group() gives on a GPU machine
        ("cuda:nccl", "cuda:1", "cuda:1"),
        ("cpu:gloo", "cuda:1", "cpu"),
        ("cuda:nccl,cpu:gloo", "cpu", "cpu"),
    ],
)
def test_values_travel_on_a_device_that_the_group_serves(monkeypatch, config, home, carrier):
    monkeypatch.setattr(dist, "get_backend_config", lambda group: config)
    assert Shards()._carrier(torch.device(home)) == torch.device(carrier)
