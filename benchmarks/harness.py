"""Times a call and measures its memory, in the same way for every benchmark."""

import ctypes
import gc
import platform
import statistics
import time
import timeit
from dataclasses import dataclass
from functools import cache
from pathlib import Path

import torch

from dimkrum.ops.outputs import release_spare
from dimkrum.simulation.one_run.records import hardware_name

DEVICES = ["cpu", "cuda"] if torch.cuda.is_available() else ["cpu"]
PAPER_N, PAPER_D = 10, 8_500_070
ONE_READ = "one read"  # the name of that row


@dataclass(frozen=True)
class Target:
    """What one of our rows should reach. With `either`, one of `floor` and `rival` is enough."""

    floor: float | None = None  # at most this many times the case's floor
    reads: float | None = None  # at most this many times one read, whatever else bounds the case
    rival: float | None = None  # at least this many times as fast as the case's best rival
    against: str = ""  # how the name of a rival starts, without which `rival` cannot be met
    either: bool = False
    memory: float | None = None  # at most this many extra bytes
    seconds: float | None = None
    relative: tuple[str, float] | None = None  # at most this many times the same row of another case


@dataclass
class Row:
    case: str
    device: str
    name: str
    role: str  # "ours", "floor", "rival", or "other" for a row that is only shown
    seconds: float
    extra_bytes: int | None
    target: Target | None
    read_seconds: float | None = None  # of the read that took turns with this row, in place of the case's own


class Bench:
    """The `bench` fixture. Check the answer first, then call this once in each test.

    Times are medians of wall-clock time up to the device's synchronisation, after a warm-up. On a GPU,
    L2 is flushed before each call. `scale` multiplies the time, for a call that does a share of the job.
    `output_bytes` is taken off the peak memory. On a CPU, `read` takes turns with the call, so that a drift
    in the machine's speed cancels in their ratio.
    """

    def __init__(self, benchmark, rows, budget):
        self._benchmark, self._rows, self._budget = benchmark, rows, budget

    def __call__(
        self, case, name, call, device, role="ours", target=None, scale=1, output_bytes=0, read=None
    ):
        def finished_call():
            call()
            if device == "cuda":
                torch.cuda.synchronize()

        def prepare():
            if device == "cuda":
                flush_l2()
            elif read:
                reads.append(timeit.timeit(read, number=1))

        reads = []
        finished_call()
        peak, once = peak_memory(finished_call, device)
        rounds = int(min(max(self._budget / once, 1 if once > 1 and not read else 3), 200))
        self._benchmark.group = f"{device}: {case}"
        self._benchmark.pedantic(finished_call, setup=prepare, rounds=rounds)
        seconds = statistics.median(self._benchmark.stats.stats.data) * scale
        extra = None if peak is None else max(peak - output_bytes, 0)
        self._benchmark.extra_info.update(
            row=name, role=role, scale=scale, extra_bytes=extra, hardware=hardware(device)
        )
        read_seconds = statistics.median(reads) if reads else None
        self._rows.append(Row(case, device, name, role, seconds, extra, target, read_seconds))
        return seconds

    def computed(self, case, name, seconds, device, role="floor"):
        """Add a row that follows from other measurements."""
        self._rows.append(Row(case, device, name, role, seconds, None, None))


def in_turns(calls, seconds, least_turns=5):
    """The median seconds of each call. They take turns, so that a drift in the machine's speed cancels."""
    turns = []
    while len(turns) < least_turns or sum(map(sum, turns)) < seconds:
        turns.append([timeit.timeit(call, number=1) for call in calls])
    return [statistics.median(times) for times in zip(*turns, strict=True)]


def peak_memory(call, device):
    """The most memory that `call` adds, or None where that cannot be read, and the seconds it took."""
    release_spare()
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before, read_peak = torch.cuda.memory_allocated(), torch.cuda.max_memory_allocated
    elif platform.libc_ver()[0] == "glibc":
        gc.collect(0)
        ctypes.CDLL(None).malloc_trim(0)  # freed pages that stay resident would hide new allocations
        Path("/proc/self/clear_refs").write_text("5")
        before, read_peak = process_bytes("VmRSS"), lambda: process_bytes("VmHWM")
    else:
        before, read_peak = None, None
    start = time.perf_counter()
    call()
    seconds = time.perf_counter() - start
    return read_peak and read_peak() - before, seconds


def process_bytes(field):
    status = dict(line.split(":", 1) for line in Path("/proc/self/status").read_text().splitlines())
    return int(status[field].split()[0]) * 1024


@cache
def _l2_sized():
    return torch.zeros(2 * torch.cuda.get_device_properties().L2_cache_size // 4, device="cuda")


def flush_l2():
    _l2_sized().sum()  # by reading: dirty lines would slow the timed call down as it evicts them
    torch.cuda.synchronize()


def hardware(device):
    threads = f", {torch.get_num_threads()} threads" if device == "cpu" else ""
    return hardware_name(torch.device(device)) + threads
