"""Other ways to compute top-K distances. Each prepares a call that returns one mean for each given pair."""

import ctypes
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from importlib import metadata
from itertools import groupby
from pathlib import Path

import numpy as np
import pytest
import torch

from dimkrum.ops.layout import FLOAT_DTYPES

CUB_LIBRARY = Path("build/cub_rival.so")


def widened(x):
    return x.to(torch.promote_types(x.dtype, torch.float32))


def torch_per_pair(x, k, pairs):
    def distance(i, j):
        return (widened(x[i]) - x[j]).abs_().topk(k, sorted=False).values.mean(dtype=torch.float64)

    return lambda: torch.stack([distance(i, j) for i, j in pairs])


def torch_batched(x, k, pairs):
    """One `topk` for each client, against all its partners."""
    partners = {i: [j for _, j in own] for i, own in groupby(pairs, key=lambda pair: pair[0])}

    def distances(i, others):
        gaps = (x[others[0] : others[-1] + 1] - widened(x[i : i + 1])).abs_()
        return gaps.topk(k, sorted=False).values.mean(1, dtype=torch.float64)

    return lambda: torch.cat([distances(*item) for item in partners.items()])


def numpy_partition(x, k, pairs):
    rows = widened(x).numpy() if x.dtype == torch.bfloat16 else x.numpy()  # NumPy has no bfloat16

    def distance(pair):
        gaps = np.subtract(rows[pair[0]], rows[pair[1]], dtype=np.promote_types(rows.dtype, np.float32))
        np.abs(gaps, out=gaps).partition(-k)
        return gaps[-k:].mean(dtype=np.float64)

    def call():
        with ThreadPoolExecutor(torch.get_num_threads()) as pool:
            return torch.tensor(list(pool.map(distance, pairs)))

    return call


def cub(x, k, pairs, streams):
    """DeviceTopK for each pair, as one CUDA graph over several streams. Its buffers are allocated here."""
    top, size = widened(x.new_empty(len(pairs), k)), ctypes.c_size_t()

    def launch(scratch, index, stream):
        a, b, out = (
            ctypes.c_void_p(row.data_ptr()) for row in (x[pairs[index][0]], x[pairs[index][1]], top[index])
        )
        code, handle = FLOAT_DTYPES.index(x.dtype), ctypes.c_void_p(stream.cuda_stream)
        status = _cub_library().cub_topk(
            code, ctypes.c_void_p(scratch), ctypes.byref(size), a, b, out, x.shape[1], k, handle
        )
        assert status == 0, f"CUDA error {status}"

    launch(None, 0, torch.cuda.current_stream())
    lanes = [(torch.cuda.Stream(), x.new_empty(size.value, dtype=torch.uint8)) for _ in range(streams)]
    launch(lanes[0][1].data_ptr(), 0, torch.cuda.current_stream())  # loads the kernels before the capture
    graph, main = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(main):
        graph.capture_begin()
        for stream, _ in lanes:
            stream.wait_stream(main)
        for index in range(len(pairs)):
            stream, scratch = lanes[index % streams]
            launch(scratch.data_ptr(), index, stream)
        for stream, _ in lanes:
            main.wait_stream(stream)
        graph.capture_end()

    def call(keep_alive=lanes):
        graph.replay()
        return top.mean(1, dtype=torch.float64)

    return call


@cache
def _cub_library():
    if not CUB_LIBRARY.exists():
        wheel = next(metadata.distributions(name="nvidia-cuda-cccl"), None)
        if wheel is None or not shutil.which("nvcc"):
            pytest.skip("the CUB rival needs nvcc and pip install 'nvidia-cuda-cccl>=13.3'")
        header = next(file for file in wheel.files if file.match("cub/device/device_topk.cuh"))
        CUB_LIBRARY.parent.mkdir(exist_ok=True)
        flags = [
            "-O3",
            "-arch=native",
            "-shared",
            "-Xcompiler=-fPIC",
            f"-I{Path(header.locate()).parents[2]}",
        ]
        subprocess.run(
            ["nvcc", *flags, Path(__file__).with_name("cub_rival.cu"), "-o", CUB_LIBRARY], check=True
        )
    return ctypes.CDLL(CUB_LIBRARY.resolve())
