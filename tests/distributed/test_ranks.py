"""Three real gloo processes under torchrun, each with a slice of every client."""

import os
import socket
import subprocess
import sys
from collections import Counter

import pytest


@pytest.mark.slow
def test_ranks_give_the_whole_models_result_and_notice_a_lost_one(pytestconfig):
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=3"]
    run = subprocess.run(
        [*torchrun, "--master-addr=127.0.0.1", f"--master-port={port}", "-m", "tests.distributed.rank"],
        cwd=pytestconfig.rootpath,
        env={
            **os.environ,
            "OMP_NUM_THREADS": "1",
            "GLOO_SOCKET_IFNAME": "lo0" if sys.platform == "darwin" else "lo",
        },
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert run.returncode == 0, run.stderr
    assert Counter(run.stdout.split()) == {
        "check_distances": 3,
        "check_traffic": 3,
        "check_fallback": 3,
        "check_rules": 3,
        "check_rules_with_a_model": 3,
        "check_lost_rank": 2,
    }
