"""Where a GPU call's time goes, and how the launch settings change it.

    python -m benchmarks.gpu_timing stages
    python -m benchmarks.gpu_timing settings

"By events" is the GPU's own time: the work is queued behind a pause, so the host's share is hidden. "By the
clock" is what a caller waits. Both are medians, with L2 flushed. Without a GPU this only rehearses, on a few
columns, with whichever back ends are emulated or interpreted.
"""

import sys
import time
from dataclasses import replace
from statistics import median
from unittest import mock

import torch

import dimkrum
from benchmarks.cases import Case
from benchmarks.harness import flush_l2, hardware
from dimkrum import ops
from dimkrum.ops.backends import GPU_BACKENDS, why_unavailable
from dimkrum.ops.context import LaunchSettings, launch_settings
from dimkrum.ops.topk import QueuedDistances, driver
from tests.distributions import make_updates

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
REPEATS = 25 if DEVICE == "cuda" else 1
PAUSE_CYCLES = 1_000_000  # longer than the host takes to queue a call
REHEARSED_COLUMNS = 600
STAGES = ("sample", "bracket", "scan", "select")

CASES = [Case(), Case(dtype=torch.bfloat16), Case(n=4), Case(d=1_000_003), Case(n=32), Case(n=100, d=100_003)]
VALUES = {
    "overlap_stages": (False, True),
    "early_chunks": (0, 1, 2, 3),
    "chunks_ahead": (0, 1, 2),
    "least_waves": (1, 2, 4),
    "few_keys": (1024, 4096, 32768),
    "sum_threads": (32, 64, 128),
    "triton_few_keys": (512, 2048, 8192),
    "triton_pair_keys": (4096, 8192),
    "triton_pair_warps": (8, 16, 32),
    "triton_scan_warps": (16, 32, 64, 128),
    "triton_scan_bytes": (8, 16),
}


def updates(case):
    if DEVICE == "cpu":
        case = replace(case, n=min(case.n, 3), d=REHEARSED_COLUMNS)
    return make_updates(case.distribution, case.n, case.d, case.dtype, DEVICE)


def mark():
    if DEVICE == "cpu":
        return time.perf_counter()
    event = torch.cuda.Event(enable_timing=True)
    event.record()
    return event


def between(first, last):
    if DEVICE == "cpu":
        return (last - first) * 1e6
    last.synchronize()
    return first.elapsed_time(last) * 1e3


def repeated(measure, paused):
    """The results of `measure`, but for the first, which compiles."""
    results = []
    for _ in range(REPEATS + 1):
        if DEVICE == "cuda":
            flush_l2()
            torch.cuda._sleep(PAUSE_CYCLES) if paused else torch.cuda.synchronize()
        results.append(measure())
    return results[1:]


def by_events(queue):
    def measure():
        first, _kept, last = mark(), queue(), mark()
        return between(first, last)

    return median(repeated(measure, paused=True))


def by_the_clock(call):
    def measure():
        start = time.perf_counter()
        call()
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return (time.perf_counter() - start) * 1e6

    return median(repeated(measure, paused=False))


def queue_distances(x, case, backend):
    k = max(1, int(case.rho * x.shape[1]))
    return lambda: QueuedDistances(ops.Matrix.from_stacked(x), k, backend, on_host=True)


def queue_mean(x, backend):
    """As in a Dim-Krum round: a majority of the rows, with adaptive noise."""
    matrix, rows, noise = ops.Matrix.from_stacked(x), range(len(x) // 2 + 1), ops.Noise(3.0, 0)
    return lambda: ops.mean(matrix, rows, noise=noise, check=False, backend=backend)


def by_stage(queue, backend):
    """An event between two stages keeps them from overlapping, so these add up to more than the whole."""
    kernels, spans = driver.kernels_for(backend), []

    def marked(stage):
        def launch(*arguments):
            first = mark()
            getattr(kernels, stage)(*arguments)
            spans.append((stage, first, mark()))

        return launch

    def measure():
        spans.clear()
        queue().result()
        return [sum(between(*span) for name, *span in spans if name == stage) for stage in STAGES]

    stand_in = mock.Mock(**{stage: marked(stage) for stage in STAGES})
    with mock.patch.object(driver, "kernels_for", lambda name: stand_in):
        return list(map(median, zip(*repeated(measure, paused=True), strict=True)))


def show(*cells):
    print("|", " | ".join(f"{c:.1f}" if isinstance(c, float) else str(c) for c in cells), "|", flush=True)


def show_header(*cells):
    print(f"{hardware(DEVICE)}, microseconds\n")
    show(*cells)
    show(*["---"] * len(cells))


def stages(backends):
    by_events_and_clock = [
        f"{what} by {how}" for how in ("events", "the clock") for what in ("read", "distances")
    ]
    show_header("case", "back end", *STAGES, "noisy mean", *by_events_and_clock, "round by the clock")
    for case in CASES:
        x = updates(case)
        for backend in backends:
            queue, rule = queue_distances(x, case, backend), dimkrum.DimKrum(backend=backend)
            show(
                case,
                backend,
                *by_stage(queue, backend),
                *map(by_events, (queue_mean(x, backend), x.sum, queue)),
                by_the_clock(x.sum),
                by_the_clock(lambda: dimkrum.topk_distances(x, backend=backend)),  # noqa: B023
                by_the_clock(lambda: rule(x)),  # noqa: B023
            )


def settings(backends):
    """One setting at a time, with the others at their defaults. None may change a result."""
    show_header("setting, by events", *CASES)
    inputs = {case: updates(case) for case in CASES}
    for name, default in LaunchSettings()._asdict().items():
        backend = "triton" if name.startswith("triton") else "cuda"
        if backend not in backends:
            continue
        is_sum = name.startswith("sum")
        queues = [
            queue_mean(x, backend) if is_sum else queue_distances(x, case, backend)
            for case, x in inputs.items()
        ]
        finish = (lambda queue: queue()[0]) if is_sum else (lambda queue: torch.tensor(queue().result()))
        expected = list(map(finish, queues))
        for value in VALUES[name]:
            with launch_settings(**{name: value}):
                assert all(map(torch.equal, map(finish, queues), expected)), (
                    f"{name}={value} changed a result"
                )
                show(f"{name}={value}" + " (default)" * (value == default), *map(by_events, queues))


if __name__ == "__main__":
    missing = {backend: reason for backend in GPU_BACKENDS if (reason := why_unavailable(backend))}
    {"stages": stages, "settings": settings}[sys.argv[1]]([b for b in GPU_BACKENDS if b not in missing])
    if missing or DEVICE == "cpu":
        sys.exit(f"not timed: {missing or 'this was a rehearsal, without a GPU'}")
