"""The rules as one would write them in plain PyTorch, on an (n, d) tensor. They check nothing."""

import math

import numpy as np
import torch
from torch.nn import functional

from dimkrum.rules.clipping import majority_cluster
from tests.rules import definitions


def median(x):
    n = len(x)
    return x.sort(0).values[(n - 1) // 2 : n // 2 + 1].mean(0)


def trimmed_mean(x, f):
    return x.sort(0).values[f:-f].mean(0)


def from_pairs(x, pairs):
    distances = x.new_zeros(len(x), len(x))
    rows, partners = torch.triu_indices(len(x), len(x), 1)
    distances[rows, partners] = distances[partners, rows] = pairs
    return distances


def squared_distances(x):
    return from_pairs(x, functional.pdist(x) ** 2)


def squared_distances_by_product(x):
    """Faster, but it cancels: on whole weights it can pick the attacker."""
    products = x @ x.T
    return products.diagonal() + products.diagonal()[:, None] - 2 * products


def krum_scores(distances, f):
    return distances.sort(1).values[:, : max(len(distances) - f - 1, 2)].sum(1)


def multi_krum(x, f, m, distances=squared_distances):
    chosen = krum_scores(distances(x), f).argsort()[:m]
    return x[chosen[0]].clone() if m == 1 else mean_of(x, chosen)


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


def mean_of(x, chosen):
    return x.new_zeros(len(x)).index_fill(0, chosen, 1 / len(chosen)) @ x


def alignins(x, w):
    signs, norms, k = x.sign(), x.norm(dim=1), int(0.3 * x.shape[1])
    largest = x.abs().topk(k, sorted=False).indices
    agreement = (signs == signs.sum(0).sign()).gather(1, largest).count_nonzero(1).double() / k
    kept = torch.ones(len(x), dtype=torch.bool, device=x.device)
    for own in (agreement, x @ w / norms):
        kept &= (own - own.quantile(0.5)).abs() < own.std(correction=0)
    return (norms[kept].median() / norms).clamp(max=1) * kept / kept.sum() @ x


def invariant(x):
    return trimmed_mean(x, int(0.45 * len(x))) * (x.sign().sum(0).abs_() >= 0.6 * len(x))


def rlr(x, margin):
    mean = x.mean(0)
    return torch.where(x.sign().sum(0).abs_() >= margin, mean, -mean)


def multi_metrics(x, w):
    along = (x @ w).double()
    products = (x @ x.T).double() + along + along[:, None] + w @ w
    sizes = products.diagonal().sqrt()
    angles = (1 - products / sizes / sizes[:, None]) ** 2
    features = torch.stack(
        (angles, from_pairs(x, functional.pdist(x, 1)), (sizes - sizes[:, None]).abs())
    ).sum(2)
    features /= features.std(1, keepdim=True)
    scores = (features * torch.linalg.solve(features.cov(), features)).sum(0)
    return mean_of(x, scores.argsort()[: int(0.3 * len(x))])


def fltrust(x, server):
    norms = x.norm(dim=1)
    trust = (x @ server / norms).relu()
    return trust / trust.sum() * server.norm() / norms @ x


def sampled_columns(x, generator):
    columns = generator.choice(x.shape[1], 10_000, replace=False, shuffle=False)
    return x.index_select(1, torch.from_numpy(np.sort(columns)).to(x.device))


def dnc(x, f, iterations, generator):
    kept = torch.ones(len(x), dtype=torch.bool, device=x.device)
    for _ in range(iterations):
        sample = sampled_columns(x, generator)
        sample -= sample.mean(0)
        kept[torch.linalg.eigh(sample @ sample.T).eigenvectors[:, -1].abs().topk(f).indices] = False
    return mean_of(x, kept.nonzero()[:, 0])


def caf(x, f, distances=squared_distances):
    squared, c, candidates = distances(x).double(), x.new_ones(len(x), dtype=torch.float64), []
    while c.sum() > len(x) - 2 * f:
        p = c / c.sum()
        products = (squared @ p + (squared @ p)[:, None] - squared - p @ squared @ p) / 2
        values, vectors = torch.linalg.eigh(p.sqrt() * products * p.sqrt()[:, None])
        candidates.append((values[-1], p))
        tau = (products @ (p.sqrt() * vectors[:, -1])) ** 2 * (c > 0)
        c = c * (1 - tau / tau.max())
    return min(candidates, key=lambda candidate: candidate[0])[1].to(x) @ x


def arc_mean(x, f):
    norms, n = x.norm(dim=1), len(x)
    return (norms.kthvalue(n - 2 * f * (n - f) // n).values / norms).clamp(max=1) / n @ x
