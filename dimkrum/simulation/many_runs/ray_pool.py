"""Running a grid's jobs on a Ray cluster. Workers need dimkrum, but no data and no shared folder."""

import logging
import socket
from typing import Any
from urllib.parse import urlsplit

import torch

from dimkrum.errors import SetupError
from dimkrum.extras import require
from dimkrum.options import check_name
from dimkrum.simulation.many_runs.pools import Outcomes
from dimkrum.simulation.one_run.jobs import RunJob
from dimkrum.simulation.one_run.records import Record

_RETRIES = 3
"""How often a run starts again after its worker or its machine is lost."""


def _attempt(job: RunJob) -> Record | None:
    return job.attempt()


def _knock(address: str) -> None:
    """Fail in seconds where nothing listens. Ray itself would try for many minutes."""
    parts = urlsplit(address if "://" in address else f"//{address}")
    if parts.port is not None:  # "auto" has none
        socket.create_connection((parts.hostname, parts.port), timeout=10).close()


class RayPool:
    """One run for each of the cluster's GPUs or, on the CPU, for each of its cores."""

    shares_files = False

    def __init__(self, address: str, device: str) -> None:
        check_name(device, ("auto", "cpu", "cuda"), "device for a Ray cluster")
        self._ray = ray = require("ray", "ray")
        try:
            _knock(address)
            ray.init(address=address, logging_level=logging.ERROR, log_to_driver=False)
        except RuntimeError as error:  # above all, for versions that differ
            ray.shutdown()
            raise SetupError(
                f"Could not join the Ray cluster at {address!r}. It must run the same versions of Ray and "
                f"Python as this command. Ray says: {' '.join(str(error).split())[:500]}"
            ) from error
        except (OSError, ValueError) as error:
            raise SetupError(
                f"Could not join the Ray cluster at {address!r} ({str(error).partition('. ')[0]}). "
                "Give the address that `ray start --head` prints."
            ) from error
        has_gpu = ray.cluster_resources().get("GPU", 0) > 0
        if device == "cuda" and not has_gpu:
            ray.shutdown()
            raise SetupError(f"The Ray cluster at {address!r} has no GPU. Use --device cpu.")
        use_gpu = has_gpu and device != "cpu"
        self.device = torch.device("cuda" if use_gpu else "cpu")
        # max_calls=0 keeps a GPU worker between runs, and with it the compiled kernels.
        self._task = ray.remote(num_gpus=int(use_gpu), max_retries=_RETRIES, max_calls=0)(_attempt)
        self._running: dict[Any, RunJob] = {}

    @property
    def capacity(self) -> int:
        """Read each time, as machines join and leave."""
        return max(
            1, int(self._ray.cluster_resources().get("GPU" if self.device.type == "cuda" else "CPU", 0))
        )

    def submit(self, jobs: list[RunJob]) -> None:
        (job,) = jobs  # without checkpoints, runs are not paired
        self._running[self._task.remote(job)] = job

    def collect(self) -> Outcomes:
        (task,), _ = self._ray.wait(list(self._running))
        job = self._running.pop(task)
        try:
            return [(job, self._ray.get(task))]
        except self._ray.exceptions.RayError as error:
            return [(job, job.failure(f"{type(error).__name__}: {str(error).strip().splitlines()[-1]}"))]

    def close(self) -> None:
        self._ray.shutdown()  # the cluster cancels the tasks of a driver that leaves
