"""Where a grid's jobs run on this machine: in this process, or in several others."""

import contextlib
import multiprocessing
import os
import signal
import threading
from multiprocessing.connection import Connection, wait
from multiprocessing.process import BaseProcess
from typing import Protocol

import torch

from dimkrum.simulation.many_runs.pairing import attempt_together
from dimkrum.simulation.one_run.jobs import OnRound, RunJob
from dimkrum.simulation.one_run.records import Record

Outcomes = list[tuple[RunJob, Record | None]]


class Pool(Protocol):
    device: torch.device
    shares_files: bool
    """Whether jobs can reach the results folder, and so keep checkpoints in it."""

    @property
    def capacity(self) -> int:
        """The number of jobs that run at once."""

    def submit(self, jobs: list[RunJob]) -> None:
        """One job, or several that are paired, which count as one."""

    def collect(self) -> Outcomes:
        """Wait for any one submission. A lost worker gives failed records, and an unfinished run None."""

    def close(self) -> None:
        """Stop whatever is still running."""


class InlinePool:
    capacity = 1
    shares_files = True

    def __init__(self, device: torch.device, on_round: OnRound | None = None) -> None:
        self.device, self._on_round = device, on_round
        self._jobs: list[list[RunJob]] = []

    def submit(self, jobs: list[RunJob]) -> None:
        self._jobs.append(jobs)

    def collect(self) -> Outcomes:
        jobs = self._jobs.pop()
        return list(zip(jobs, attempt_together(jobs, self._on_round), strict=True))

    def close(self) -> None:
        self._jobs.clear()


class ProcessPool:
    """Long-lived workers, which share the CPU's threads and take the GPUs in turn.

    On one GPU, a worker sets up its next run while the others compute.
    """

    shares_files = True

    def __init__(self, device: torch.device, workers: int) -> None:
        self.device, self.capacity = device, workers
        self._workers: dict[Connection, tuple[int, BaseProcess]] = {}
        self._running: dict[Connection, list[RunJob]] = {}
        for number in range(workers):
            self._start_worker(number)

    def submit(self, jobs: list[RunJob]) -> None:
        idle = next(connection for connection in self._workers if connection not in self._running)
        self._running[idle] = jobs
        with contextlib.suppress(OSError):  # `collect` reports a worker that has died
            idle.send(jobs)

    def collect(self) -> Outcomes:
        connection = wait(list(self._running))[0]
        assert isinstance(connection, Connection)
        jobs = self._running.pop(connection)
        try:
            records = connection.recv()
        except (EOFError, OSError):
            records = [job.failure("the worker process died; it may have run out of memory") for job in jobs]
        if any(record is not None and record.status == "failed" for record in records):
            # After a CUDA error, everything else in that process would fail too.
            self._start_worker(self._stop_worker(connection))
        return list(zip(jobs, records, strict=True))

    def close(self) -> None:
        for connection in list(self._workers):
            self._stop_worker(connection)

    def _start_worker(self, number: int) -> None:
        context = multiprocessing.get_context("spawn")  # neither CUDA nor OpenMP survives a fork
        ours, theirs = context.Pipe()
        threads = max(1, torch.get_num_threads() // self.capacity)
        process = context.Process(target=_serve, args=(theirs, number, threads), daemon=True)
        process.start()
        theirs.close()
        self._workers[ours] = number, process

    def _stop_worker(self, connection: Connection) -> int:
        number, process = self._workers.pop(connection)
        process.kill()
        process.join()
        connection.close()
        return number


def _serve(connection: Connection, number: int, threads: int) -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)  # the parent handles Ctrl-C
    threading.Thread(target=_exit_with_parent, daemon=True).start()
    torch.set_num_threads(threads)
    with contextlib.suppress(EOFError):
        while True:
            jobs = connection.recv()
            if jobs[0].device == torch.device("cuda"):
                torch.cuda.set_device(number % torch.cuda.device_count())
            connection.send(attempt_together(jobs))


def _exit_with_parent() -> None:
    """A worker that outlived a killed parent would write checkpoints under the next one."""
    parent = multiprocessing.parent_process()
    assert parent is not None
    parent.join()
    os._exit(1)
