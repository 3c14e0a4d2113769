"""Rules on ten mapped safetensors files, and `dimkrum aggregate` with its write, in turns with reading them.

Each file has 200 MB, or as many as the environment variable DIMKRUM_FILE_MB says. Calls start with the files
evicted from the page cache, or just read; a row's name says how much of them the cache then held. Memory is
private memory beyond the output, and for model folders with it. DIMKRUM_FILE_DIR names a folder on the disk
to measure; the files stay there for the next run.
"""

import ctypes
import json
import mmap
import os
import shutil
import statistics
import sys
import threading
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch

import dimkrum
from benchmarks.conftest import ROWS
from benchmarks.harness import PAPER_N, Row, Target, process_bytes
from dimkrum import files
from dimkrum.cli.aggregate import aggregate
from dimkrum.ops.outputs import release_spare

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")

FILE_BYTES = int(os.environ.get("DIMKRUM_FILE_MB", "200")) * 10**6
TENSORS, SHARDS = 100, 4
LENGTH = FILE_BYTES // 4 // TENSORS
TARGET = Target(floor=2.5, memory=10**9)


@pytest.fixture(scope="module")
def paths(tmp_path_factory):
    temporary = tmp_path_factory.mktemp("clients")
    folder = Path(os.environ.get("DIMKRUM_FILE_DIR", temporary), f"{FILE_BYTES}-bytes")
    noise = torch.randn(3 * LENGTH, generator=torch.Generator().manual_seed(0))
    paths = [folder / f"client{client}.safetensors" for client in range(PAPER_N)]
    for client, path in enumerate(paths):
        starts = np.random.default_rng(client).integers(2 * LENGTH, size=TENSORS)
        scale = 1 + client / PAPER_N
        if not path.exists():
            files.save(path, {f"layer{i}": scale * noise[at : at + LENGTH] for i, at in enumerate(starts)})
    yield paths
    shutil.rmtree(temporary)


def read_file(path):
    buffer = bytearray(2**20)
    with path.open("rb", buffering=0) as file:
        while file.readinto(buffer):
            pass


def read_all(paths):
    with ThreadPoolExecutor(torch.get_num_threads()) as pool:
        list(pool.map(read_file, paths))


def cached_share(path):
    mapped = np.memmap(path, mode="r")
    pages = np.zeros(-(-len(mapped) // mmap.PAGESIZE), np.uint8)
    ctypes.CDLL(None).mincore(mapped.ctypes, ctypes.c_size_t(len(mapped)), pages.ctypes)
    return (pages & 1).mean()


def evict(paths):
    for path in paths:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def peak_private_memory(call):
    """The kernel's high-water mark includes mapped files, so a thread samples the private share."""
    release_spare()
    ctypes.CDLL(None).malloc_trim(0)
    samples, done = [process_bytes("RssAnon")], threading.Event()

    def sample():
        while not done.wait(0.002):
            samples.append(process_bytes("RssAnon"))

    threading.Thread(target=sample, daemon=True).start()
    start = time.perf_counter()
    call()
    done.set()
    return max(samples) - samples[0], time.perf_counter() - start


@pytest.fixture(scope="module", params=["evicted", "just read"])
def start(request, paths):
    """The case's name, and what to do before each call."""
    evict(paths)  # how a file entered the cache decides the size of its pages there
    prepare = partial(evict if request.param == "evicted" else read_all, paths)
    return f"10 files of {FILE_BYTES // 10**6} MB, {request.param}", prepare


@pytest.fixture
def bench_files(start, paths, pytestconfig):
    """Like `bench`, which can neither prepare the cache before each call nor tell private memory apart."""
    case, prepare = start

    def measure(name, call):
        shares, peaks, times, reads = [], [], [], []
        while sum(times) < pytestconfig.getoption("seconds"):
            prepare()
            reads.append(timeit.timeit(partial(read_all, paths), number=1))
            prepare()
            shares += map(cached_share, paths)
            peak, seconds = peak_private_memory(call)
            peaks.append(peak)
            times.append(seconds)
        name, extra = f"{name} ({np.mean(shares):.0%} cached)", max(max(peaks) - FILE_BYTES, 0)
        ROWS.append(
            Row(case, "cpu", name, "ours", statistics.median(times), extra, TARGET, statistics.median(reads))
        )

    return measure


def check(update, paths, rule):
    first_layers = [files.load(path)["layer0"] for path in paths]
    # The clients with the smallest scales are the nearest to one another.
    expected = dimkrum.Median()(first_layers).update if rule == "median" else sum(first_layers[:6]) / 6
    torch.testing.assert_close(update["layer0"], expected)


@pytest.mark.parametrize("rule", ["dim-krum", "multi-krum", "median"])
def test_rule(bench_files, paths, rule):
    def call(final=False):
        return dimkrum.make_rule(rule)(list(map(files.load, paths)), final=final).update

    check(call(final=True), paths, rule)
    bench_files(rule, call)


@pytest.mark.parametrize("in_place", [True, False], ids=["in place", "private copies"])
def test_command(bench_files, paths, in_place):
    output = paths[0].with_name("out.safetensors")
    aggregate(paths, output, final=True, in_place=in_place)
    check(files.load(output), paths, "dim-krum")
    name = "dimkrum aggregate" + " --in-place" * in_place
    bench_files(name, partial(aggregate, paths, output, in_place=in_place))


def sharded_copy(path):
    folder = path.with_suffix("")
    if not (index := folder / "model.safetensors.index.json").exists():
        tensors = files.load(path)
        shards = {name: f"model-{i * SHARDS // TENSORS}.safetensors" for i, name in enumerate(tensors)}
        for shard in set(shards.values()):
            files.save(folder / shard, {name: tensors[name] for name in tensors if shards[name] == shard})
        index.write_text(json.dumps({"weight_map": shards}))
    return folder


@pytest.mark.parametrize("start", ["evicted", "just read"])
def test_folders(paths, start, pytestconfig):
    """Whole weights, as single files and as sharded folders. They take turns, since a disk's speed drifts."""
    if not (model := paths[0].with_name("global.safetensors")).exists():
        files.save(model, {name: torch.zeros(1).expand(LENGTH) for name in files.load(paths[0])})
    singles = [*paths, model]
    folders = list(map(sharded_copy, singles))
    shards = [shard for folder in folders for shard in folder.glob("*.safetensors")]
    forms = {
        "single files": (singles, singles, model.with_name("out.safetensors")),
        "sharded folders": (folders, shards, model.with_name("out")),
    }
    turns = {name: [] for name in forms}
    while sum(turn[1] for own in turns.values() for turn in own) < pytestconfig.getoption("seconds"):
        for name, ((*clients, global_file), read, output) in forms.items():
            evict([*singles, *shards])
            if start == "just read":
                read_all(read)
            share = np.mean(list(map(cached_share, read)))
            call = partial(aggregate, clients, output, kind="weights", global_file=global_file, in_place=True)
            turns[name].append((*peak_private_memory(call), share))
            mean = sum(files.load(path)["layer0"] for path in paths[:6]) / 6
            noise = files.load(output)["layer0"] - mean  # independent of the mean, if that is the right one
            assert abs(torch.cosine_similarity(noise, mean, 0)) < 0.05
    case = f"10 models of {FILE_BYTES // 10**6} MB and the global one, {start}"
    for name, role in zip(forms, ("floor", "ours"), strict=True):
        peaks, times, shares = zip(*turns[name], strict=True)
        label = (
            f"{name} ({np.mean(shares):.0%} cached; {min(times):.1f} to {max(times):.1f} s in {len(times)})"
        )
        target = Target(floor=1.2, memory=10**9) if role == "ours" else None
        ROWS.append(Row(case, "cpu", label, role, statistics.median(times), max(peaks), target))
