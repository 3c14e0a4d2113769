"""The rules as their papers define them, in float64 NumPy, sharing nothing with the package."""

import math

import numpy as np
from numpy.linalg import norm


def dim_krum(x, k, memory, alpha=0.9):
    """One round of Algorithm 1 without noise: the mean, S, and the new memory."""
    n = len(x)
    d = np.array([[np.sort(np.abs(a - b))[-k:].mean() for b in x] for a in x])
    near = [sorted(range(n), key=lambda j: (j != i, d[i, j]))[: math.ceil((n + 1) / 2)] for i in range(n)]
    memory = np.array([d[i, near[i]].sum() for i in range(n)]) + alpha * memory
    chosen = sorted(near[memory.argmin()])
    return x[chosen].mean(0), chosen, memory


def quorum_krum(x, k, memory):
    """One round: the mean, the clients admitted, and the new memory."""
    n, half = len(x), len(x) // 2
    gap, angle, collusion = np.zeros((3, n))
    for i, own in enumerate(x):
        others = np.delete(x, i, 0)
        gap[i] = sorted(np.sort(np.abs(own - other))[-k:].mean() for other in others)[half - 1]
        angles = sorted(1 - own @ other / norm(own) / norm(other) + 1e-4 for other in others)[:half]
        angle[i], collusion[i] = np.mean(angles), angles[-1] + (angles[-1] - angles[0])
    *measures, size = (own / sorted(own)[half] for own in (gap, angle, collusion, norm(x, axis=1)))
    chance = 1.5 * x.shape[1] ** -0.5
    least_spreads = max(0.02, 0.3 / k**0.7), max(0.006, chance), max(0.01, 2 * chance)
    scales = [(4, 1), *[(2.25, 10) if np.isscalar(memory) else (4, 1)] * 2]  # the first round's memory is 0
    memory = 0.97 * np.where(memory > 10, memory, memory / 2)
    for ratios, least_spread, (free, weight) in zip(measures, least_spreads, scales, strict=True):
        excess = ratios - np.median(ratios)
        variance = (1.48 * np.median(np.sort(excess)[:half])) ** 2 + least_spread**2
        memory = memory + np.clip(weight * (np.maximum(excess, 0) ** 2 / variance - free), 0, 96)
    gap, _, collusion = measures
    ranking = sorted(range(n), key=lambda i: (max(gap[i], size[i], 2), memory[i], gap[i] + collusion[i]))
    clean = [i for i in range(n) if max(gap[i], size[i]) <= 2 and memory[i] <= 3]
    chosen = clean if len(clean) > half else sorted(ranking[: half + 1])
    return x[chosen].mean(0), chosen, memory


def krum_scores(x, f):
    n = len(x)
    others = [sorted(norm(x[i] - x[j]) for j in range(n) if j != i) for i in range(n)]
    if f is None:
        return np.array([sum(own[: n // 2]) for own in others])
    return np.array([sum(value**2 for value in own[: max(n - f - 2, 1)]) for own in others])


def krum(x, f=None):
    return x[krum_scores(x, f).argmin()]


def multi_krum(x, f=None, m=None):
    if f is None:
        return x[norm(x - krum(x), axis=1).argsort()[: len(x) // 2 + 1]].mean(0)
    return x[krum_scores(x, f).argsort()[: m or len(x) - f]].mean(0)


def bulyan(x, f=None):
    n, chosen = len(x), []
    while len(chosen) < (n // 2 + 1 if f is None else n - 2 * f):
        winner = krum_scores(x, f).argmin()
        chosen.append(x[winner])
        x = np.delete(x, winner, 0)
    if f is None:
        return np.mean(chosen, 0)
    columns = np.transpose(chosen)
    return np.array([own[np.abs(own - np.median(own)).argsort()[: n - 4 * f]].mean() for own in columns])


def trimmed_mean(x, f):
    return np.sort(x, 0)[f : len(x) - f].mean(0)


def weiszfeld(x, iterations, tolerance=0.0):
    z = x.mean(0)
    for _ in range(iterations):
        before = norm(x - z, axis=1)
        z = np.average(x, 0, 1 / np.maximum(before, 1e-5))
        after = norm(x - z, axis=1)
        if abs(before.sum() - after.sum()) < tolerance * after.sum():
            break
    return z


def crfl(x, w, t, radius):
    """Without noise."""
    model = w + weiszfeld(x, 500)
    return model * min(1, (radius + 0.05 * t) / norm(model)) - w


def foolsgold(x, history):
    n = len(x)
    c = np.array(
        [
            [0 if i == j else a @ b / norm(a) / norm(b) for j, b in enumerate(history)]
            for i, a in enumerate(history)
        ]
    )
    v = c.max(1) + 1e-5
    for i in range(n):
        for j in range(n):
            if v[i] < v[j]:
                c[i, j] *= v[i] / v[j]
    a = np.clip(1 - c.max(1), 0, 1)
    a /= a.max()
    a[a == 1] = 0.99
    a = np.clip(np.log(a / (1 - a) + 1e-5) + 0.5, 0, 1)
    return a @ x / a.sum()


def residual_base(x):
    n, corrected, total = len(x), x.copy(), 0
    for column, y in enumerate(x.T):
        r, c = y.argsort(kind="stable").argsort(), (n - 1) / 2
        slopes = [np.median([(y[j] - y[i]) / (r[j] - r[i]) for j in range(n) if j != i]) for i in range(n)]
        fit = np.median(y) + np.median(slopes) * (r - c)
        e = np.abs(y - fit)
        tau = 1.4826 * (1 + 5 / (n - 1)) * np.median(np.sort(e)[1:]) + 1e-7
        h = 1 / n + 12 * (r - c) ** 2 / (n * (n * n - 1))
        q = np.minimum(1, 2 * math.sqrt(2 / n) * np.sqrt(1 - h) * tau / np.maximum(e, 1e-300))
        corrected[:, column] = np.where(q < 0.1, fit, y)
        total = total + q * q.std(ddof=1)
    return total**2 @ corrected / (total**2).sum()


def aaa_features(tensors):
    """`tensors` holds an (n, size) matrix for each tensor."""
    features = []
    for x in tensors:
        _, s, vt = np.linalg.svd(x.T, full_matrices=False)
        own = [value * v * np.sign(v[np.abs(v).argmax()]) for value, v in zip(s[:10], vt, strict=False)]
        features += own + [np.zeros(len(x))] * (min(10, x.shape[1]) - len(own))
    return np.transpose(features)


def aaa(x, z, first, second):
    def encode(v):
        hidden = first @ v
        out = second @ np.where(hidden > 0, hidden, 0.01 * hidden)
        return out / norm(out)

    q = np.median(z, 0)
    for _ in range(5):
        a = np.exp([10 * encode(q) @ encode(own) for own in z])
        a /= a.sum()
        a[a <= 0.005] = 0
        q = a @ z
    return a @ x / a.sum()


def clip(x, limit):
    return np.array([own * min(1, limit / max(norm(own), 1e-300)) for own in x])


def centered_clipping(x, v, tau, steps=3):
    for _ in range(steps):
        v = v + clip(x - v, tau).mean(0)
    return v


def flame(x, w):
    """Without noise."""
    from sklearn.cluster import HDBSCAN

    models = (w + x) / norm(w + x, axis=1, keepdims=True)
    distances = np.array([[norm(a - b) ** 2 / 2 for b in models] for a in models])
    clusters = HDBSCAN(len(x) // 2 + 1, 1, metric="precomputed", allow_single_cluster=True, copy=True)
    return clip(x[clusters.fit_predict(distances) == 0], np.median(norm(x, axis=1))).mean(0)


def nearest_neighbour_mixing(x, f):
    return np.array([x[norm(x - own, axis=1).argsort()[: len(x) - f]].mean(0) for own in x])


def sign_agreement(x, k):
    """Values that tie with the k-th largest share the last places."""
    majority, shares = np.sign(np.sign(x).sum(0)), []
    for own in x:
        agrees, edge = np.sign(own) == majority, np.sort(np.abs(own))[-k]
        larger = np.abs(own) > edge
        shares.append((agrees[larger].sum() + (k - larger.sum()) * agrees[np.abs(own) == edge].mean()) / k)
    return np.array(shares)


def alignins(x, w, rho=0.3, cutoffs=(1, 1)):
    scores = sign_agreement(x, int(rho * x.shape[1])), x @ w / norm(x, axis=1) / norm(w)
    signs, cosines = (np.abs(own - np.median(own)) / own.std() for own in scores)
    kept = x[(signs < cutoffs[0]) & (cosines < cutoffs[1])]
    if not len(kept):
        return np.zeros_like(w)
    return clip(kept, sorted(norm(kept, axis=1))[(len(kept) - 1) // 2]).mean(0)


def invariant(x, agreement=0.6, trim=0.45):
    dropped = int(trim * len(x))
    return np.sort(x, 0)[dropped : len(x) - dropped].mean(0) * (np.abs(np.sign(x).mean(0)) >= agreement)


def rlr(x, margin):
    return np.where(np.abs(np.sign(x).sum(0)) >= margin, 1, -1) * x.mean(0)


def multi_metrics_scores(models):
    def distances(a, b):
        return (1 - a @ b / norm(a) / norm(b)) ** 2, norm(a - b, 1), abs(norm(a) - norm(b))

    features = np.array([np.sum([distances(a, b) for b in models], 0) for a in models])
    return np.array([own @ np.linalg.solve(np.cov(features.T), own) for own in features])


def multi_metrics(x, w):
    return x[multi_metrics_scores(x + w).argsort()[: int(0.3 * len(x))]].mean(0)


def fltrust(x, server):
    trust = np.maximum(x @ server / norm(x, axis=1) / norm(server), 0)
    return trust @ (x * norm(server) / norm(x, axis=1)[:, None]) / trust.sum()


def dnc(x, f, samples):
    kept = set(range(len(x)))
    for columns in samples:
        centred = x[:, columns] - x[:, columns].mean(0)
        scores = (centred @ np.linalg.svd(centred, full_matrices=False)[2][0]) ** 2
        kept &= set(scores.argsort()[: len(x) - f])
    return x[sorted(kept)].mean(0)


def caf(x, f):
    c, candidates = np.ones(len(x)), []
    while c.sum() > len(x) - 2 * f:
        mean = np.average(x, 0, c)
        values, vectors = np.linalg.eigh(np.cov(x.T, aweights=c, ddof=0))
        candidates.append((values[-1], mean))
        tau = ((x - mean) @ vectors[:, -1]) ** 2 * (c > 0)
        c = c * (1 - tau / tau.max())
    return min(candidates, key=lambda candidate: candidate[0])[1]


def arc(x, f):
    return clip(x, sorted(norm(x, axis=1), reverse=True)[int(2 * f / len(x) * (len(x) - f))])
