"""Torch's global settings, which belong to the caller, change no result."""

from contextlib import contextmanager

import pytest
import torch

from dimkrum import AAA
from tests.rules.cases import N, as_dicts, assert_identical, assert_same_round, every_rule, make, random_rows


@contextmanager
def float64_by_default():
    torch.set_default_dtype(torch.float64)
    try:
        yield
    finally:
        torch.set_default_dtype(torch.float32)


every_mode = pytest.mark.parametrize(
    "mode",
    [torch.no_grad, torch.inference_mode, float64_by_default, lambda: torch.device("meta")],
    ids=["no grad", "inference", "dtype", "device"],
)


@every_mode
@every_rule()
def test_rounds(name, mode):
    *updates, w = as_dicts(random_rows(N + 1))
    rule, plain = make(name, 30), make(name, 30)
    with mode():
        result = rule(updates, global_weights=w)
    assert_same_round(result, plain(updates, global_weights=w))
    assert_same_round(rule(updates, global_weights=w), plain(updates, global_weights=w))


@every_mode
def test_training_aaa(mode):
    rows, benign = random_rows(), torch.ones(6, N, dtype=torch.bool)
    with mode():
        network = AAA.train(rows.view(6, N, 10).clone(), benign, epochs=2, seed=0)
    assert_identical(network, AAA.train(rows.view(6, N, 10), benign, epochs=2, seed=0))
