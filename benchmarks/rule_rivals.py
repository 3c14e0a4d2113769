"""The rules as one would write them in plain PyTorch, on an (n, d) tensor. They check nothing."""

import math

import torch
from torch.nn import functional

from dimkrum.rules.clipping import majority_cluster
from tests.rules import definitions


def median(x):
    n = len(x)
    return x.sort(0).values[(n - 1) // 2 : n // 2 + 1].mean(0)


def trimmed_mean(x, f):
    return x.sort(0).values[f:-f].mean(0)


def squared_distances(x):
    distances = x.new_zeros(len(x), len(x))
    rows, partners = torch.triu_indices(len(x), len(x), 1)
    distances[rows, partners] = distances[partners, rows] = functional.pdist(x) ** 2
    return distances


def squared_distances_by_product(x):
    """Faster, but it cancels: on whole weights it can pick the attacker."""
    products = x @ x.T
    return products.diagonal() + products.diagonal()[:, None] - 2 * products


def krum_scores(distances, f):
    return distances.sort(1).values[:, : max(len(distances) - f - 1, 2)].sum(1)


def multi_krum(x, f, m, distances=squared_distances):
    chosen = krum_scores(distances(x), f).argsort()[:m]
    return x[chosen[0]].clone() if m == 1 else x.new_zeros(len(x)).index_fill(0, chosen, 1 / m) @ x


def bulyan(x, f):
    distances, remaining, chosen = squared_distances(x).cpu(), list(range(len(x))), []
    while len(chosen) < len(x) - 2 * f:
        chosen.append(remaining.pop(krum_scores(distances[remaining][:, remaining], f).argmin()))
    kept = x[chosen]
    nearest = (kept - median(kept)).abs().topk(len(x) - 4 * f, 0, largest=False).indices
    return kept.gather(0, nearest).mean(0)


def rfa(x, iterations=4):
    z = x.mean(0)
    for _ in range(iterations):
        weights = 1 / (x - z).norm(dim=1).clamp(min=1e-5)
        z = weights / weights.sum() @ x
    return z


def crfl(x, w, radius, noise):
    model = w + rfa(x)
    return model * (radius / model.norm()).clamp(max=1) - w + noise * torch.randn_like(w)


def foolsgold(x, history=None):
    compared = x if history is None else history.add_(x)
    products = (compared @ compared.T).cpu().double()
    root = torch.linalg.cholesky(products)  # n short vectors with the same cosines
    return torch.from_numpy(definitions.foolsgold(torch.eye(len(x)).numpy(), root.numpy())).to(x) @ x


def residual_base(x):
    n = len(x)
    y, order = x.sort(0)
    r = torch.arange(n).to(x)[:, None]
    slope = median(torch.stack([median(((y - y[i]) / (r - i))[r[:, 0] != i]) for i in range(n)]))
    offsets = order.argsort(0) - (n - 1) / 2
    fit = median(y) + slope * offsets
    e = (x - fit).abs()
    tau = 1.4826 * (1 + 5 / (n - 1)) * median(e.sort(0).values[1:]) + 1e-7
    h = 1 / n + 12 * offsets**2 / (n * (n * n - 1))
    q = (2 * math.sqrt(2 / n) * (1 - h).sqrt() * tau / e).clamp(max=1)
    weights = (q * q.std(0)).sum(1) ** 2
    return weights / weights.sum() @ torch.where(q < 0.1, fit, x)


def aaa(x, network):
    root = torch.linalg.cholesky((x @ x.T).cpu().double()).numpy()
    layers = [network[name].double().numpy() for name in ("first", "second")]
    shares = definitions.aaa(torch.eye(len(x)).numpy(), definitions.aaa_features([root]), *layers)
    return torch.from_numpy(shares).to(x) @ x


def centered_clipping(x, v, radius, iterations=3):
    for _ in range(iterations):
        pulls = x - v
        v = v + (radius / pulls.norm(dim=1)).clamp(max=1) / len(x) @ pulls
    return v


def flame(x, w, noise):
    models = functional.normalize(x + w, dim=1)
    kept = majority_cluster((1 - models @ models.T).cpu().numpy())
    norms, weights = x.norm(dim=1), x.new_zeros(len(x))
    limit = norms.quantile(0.5)
    weights[kept] = (limit / norms[kept]).clamp(max=1) / len(kept)
    return weights @ x + noise * limit * torch.randn_like(w)


def clipped_mean(x, limit):
    return (limit / x.norm(dim=1)).clamp(max=1) / len(x) @ x


def nearest_neighbour_mixing(x, f):
    nearest = squared_distances(x).argsort(1)[:, : len(x) - f]
    return x.new_zeros(len(x), len(x)).scatter_(1, nearest, 1 / (len(x) - f)) @ x


def bucketing(x):
    return x[torch.randperm(len(x))].view(-1, 2, x.shape[1]).mean(1)
