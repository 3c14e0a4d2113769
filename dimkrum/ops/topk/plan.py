"""Sample sizes, ranks, capacities and batches, decided here for every back end.

Each stratum gives one column, so the number of sampled gaps among a pair's m largest is a sum of
independent trials with mean m / stride, whatever the clients sent. Chernoff's bound on that sum gives every
rank and capacity below. A client cannot raise the chance of a failure without knowing the seed.
"""

import math
from bisect import bisect_left
from functools import lru_cache
from typing import NamedTuple

import torch

HEADER_WORDS = 9  # of a record, before its limbs
LIMBS = (16, 96)  # of an exact sum of float32 and of float64 gaps
FAILURE_BOUND = 1e-4  # for each way in which one pair's bracket can fail; the true chance is about a tenth
UNSAMPLED_COLUMNS = 256  # up to here, every gap is a candidate
TWO_SIDED_RHO = 1 / 48  # past this, summing in the scan beats storing every survivor
SURVIVOR_COST = 12  # sets the balance between sampled columns and surviving gaps
MAX_GROUPS = 1024
MAX_CAPACITY = 2**30  # GPU kernels count candidates in 32 bits
SAMPLE_MULTIPLE = 64  # a whole number of vectors at every SIMD level
TILE_MULTIPLE = 8  # GPU tiles are 8 x 8 clients

# The scan by outliers. It wins from about these sizes on, as measured with AVX2.
MANY_CLIENTS = 24
SEVERAL_CLIENTS = 16  # if it alone fits all pairs in one batch
LEAST_OUTLIER_GAPS = 2**25  # in all pairs together
LEAST_OUTLIER_COLUMNS = 1024
OUTLIER_RHO_PER_CLIENT, MOST_OUTLIER_RHO = 1e-4, 1e-2
RETRY_BOUND = 1e-2  # in place of FAILURE_BOUND, since a pair that fails is only taken again alone
OUTLIER_SURVIVOR_COST = 0.2  # for each client of a batch, since its pairs share each random read
MOST_SAMPLED_SURVIVORS = 64  # keeps the ranks among MAX_GROUPS groups
OUTLIER_TILE = 64  # kSide in csrc/topk/cpu/reaches.h
KEYS_MULTIPLE = 16  # a whole vector at every SIMD level


class Plan(NamedTuple):
    """`Plan` in csrc/topk/job.h."""

    wide: bool  # gaps are float64
    d: int
    k: int
    num_samples: int
    stride: int  # columns in a stratum
    num_groups: int  # ranks are taken among the largest gaps of this many groups of samples
    low_rank: int  # past `num_groups`, the bracket starts at zero
    high_rank: int  # 0 for a bracket that is open above
    capacity: int  # candidates of one pair
    by_outliers: bool = False  # the CPU's scan for many clients, which prunes candidates that overflow

    @property
    def key_bytes(self) -> int:
        return 8 if self.wide else 4

    @property
    def key_dtype(self) -> torch.dtype:
        return torch.int64 if self.wide else torch.int32

    @property
    def record_bytes(self) -> int:
        return 8 * (HEADER_WORDS + LIMBS[self.wide])

    @property
    def pair_bytes(self) -> int:
        return self.record_bytes + self.capacity * self.key_bytes

    def scratch_bytes(self, clients: int, pairs: int) -> int:
        if not self.by_outliers:
            return clients * self.num_samples * self.key_bytes + pairs * self.pair_bytes
        # Candidates take the place of the sample, which has a row for the centre. Each client has a spread.
        shared = max((clients + 1) * self.num_samples, pairs * self.capacity)
        return (shared + clients) * self.key_bytes + pairs * self.record_bytes


def make_plan(d: int, k: int, wide: bool, budget: int) -> Plan:
    """The plan under which at least one pair fits in `budget` bytes."""
    if d <= UNSAMPLED_COLUMNS:
        return Plan(wide, d, k, num_samples=0, stride=1, num_groups=0, low_rank=1, high_rank=0, capacity=d)
    wanted = _balanced_sample(d, k, SURVIVOR_COST)
    key_bytes = 8 if wide else 4
    stride = math.ceil(d / min(max(wanted, SAMPLE_MULTIPLE), budget // (8 * key_bytes)))
    plan = _bracketed(d, k, wide, stride, two_sided=k / d > TWO_SIDED_RHO)
    if plan.scratch_bytes(clients=2, pairs=1) > budget:
        plan = _bracketed(d, k, wide, stride, two_sided=True)
    # If even that is too large, candidates may overflow, and such pairs take the fallback.
    room = (budget - plan._replace(capacity=0).scratch_bytes(clients=2, pairs=1)) // key_bytes
    return plan._replace(capacity=min(plan.capacity, room, MAX_CAPACITY))


def clients_per_batch(plan: Plan, n: int, budget: int) -> int:
    """`n` if all pairs fit at once, or else the size of two groups whose pairs with each other do."""
    if plan.scratch_bytes(n, n * (n - 1) // 2) <= budget:
        return n
    size = max(bisect_left(range(1, n), True, key=lambda g: plan.scratch_bytes(2 * g, g * g) > budget), 1)
    return size if size < TILE_MULTIPLE else size - size % TILE_MULTIPLE


class Batching(NamedTuple):
    plan: Plan
    size: int  # as from `clients_per_batch`
    scratch_bytes: int  # which the batches share


@lru_cache(maxsize=256)
def plan_batches(n: int, d: int, k: int, wide: bool, budget: int, may_prune: bool = False) -> Batching:
    """`may_prune` says that the CPU's kernels scan all columns, so that no counts are merged afterwards."""
    plan = make_plan(d, k, wide, budget)
    direct = _in_batches(plan, n, clients_per_batch(plan, n, budget))
    pruned = _by_outliers(n, d, k, wide, budget) if may_prune and _suits_outliers(n, d, k) else None
    return pruned if pruned and (n >= MANY_CLIENTS or direct.size < pruned.size == n) else direct


def _in_batches(plan: Plan, n: int, size: int) -> Batching:
    return Batching(plan, size, plan.scratch_bytes(*_largest_batch(n, size)))


def _largest_batch(n: int, size: int) -> tuple[int, int]:
    """Its clients and pairs."""
    if size == n:
        return n, math.comb(n, 2)
    partners = min(size, n - size)
    return size + partners, max(size * partners, math.comb(size, 2))


def _suits_outliers(n: int, d: int, k: int) -> bool:
    enough = d >= LEAST_OUTLIER_COLUMNS and math.comb(n, 2) * d >= LEAST_OUTLIER_GAPS
    return n >= SEVERAL_CLIENTS and enough and k / d <= min(OUTLIER_RHO_PER_CLIENT * n, MOST_OUTLIER_RHO)


def _by_outliers(n: int, d: int, k: int, wide: bool, budget: int) -> Batching | None:
    """The fewest batches in which each pair has room for a little over K, or None if they would be tiny."""
    wanted = _balanced_sample(d, k, OUTLIER_SURVIVOR_COST * min(n, 4 * OUTLIER_TILE))
    stride = math.ceil(d / min(wanted, d / 4, MOST_SAMPLED_SURVIVORS * d / k))
    plan = _bracketed(d, k, wide, stride, two_sided=False, risk=RETRY_BOUND)._replace(by_outliers=True)
    # Each pruning then frees an eighth of K, and two vectors.
    plan = plan._replace(capacity=_round_up(k + k // 8, KEYS_MULTIPLE) + 2 * KEYS_MULTIPLE)
    smaller = (size for size in range(n - 1, MANY_CLIENTS // 2, -1) if size % _size_multiple(size) == 0)
    size = next((size for size in (n, *smaller) if _in_batches(plan, n, size).scratch_bytes <= budget), None)
    if size is None or not plan.low_rank <= plan.num_groups <= MAX_GROUPS:
        return None
    if size < n:  # as many groups, but even ones
        size = min(_round_up(math.ceil(n / math.ceil(n / size)), _size_multiple(size)), size)
    clients, pairs = _largest_batch(n, size)
    room = ((budget - pairs * plan.record_bytes) // plan.key_bytes - clients) // pairs
    capacity = min(room, 2 * plan.capacity) // KEYS_MULTIPLE * KEYS_MULTIPLE
    return _in_batches(plan._replace(capacity=capacity), n, size)


def _size_multiple(size: int) -> int:
    return OUTLIER_TILE if size > OUTLIER_TILE else TILE_MULTIPLE


def _balanced_sample(d: int, k: int, survivor_cost: float) -> float:
    """A larger sample costs random reads and saves survivors. At the paper's size this is 22 / rho."""
    return (survivor_cost * d) ** (2 / 3) * min(k / d, 1 / 16) ** (1 / 3)  # type: ignore[no-any-return]


def _bracketed(d: int, k: int, wide: bool, stride: int, two_sided: bool, risk: float = FAILURE_BOUND) -> Plan:
    strata = math.ceil(d / stride)
    population = strata * stride
    if k == d:  # every gap counts, so the bracket closes on zero: the gap of a sample that is padding
        samples = _round_up(strata + 1, SAMPLE_MULTIPLE)
        return Plan(wide, d, k, samples, stride, samples, samples, samples, capacity=samples)

    def too_many(count: int, among: int) -> bool:
        """Is it unlikely that `count` or more of the `among` largest gaps are sampled?"""
        return count * stride > among and _unlikely(count / strata, among / population, strata, risk)

    def too_few(count: int, among: int) -> bool:
        """Is it unlikely that `count` or fewer of the `among` largest gaps are sampled?"""
        return count * stride < among and _unlikely(count / strata, among / population, strata, risk)

    low_rank = bisect_left(range(strata + 1), True, key=lambda count: too_many(count, k - 1))
    high_rank = bisect_left(range(strata), True, key=lambda count: not too_few(count, k)) if two_sided else 0

    samples = groups = _round_up(strata, SAMPLE_MULTIPLE)
    true_rank = low_rank
    few_groups = min(max(2 ** math.ceil(math.log2(8 * low_rank)), SAMPLE_MULTIPLE), MAX_GROUPS)
    if not high_rank and 4 * low_rank <= few_groups < samples:
        samples, groups = _round_up(strata, few_groups), few_groups
        hidden = 0.6 * low_rank**2 / groups  # large gaps that share a group with a larger one
        true_rank += math.ceil(hidden + 5 * math.sqrt(hidden) + 2)

    most_above_low = bisect_left(range(d), True, key=lambda among: too_few(true_rank - 1, among))
    fewest_from_high = bisect_left(range(d), True, key=lambda among: not too_many(high_rank, among))
    # `bracket` borrows the candidates' room for the groups.
    capacity = max(most_above_low - max(fewest_from_high - 1, 0), groups)
    return Plan(wide, d, k, samples, stride, groups, low_rank, high_rank, capacity)


def _unlikely(share: float, expected: float, trials: int, risk: float) -> bool:
    """Chernoff: the chance of a share this far from `expected` is at most exp(-trials * KL)."""
    divergence = 0.0
    for seen, due in ((share, expected), (1 - share, 1 - expected)):
        if seen > 0:
            divergence += seen * math.log(seen / due) if due > 0 else math.inf
    return trials * divergence >= -math.log(risk)


def _round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple
