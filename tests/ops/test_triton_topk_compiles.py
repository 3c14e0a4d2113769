"""The interpreter accepts code that the compiler rejects, so compile for a GPU even where there is none."""

import os
import subprocess
import sys

import pytest

pytest.importorskip("triton")

COMPILE = """
import inspect, triton, triton.language as tl
from triton.backends.compiler import GPUTarget
from dimkrum.ops.triton.topk import scanning, selection

def build(kernel, warps, **constants):
    parameters = inspect.signature(kernel.fn).parameters.values()
    signature = {p.name: f"i{p.annotation.primitive_bitwidth}" for p in parameters if p.name not in constants}
    signature |= dict.fromkeys(constants, "constexpr")
    source = triton.compiler.ASTSource(kernel, signature, constants)
    print(len(triton.compile(source, GPUTarget("cuda", 90, 32), {"num_warps": warps}).asm["cubin"]))

for stored, key in ((tl.bfloat16, tl.int32), (tl.float64, tl.int64)):
    build(selection.sample_strata, 8, STORED=stored, KEY=key, BLOCK=256)
    build(selection.bracket_pairs, 1, KEY=key, BLOCK=256)
    build(selection.select_pairs, 1, KEY=key, BLOCK=256)
    build(scanning.scan_two_sided, 4, STORED=stored, KEY=key, BLOCK=2048, RANGE=16384)
    tile = {"SIZE": 4, "ONE_TILE": key == tl.int32}
    build(scanning.scan_one_sided, 1, STORED=stored, KEY=key, VALUES=2, LANES=32, **tile)
"""


@pytest.mark.slow
def test_every_kernel_compiles(tmp_path):
    environment = {**os.environ, "TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    run = subprocess.run([sys.executable, "-c", COMPILE], env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    assert sum(int(size) > 0 for size in run.stdout.split()) == 10
