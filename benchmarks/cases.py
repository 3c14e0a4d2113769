"""Inputs for the top-K benchmarks, and the rows that each of them is timed in."""

import math
from dataclasses import dataclass, fields
from functools import cache, lru_cache
from itertools import combinations, islice

import pytest
import torch
from torch.utils.benchmark import Timer

import dimkrum
from benchmarks import topk_rivals
from benchmarks.harness import ONE_READ, PAPER_D, PAPER_N
from dimkrum.ops.backends import why_unavailable
from dimkrum.storage import replacing
from tests.distributions import make_updates

_BERT_LAYER = [(768, 768), (768,)] * 4 + [(768,)] * 2 + [(3072, 768), (3072,), (768, 3072)] + [(768,)] * 3
BERT_SHAPES = [(30522, 768), (512, 768), (2, 768), (768,), (768,), *_BERT_LAYER * 12, (768, 768), (768,)]
BERT_D = sum(map(math.prod, BERT_SHAPES))

BACKENDS = {"cpu": ["cpu"], "cuda": ["cuda", "triton"]}
RIVALS = {
    "torch, per pair": topk_rivals.torch_per_pair,
    "torch, batched": topk_rivals.torch_batched,
    "numpy.partition": topk_rivals.numpy_partition,
    "CUB, 1 stream": lambda *args: topk_rivals.cub(*args, streams=1),
    "CUB, 4 streams": lambda *args: topk_rivals.cub(*args, streams=4),
}
STRONGEST = {"cpu": ["numpy.partition"], "cuda": ["CUB, 1 stream", "CUB, 4 streams"]}


@dataclass(frozen=True)
class Case:
    n: int = PAPER_N
    d: int = PAPER_D
    rho: float = 1e-3
    dtype: torch.dtype = torch.float32
    layout: str = "matrix"  # or "vectors" or "bert"
    distribution: str = "gaussian"  # one of tests.distributions, or "real"

    def __str__(self):
        unusual = [
            (f.name, getattr(self, f.name)) for f in fields(self)[2:] if getattr(self, f.name) != f.default
        ]
        words = [
            f"rho={value:g}" if name == "rho" else str(value).removeprefix("torch.")
            for name, value in unusual
        ]
        return " ".join([f"{self.n} x {self.d:,}", *words])

    @property
    def k(self):
        return max(1, int(self.rho * self.d))

    @property
    def bytes(self):
        return self.n * self.d * self.dtype.itemsize


@lru_cache(maxsize=1)
def _inputs(case, device, data_dir, kept_in):
    _inputs.cache_clear()  # two large cases may not fit together
    if case.distribution == "real":
        x = _real_updates(case, device, data_dir, kept_in and kept_in / f"{case.n}x{case.d}.pt")
    else:
        x = make_updates(case.distribution, case.n, case.d, case.dtype, device)
    if case.layout == "matrix":
        return x, x
    if case.layout == "vectors":
        return x, [row.clone() for row in x]
    sizes = list(map(math.prod, BERT_SHAPES))
    pieces = [enumerate(zip(row.split(sizes), BERT_SHAPES, strict=True)) for row in x]
    return x, [{f"tensor{i}": piece.view(shape).clone() for i, (piece, shape) in own} for own in pieces]


def _real_updates(case, device, data_dir, path):
    """Training on a CPU takes minutes, so the updates are kept at `path`, if there is one."""
    from benchmarks.real_updates import textcnn_updates

    if path is None:
        return textcnn_updates(data_dir, device, case.n, case.d)
    if not path.exists():
        with replacing(path) as temporary:
            torch.save(textcnn_updates(data_dir, device, case.n, case.d), temporary)
    return torch.load(path).clone()  # into pages like those of the other cases


def inputs(request, case, device):
    """The case as a stacked matrix, and in its own layout."""
    if case.distribution != "real":
        return _inputs(case, device, None, None)
    pytest_cache = getattr(request.config, "cache", None) if device == "cpu" else None
    data_dir = request.getfixturevalue("data_dir")
    return _inputs(case, device, data_dir, pytest_cache and pytest_cache.mkdir("updates"))


def some_pairs(case, gaps):
    """The first pairs, with about this many gaps in all."""
    count = min(max(gaps // case.d // 2 * 2, 2), 1024)
    return list(islice(combinations(range(case.n), 2), count))


def time_read(bench, case, x, device):
    bench(str(case), ONE_READ, x.sum, device, "floor")


def add_arithmetic_floor(bench, case, device, label):
    """A subtraction and a comparison for each gap take the issue slots of two fused multiply-adds."""
    flops = 4 * math.comb(case.n, 2) * case.d * (2 if case.dtype == torch.float64 else 1)
    bench.computed(label, "pairwise arithmetic", flops / _float32_flops_per_second(device), device)


@cache
def _float32_flops_per_second(device):
    """The best rate of a large matrix product. On AMD processors oneDNN's is twice the default's."""
    a = torch.randn(2048, 2048) if device == "cpu" else torch.randn(8192, 8192, device=device)
    forms = [a, a.to_mkldnn()] if device == "cpu" and torch.backends.mkldnn.is_available() else [a]
    timers = [
        Timer("torch.nn.functional.linear(a, a)", globals={"a": form}, num_threads=torch.get_num_threads())
        for form in forms
    ]
    return 2 * len(a) ** 3 / min(timer.timeit(3).median for timer in timers)


def time_backend(bench, case, x, updates, backend, device, target):
    if reason := why_unavailable(backend):
        pytest.skip(reason)

    def call():
        return dimkrum.topk_distances(updates, case.rho, backend=backend)

    pairs = some_pairs(case, 2 * PAPER_D)
    check = topk_rivals.numpy_partition if device == "cpu" else topk_rivals.torch_per_pair
    ours = torch.stack([distances[pair] for distances in [call()] for pair in pairs])
    torch.testing.assert_close(ours, check(x, case.k, pairs)(), rtol=1e-12, atol=0)
    bench(str(case), backend, call, device, target=target, output_bytes=8 * case.n**2, read=x.sum)


def time_rival(bench, case, x, name, device, gaps):
    """A rival's time goes by the pair, so past `gaps` it is measured on the first pairs and scaled up."""
    pairs = some_pairs(case, gaps)
    call = RIVALS[name](x, case.k, pairs)
    ours = dimkrum.topk_distances(x, case.rho)[tuple(zip(*pairs, strict=True))]
    torch.testing.assert_close(call(), ours, rtol=1e-12, atol=0)
    scale = math.comb(case.n, 2) / len(pairs)
    bench(str(case), name + " (scaled)" * (scale > 1), call, device, "rival", scale=scale)


def time_round(bench, case, x, updates, device, target):
    """A whole round of Algorithm 1, with noise. Without noise it must be the mean of those selected."""
    quiet = dimkrum.DimKrum(rho=case.rho)(updates, final=True)
    first = quiet.update["tensor0"].flatten() if case.layout == "bert" else quiet.update
    expected = x[list(quiet.selected), :10_000].double().mean(0).to(x.dtype)
    torch.testing.assert_close(first[:10_000], expected)
    rule = dimkrum.DimKrum(rho=case.rho)
    output_bytes = case.bytes // case.n
    bench(
        str(case),
        "DimKrum round",
        lambda: rule(updates),
        device,
        "other",
        target,
        output_bytes=output_bytes,
        read=x.sum,
    )
