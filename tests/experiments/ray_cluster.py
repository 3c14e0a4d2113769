"""Runs `dimkrum ARGUMENTS --ray ADDRESS` on a new two-worker cluster, and kills a worker in mid-run."""

import os
import signal
import subprocess
import sys
import time
from pathlib import Path

import ray


def descendants(pid):
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in map(int, children.read_text().split()):
            yield child
            yield from descendants(child)


def busy_worker():
    """Ray renames a worker after its task. Only this script's own processes are looked at."""
    try:
        return next(
            (
                p
                for p in descendants(os.getpid())
                if b"ray::_attempt" in Path(f"/proc/{p}/cmdline").read_bytes()
            ),
            None,
        )
    except OSError:  # a process ended meanwhile
        return None


if __name__ == "__main__":
    cluster = ray.init(
        "local", num_cpus=2, num_gpus=0, include_dashboard=False, object_store_memory=100 * 2**20
    )
    try:
        address = cluster.address_info["gcs_address"]
        with subprocess.Popen([sys.executable, "-m", "dimkrum", *sys.argv[1:], "--ray", address]) as command:
            while command.poll() is None:
                if pid := busy_worker():
                    os.kill(pid, signal.SIGKILL)
                    print("killed a busy worker", flush=True)
                    break
                time.sleep(0.05)
    finally:
        ray.shutdown()
    sys.exit(command.returncode)
