"""Updates of many shapes, shared by the tests and the benchmarks."""

import torch


def _sparse(x, generator):
    return x * (torch.rand(x.shape, generator=generator, device=x.device) < 0.0003)


def _identical_clients(x, generator):
    x[1::2] = x[0]
    return x


def _one_run(x, generator):
    d = x.shape[1]
    x[-1, d // 3 : d // 3 + max(d // 400, 1)] += 50
    return x


def _client_scales(x, generator):
    return x * torch.randn(len(x), 1, generator=generator, device=x.device).exp()


def _one_far_client(x, generator):
    x[len(x) // 3] *= 1000
    return x


def _many_magnitudes(x, generator):
    return x * torch.exp2(torch.randint(-140, 100, x.shape, generator=generator, device=x.device))


def _hostile(x, generator):
    """Three clients aim at a sampler: one with periodic spikes, one with a ramp, and one with huge ties."""
    d = x.shape[1]
    x[0, ::256] += 50
    x[1 % len(x)] = torch.linspace(0, 1000, d, device=x.device)
    x[-1, d // 2 :] = torch.finfo(torch.float16).max
    return x


DISTRIBUTIONS = {
    "gaussian": lambda x, generator: x,
    "heavy-tailed": lambda x, generator: (x / x.roll(1, 1).flip(0)).clamp(-1e4, 1e4),
    "sparse": _sparse,
    "8-bit": lambda x, generator: (x * 24).round().clamp(-127, 127) / 128,
    "sign": lambda x, generator: x.sign(),
    "constant": lambda x, generator: x[:, :1].expand_as(x).clone(),
    "duplicated": _identical_clients,
    "client-scales": _client_scales,
    "one-far-client": _one_far_client,
    "one-run": _one_run,
    "hostile": _hostile,
    "many-magnitudes": _many_magnitudes,
}


def make_updates(distribution, n, d, dtype=torch.float32, device="cpu", seed=0):
    generator = torch.Generator(device).manual_seed(seed)
    wide = torch.promote_types(dtype, torch.float32)
    x = torch.randn(n, d, generator=generator, device=device, dtype=wide)
    return DISTRIBUTIONS[distribution](x, generator).to(dtype)
