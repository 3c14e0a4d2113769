"""What each process does in test_ranks.py. It asserts, and prints a line for each check that held."""

import math
import os
import sys
from datetime import timedelta
from functools import partial

import torch
import torch.distributed as dist

import dimkrum
from dimkrum.ops.topk import driver, fallback, plan
from dimkrum.rules import make_rule
from tests.distributions import make_updates
from tests.ops.test_topk import replanned
from tests.rules.cases import make
from tests.test_streaming import RULES

N, D = 7, 400_003


def own_slice(x):
    """Uneven slices, and an empty one."""
    bounds = [0, 150_001, 150_001, D]
    return x[..., bounds[dist.get_rank()] : bounds[dist.get_rank() + 1]]


def check_distances(group):
    for distribution in ("gaussian", "sign", "one-run", "sparse"):
        x = make_updates(distribution, N, D)
        for rho in (1e-3, 0.3):
            sharded = dimkrum.topk_distances(own_slice(x), rho, group=group, max_memory=2**20)
            assert torch.equal(sharded, dimkrum.topk_distances(x, rho)), (distribution, rho)


def check_traffic(group):
    x, sent, all_reduce = make_updates("gaussian", N, D), [], dist.all_reduce
    dist.all_reduce = lambda values, **options: sent.append(values.nbytes) or all_reduce(values, **options)
    dimkrum.topk_distances(own_slice(x), group=group)
    dist.all_reduce = all_reduce
    assert 0 < sum(sent) < x.nbytes / 20


def check_fallback(group):
    x, calls = make_updates("gaussian", 3, D), []
    expected, select = dimkrum.topk_distances(x, 0.01), fallback.kth_largest_key
    driver.plan_batches = partial(replanned, lambda own: own._replace(low_rank=1))
    fallback.kth_largest_key = lambda *args: calls.append(1) or select(*args)
    assert torch.equal(dimkrum.topk_distances(own_slice(x), 0.01, group=group), expected)
    assert len(calls) == 3
    driver.plan_batches = plan.plan_batches


def check_rules(group):
    x = make_updates("heavy-tailed", N + 2, D)
    x[4, -1] = math.nan  # seen by the last rank alone
    clients = list(own_slice(x))
    if dist.get_rank() == 0:
        clients[2] = clients[2][1:]
    valid = [0, 1, 3, 5, 6, 7, 8]
    for name, options in RULES:
        whole, sharded = make_rule(name, **options), make_rule(name, **options)
        for _ in range(2):
            expected, result = whole(x[valid], client_ids=valid), sharded(clients, group=group)
            assert sorted(result.rejected) == [2, 4], name
            assert result.selected == expected.selected, name
            assert torch.equal(result.update, own_slice(expected.update)), name


def check_rules_with_a_model(group):
    *x, w = make_updates("gaussian", N + 1, D)
    models = [w + own * (1 + place / 4) for place, own in enumerate(x)]
    for name in ("alignins", "multi-metrics", "fltrust", "caf", "invariant", "arc+rlr"):
        expected = make(name)(models, None, w, "weights")
        result = make(name)(list(map(own_slice, models)), None, own_slice(w), "weights", group=group)
        assert result.selected == expected.selected != [], name
        torch.testing.assert_close(result.update, own_slice(expected.update), rtol=0, atol=1e-4 * w.std())


def check_lost_rank(group):
    x = own_slice(make_updates("gaussian", N, D))
    rule = dimkrum.DimKrum()
    try:
        rule(x, group=group, progress=lambda *_: dist.get_rank() == 2 and os._exit(0))
    except RuntimeError:
        assert rule.rounds == 0
    else:
        raise AssertionError("the round ended without a rank")


if __name__ == "__main__":
    dist.init_process_group("gloo", timeout=timedelta(seconds=60))
    for check in (
        check_distances,
        check_traffic,
        check_fallback,
        check_rules,
        check_rules_with_a_model,
        check_lost_rank,
    ):
        check(dist.group.WORLD)
        os.write(sys.stdout.fileno(), f"{check.__name__}\n".encode())
    os._exit(0)  # at once, so that a rank that waits for this one sees it go
