"""Every rule under a name, small updates to feed them, and comparisons of nested results."""

import math
from functools import cache

import pytest
import torch
from torch.utils._pytree import tree_flatten, tree_map

import dimkrum
from dimkrum import AAA, ARC, Bucketing, Compose, NearestNeighborMixing, NormClipping
from tests.rules.text_cases import SpotlightOnAnything

N, D = 9, 60
SHAPES = {"a.weight": (4, 5), "b.weight": (30,), "c.bias": (2, 5)}
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


@cache
def network(width):
    features = torch.randn(2, N, width, generator=torch.Generator().manual_seed(0))
    return AAA.train(features, torch.ones(2, N, dtype=torch.bool), epochs=0, seed=0)


def toward_zero(weights):
    """A server's update for FLTrust, in whatever structure the weights have."""
    return tree_map(lambda own: -own, weights)


# Each takes the number of features that AAA would see. Noise is on, and seeded.
RULES = {
    "dim-krum": lambda _: dimkrum.DimKrum(rho=0.1, noise=0.5, seed=1),
    "dim-krum-fixed": lambda _: dimkrum.DimKrum(k=3, noise=0.1, adaptive_noise=False, seed=1),
    "quorum-krum": lambda _: dimkrum.QuorumKrum(rho=0.1),
    "fedavg": lambda _: dimkrum.FedAvg(),
    "median": lambda _: dimkrum.Median(),
    "trimmed-mean": lambda _: dimkrum.TrimmedMean(f=2),
    "krum": lambda _: dimkrum.Krum(),
    "krum-f": lambda _: dimkrum.Krum(f=2),
    "multi-krum": lambda _: dimkrum.MultiKrum(),
    "multi-krum-f": lambda _: dimkrum.MultiKrum(f=2),
    "bulyan": lambda _: dimkrum.Bulyan(),
    "bulyan-f": lambda _: dimkrum.Bulyan(f=1),
    "rfa": lambda _: dimkrum.RFA(),
    "crfl": lambda _: dimkrum.CRFL(radius=5, seed=1),
    "foolsgold": lambda _: dimkrum.FoolsGold(),
    "foolsgold-history": lambda _: dimkrum.FoolsGold(history=True),
    "residual-base": lambda _: dimkrum.ResidualBase(),
    "aaa": lambda width: AAA(network(width)),
    "centered-clipping": lambda _: dimkrum.CenteredClipping(radius=4),
    "flame": lambda _: dimkrum.FLAME(seed=1),
    "clipping+fedavg": lambda _: Compose(NormClipping(), dimkrum.FedAvg()),
    "clipping+dim-krum": lambda _: Compose(NormClipping(), dimkrum.DimKrum(rho=0.1, noise=0.5, seed=1)),
    "mixing+median": lambda _: Compose(NearestNeighborMixing(f=2), dimkrum.Median()),
    "bucketing+median": lambda _: Compose(Bucketing(), dimkrum.Median(), seed=1),
    "spotlight": lambda _: SpotlightOnAnything(),
    "alignins": lambda _: dimkrum.AlignIns(),
    "invariant": lambda _: dimkrum.InvariantAggregator(agreement=0.3, trim=0.3),
    "rlr": lambda _: dimkrum.RLR(3),
    "multi-metrics": lambda _: dimkrum.MultiMetrics(),
    "fltrust": lambda _: dimkrum.FLTrust(toward_zero),
    "dnc": lambda _: dimkrum.DnC(iterations=2, seed=1),
    "caf": lambda _: dimkrum.CAF(f=2),
    "arc+rlr": lambda _: Compose(ARC(f=2), dimkrum.RLR(3)),
}
UNBOUNDED = {"fedavg", "foolsgold", "foolsgold-history", "aaa", "rlr"}  # by definition, size buys influence
NEED_ORIGIN = {
    "quorum-krum",
    "spotlight",
    "foolsgold",
    "foolsgold-history",
    "aaa",
    "centered-clipping",
    "clipping+fedavg",
    "clipping+dim-krum",
    "invariant",
    "rlr",
    "arc+rlr",
}
NEED_GLOBAL = {"crfl", "flame", "alignins", "multi-metrics", "fltrust"}


def every_rule(only=RULES, but=()):
    return pytest.mark.parametrize("name", [name for name in RULES if name in only and name not in but])


def make(name, width=10):
    """`width` is 10 for flat updates and 30 for `as_dicts`."""
    return RULES[name](width)


def random_rows(n=N, d=D, seed=0, dtype=torch.float32, device="cpu"):
    values = torch.randn(n, d, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)
    return values.to(device, dtype)


def as_dict(row):
    pieces = row.split(list(map(math.prod, SHAPES.values())))
    return {
        key: piece.reshape(shape).clone() for (key, shape), piece in zip(SHAPES.items(), pieces, strict=True)
    }


def as_dicts(rows):
    return [as_dict(row) for row in rows]


def to_numpy(tree):
    return tree_map(lambda tensor: tensor.numpy(), tree)


def flat(tree):
    return torch.cat([torch.as_tensor(leaf).flatten() for leaf in tree_flatten(tree)[0]])


def assert_identical(actual, expected):
    (ours, our_spec), (theirs, their_spec) = tree_flatten(actual), tree_flatten(expected)
    assert our_spec == their_spec
    for own, wanted in zip(ours, theirs, strict=True):
        if isinstance(wanted, torch.Tensor):
            torch.testing.assert_close(own.cpu(), wanted.cpu(), rtol=0, atol=0)
        else:
            assert own == wanted


def assert_same_round(actual, expected):
    assert_identical(actual.update, expected.update)
    assert (actual.selected, actual.scores) == (expected.selected, expected.scores)
