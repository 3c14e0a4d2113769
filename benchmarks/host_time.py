"""The host's share of a call: its time with every kernel replaced by one that does nothing.

    python -m benchmarks.host_time [OTHER_CHECKOUT]

With another built checkout, the two take turns, each in a process of its own. So this file uses
little but the public calls.
"""

import json
import sys
import timeit
from contextlib import ExitStack
from pathlib import Path
from statistics import median

TURNS, CALLS = 15, 30


class NoKernels:
    """Stands in for a native module. It reports an ordinary round, in which all is finite and alike."""

    def __init__(self, module):
        self._module = module

    def select(self, job, output, *more):
        if (squares := getattr(output, "sampled_squares", None)) is not None:
            squares.fill(1)

    def __getattr__(self, name):
        is_query = name in ("why_unusable", "supported_levels", "runs_on_host")
        setattr(self, name, getattr(self._module, name) if is_query else lambda *arguments: True)
        return getattr(self, name)


def serve():
    """Time each case once for every line of input."""
    from functools import cache

    import torch

    import dimkrum
    from benchmarks.cases import BERT_SHAPES
    from dimkrum.ops import native

    device, load = "cuda" if torch.cuda.is_available() else "cpu", native.load
    native.load = cache(lambda area, target: NoKernels(load(area, target)))
    if device == "cuda":
        from dimkrum.ops.triton.columns import launch

        launch.run_kernel = lambda *arguments: None
    stacked = torch.empty(10, 8_500_070, device=device)  # never read, so a host gives it no pages
    models = [{f"t{i}": torch.empty(s, device=device) for i, s in enumerate(BERT_SHAPES)} for _ in range(10)]
    rules = dimkrum.DimKrum(), dimkrum.DimKrum()
    cases = {
        "distances, 10 x 8.5M": lambda: dimkrum.topk_distances(stacked),
        "round, 10 x 8.5M": lambda: rules[0](stacked),
        "distances, ten BERT state dicts": lambda: dimkrum.topk_distances(models),
        "round, ten BERT state dicts": lambda: rules[1](models),
    }
    for _ in sys.stdin:
        times = {name: median(timeit.repeat(call, number=1, repeat=CALLS)) for name, call in cases.items()}
        print(json.dumps({f"{device}: {name}": seconds for name, seconds in times.items()}), flush=True)


def main(others):
    from benchmarks.checkouts import THIS, serving  # a server may be in a checkout without it

    with ExitStack() as stack:
        servers = [stack.enter_context(serving(__file__, checkout)) for checkout in (THIS, *others)]
        turns = [[ask() for ask in servers] for _ in range(TURNS)]
    print("| microseconds | this |" + " other | ratio |" * (len(servers) - 1))
    print("|---|--:|" + "--:|--:|" * (len(servers) - 1))
    for name in turns[0][0]:
        this, *others = (median(own[name] for own in side) * 1e6 for side in zip(*turns, strict=True))
        print(
            f"| {name} | {this:.1f} |" + "".join(f" {other:.1f} | {this / other:.2f} |" for other in others)
        )


if __name__ == "__main__":
    if sys.argv[1:] == ["--serve"]:
        serve()
    else:
        main([Path(path) for path in sys.argv[1:2]])
