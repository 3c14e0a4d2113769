"""The primitives behind Spotlight, against their definitions in float64."""

import pytest
import torch

from dimkrum.ops import powers
from dimkrum.ops.rows import row_norms, sum_rows
from tests.backends import backend_fixture
from tests.rules.cases import DEVICES

BUDGETS = [2**12, 2**28]
backend = backend_fixture()


def draw(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed), dtype=torch.float64)


def defined_log_powers(weights, table):
    values, vectors = torch.linalg.eigh(weights.T @ weights)
    scale = values[-min(weights.shape) :].log().mean().exp()
    along = torch.nn.functional.normalize(table, dim=1) @ vectors
    return -(along.square() / (values / scale + powers.LOADING)).sum(1).log()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize(("height", "width"), [(400, 200), (16, 200), (60, 7)])
@pytest.mark.parametrize(
    ("dtype", "products", "tolerance"),
    [
        (torch.float64, torch.float64, 5e-4),
        (torch.float32, torch.float32, 5e-4),
        (torch.float32, torch.bfloat16, 2e-2),
    ],
)
def test_log_powers(device, budget, height, width, dtype, products, tolerance, monkeypatch):
    monkeypatch.setattr(powers, "product_dtype", lambda *_: products)
    monkeypatch.setattr(powers, "HOST_RUN", 16)
    weights, table = draw(3, height, width), draw(70, width, seed=1) * draw(70, 1).exp()
    weights[1] += draw(height, 1) * table[5] / table[5].norm() * 3
    weights /= weights.norm(dim=(1, 2), keepdim=True)
    table[0] = 0
    own = weights.to(device, dtype)
    found = powers.log_powers(own.__getitem__, 3, table.to(dtype), dtype, own.device, budget).cpu().double()
    expected = torch.stack([defined_log_powers(client, table) for client in weights])
    assert found[:, 0].isnan().all()
    torch.testing.assert_close(found[:, 1:], expected[:, 1:], rtol=0, atol=tolerance)
    assert found[1, 1:].argmax() == 4


@pytest.mark.parametrize(("words", "width"), [(1, 2), (47, 7), (49, 64), (200, 301)])
def test_the_fused_kernel(backend, words, width, monkeypatch):
    monkeypatch.setattr(powers, "product_dtype", lambda *_: torch.float32)
    monkeypatch.setattr(powers, "_by_bands", None)
    weights, table = draw(3, 400, width) / 20 / width**0.5, draw(width, words, seed=1).T
    found = powers.log_powers(weights.float().__getitem__, 3, table, torch.float32, table.device, 2**28)
    expected = torch.stack([defined_log_powers(client, table) for client in weights])
    torch.testing.assert_close(found.double(), expected, rtol=0, atol=5e-4)


@pytest.mark.parametrize("scale", [1e-15, 1.0, 1e15])
def test_no_word_overflows_the_fused_kernel(backend, scale):
    """A word along a filter's row has the largest product, and a word on one axis the largest value."""
    filters = draw(2, 33, 33).tril()
    table, found = scale * torch.cat([filters[0], -torch.eye(33)]), torch.zeros(66, 2)
    powers._fused(filters.float())(table.float(), found)
    expected = torch.einsum("fij,wj->wfi", filters, table).square().sum(2)
    torch.testing.assert_close(found.double(), expected, rtol=1e-3, atol=0)


def test_the_host_skips_the_zeros_of_a_wide_filter():
    assert powers.band_edges(200, torch.device("cpu")) == [0, 96, 200]


@pytest.mark.parametrize("rank", [0, 1])
def test_degenerate_weights_have_finite_powers(rank):
    weights = (draw(500, rank) @ draw(rank, 300)).float() / 400
    assert (
        powers.log_powers(lambda _: weights, 1, draw(9, 300), weights.dtype, weights.device, 2**20)
        .isfinite()
        .all()
    )


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("budget", BUDGETS)
@pytest.mark.parametrize("shape", [(300,), (50, 20), (50, 4, 3)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("has_origin", [False, True])
def test_row_norms_and_sums(device, budget, shape, dtype, has_origin):
    *clients, origin = stacked = draw(5, *shape).to(device, dtype)
    base = origin.double() * has_origin
    offsets = (stacked[:4].double() - base).view(4, shape[0], -1)
    origin, weights = origin if has_origin else None, draw(4, shape[0]).to(device, torch.float32)
    torch.testing.assert_close(row_norms(clients, origin, torch.float32, budget), offsets.norm(dim=2).float())
    sum_rows(clients, origin, weights, out := torch.empty_like(clients[0]), budget)
    torch.testing.assert_close(out, (base + (weights[..., None] * offsets).sum(0).view(shape)).to(dtype))
