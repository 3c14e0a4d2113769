import pytest
import torch

from dimkrum.simulation.theory import detection_indicators, error_bound, error_probability


def sampled_error(delta, sigma):
    noise = torch.randn(2, 200_000, len(delta), generator=torch.Generator().manual_seed(0)) * sigma
    return ((noise[0] + delta).square().sum(1) < noise[1].square().sum(1)).double().mean().item()


def test_error_probability_is_exact():
    assert error_probability([0, 0.5, 1, -2, 4]).tolist() == pytest.approx(
        [0.5, 0.4618, 0.3645, 0.1449, 0.0047], abs=5e-5
    )
    assert error_probability(3.0, 2.0).item() == pytest.approx(
        sampled_error(torch.tensor([3.0]), 2.0), abs=4e-3
    )
    assert 0 < error_probability(30.0) < 1e-90


def test_error_bound_holds_and_is_loose():
    assert error_bound([1.0] * 10) == pytest.approx(0.8)
    assert error_bound([0.0]) == float("inf")
    delta, sigma = torch.tensor([4.0, -3.0, 1.0]), torch.tensor([1.0, 2.0, 0.5])
    assert error_bound(delta, sigma) == pytest.approx(4 * (17 + 52 + 0.3125) / 26**2)
    assert 0 < sampled_error(delta, sigma) < error_bound(delta, sigma)


def test_indicators_match_their_definition():
    updates = torch.randn(7, 500, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    updates[2, :5] += 8
    found = detection_indicators(updates, 2, fractions=(1e-5, 0.01, 1.0))
    honest = updates[[0, 1, 3, 4, 5, 6]]
    delta = updates[2] - honest.mean(0)
    for count, ratio, strength in zip((1, 5, 500), *found, strict=True):
        top = delta.abs().argsort(descending=True)[:count]
        sums = torch.cdist(updates[:, top], updates[:, top]).sort().values[:, :4].sum(1)
        assert ratio == pytest.approx((sums[2] / sums.median()).item(), rel=1e-5)
        assert strength == pytest.approx(
            (delta[top].square().mean() / honest[:, top].var(0).mean()).sqrt().item(), rel=1e-5
        )
    assert found.dis_sum_ratio[1] > 3 * found.dis_sum_ratio[2]


@pytest.mark.parametrize(
    ("call", "name"),
    [
        (lambda: error_probability(1.0, 0.0), "sigma"),
        (lambda: detection_indicators(torch.ones(2, 4), 0), "updates"),
        (lambda: detection_indicators(torch.ones(3, 4), 3), "attacker"),
        (lambda: detection_indicators(torch.ones(3, 4), 0, [0.0]), "fractions"),
    ],
)
def test_bad_arguments_are_named(call, name):
    with pytest.raises(ValueError, match=name):
        call()
