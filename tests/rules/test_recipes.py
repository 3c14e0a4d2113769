"""Steps and a rule, put together by name."""

import pytest
import torch

from dimkrum import Bucketing, Compose, Median, NearestNeighborMixing, NormClipping, TrimmedMean, make_rule

CHAIN = "norm-clipping+nearest-neighbor-mixing+trimmed-mean"


@pytest.mark.parametrize(
    ("name", "options", "expected"),
    [
        (
            CHAIN,
            {"f": 2, "max_norm": 1.0},
            Compose(NormClipping(1.0), NearestNeighborMixing(2), TrimmedMean(f=2)),
        ),
        (
            CHAIN,
            {"f": 2, "nearest_neighbor_mixing": {"f": 3}},
            Compose(NormClipping(), NearestNeighborMixing(3), TrimmedMean(f=2)),
        ),
        ("bucketing+median", {"size": 3, "seed": 5}, Compose(Bucketing(3), Median(), seed=5)),
    ],
)
def test_a_name_makes_the_composition(name, options, expected):
    rule, updates = make_rule(name, **options), torch.randn(9, 50, generator=torch.Generator().manual_seed(0))
    assert (rule.name, repr(rule)) == (name, repr(expected))
    assert torch.equal(rule(updates).update, expected(updates).update)


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("norm-clipping", {}, r"Put a rule after it, as in norm-clipping\+fedavg"),
        ("clipping+median", {}, "Did you mean 'norm-clipping'"),
        ("median+krum", {}, "Unknown step 'median'"),
        (CHAIN, {"maxnorm": 1}, "Did you mean 'max_norm'"),
        (CHAIN, {"norm_clipping": {"f": 1}}, "Unknown norm-clipping option 'f'"),
        (CHAIN, {"norm_clipping": 1}, "must be a table"),
    ],
)
def test_mistakes_are_named(name, options, message):
    with pytest.raises(ValueError, match=message):
        make_rule(name, **options)
