"""Small models with a BatchNorm, and ways to compare them."""

import numpy as np
import torch


class Network(torch.nn.Sequential):
    def __init__(self):
        super().__init__(torch.nn.Linear(20, 8), torch.nn.BatchNorm1d(8), torch.nn.Linear(8, 2))


def initial_weights():
    with torch.random.fork_rng():
        torch.manual_seed(0)
        return {name: tensor.numpy() for name, tensor in Network().state_dict().items()}


def trained(weights, client, round_=0):
    """What a client makes of the weights. The higher its number, the further it moves."""
    random = np.random.default_rng([client, round_])
    return {
        name: np.asarray(
            array + 1
            if array.dtype == np.int64
            else array + (0.01 * (1 + client / 4) * random.standard_normal(array.shape)).astype(array.dtype)
        )
        for name, array in sorted(weights.items())
    }


def assert_same(actual, expected):
    """The same names, dtypes and bits, whether in tensors or in arrays."""
    torch.testing.assert_close(_tensors(actual), _tensors(expected), rtol=0, atol=0)


def _tensors(update):
    if isinstance(update, dict):
        return {name: _tensors(array) for name, array in update.items()}
    if isinstance(update, list):
        return list(map(_tensors, update))
    return update if isinstance(update, torch.Tensor) else torch.tensor(np.array(update))
