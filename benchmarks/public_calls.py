"""Times public calls for test_checkout.py, with whichever checkout's package it is given."""

import json
import sys
import timeit
from functools import partial
from statistics import median

import torch

import dimkrum

CALLS = {
    "distances": lambda n, rho: partial(dimkrum.topk_distances, rho=rho),
    "DimKrum": lambda n, rho: dimkrum.DimKrum(rho=rho),
    "Median": lambda n, rho: dimkrum.Median(),
    "MultiKrum": lambda n, rho: dimkrum.MultiKrum(n // 4),
}
TURN_SECONDS = 0.03


def serve():
    for request in map(json.loads, sys.stdin):
        if "load" in request:
            updates = call = None  # two large cases may not fit together
            updates, seconds = torch.load(request["load"]), None
        elif "call" in request:
            call = partial(CALLS[request["call"]](len(updates), request["rho"]), updates)
            seconds = timeit.timeit(call, number=1)
        else:
            # Short calls are repeated, since the other process has just emptied the caches.
            times = []
            while sum(times) < TURN_SECONDS:
                times.append(timeit.timeit(call, number=1))
            seconds = median(times)
        print(json.dumps(seconds), flush=True)


if __name__ == "__main__":
    serve()
