"""Bulyan's selection: Krum again and again, without scoring every client again for each winner.

For any radius t, the sum of a client's `size` nearest is at least size * t - sum(max(t - distance, 0)),
with equality if t is the largest of them. Each client keeps the radius from when it was last scored, so
its bound follows a departure in one step. Only those whose bound could win are scored again, so the winners
are exactly those that scoring all would give.
"""

from collections.abc import Callable

import numpy as np

from dimkrum.rules.neighbours import distance_sums, few_rows

FEW_CLIENTS = 64  # for whom keeping bounds costs more than it saves
ROUNDING = 1e-15  # of a bound, over n**2 * t: each of n steps may round a sum of n radii


def successive_winners(distances: np.ndarray, count: int, size_among: Callable[[int], int]) -> list[int]:
    """The first `count` winners, in order. Among m clients, a score sums `size_among(m)` distances."""
    winners = _by_scoring_all if len(distances) <= FEW_CLIENTS else _by_bounds
    return winners(distances, count, size_among)


def _by_scoring_all(distances: np.ndarray, count: int, size_among: Callable[[int], int]) -> list[int]:
    remaining, winners = list(range(len(distances))), []
    for _ in range(count):
        scores = distance_sums(distances[remaining][:, remaining], size_among(len(remaining)))
        winners.append(remaining.pop(scores.argmin()))
    return winners


def _by_bounds(distances: np.ndarray, count: int, size_among: Callable[[int], int]) -> list[int]:
    n = len(distances)
    bounds, remaining, winners = _Bounds(distances), np.arange(n), []
    next_twin = _next_twins(distances)
    may_win = np.ones(n, bool)
    may_win[list(next_twin.values())] = False  # the earlier of two equal rows takes their tie
    for _ in range(count):
        size = min(size_among(len(remaining)), len(remaining))
        rivals = np.flatnonzero(may_win)
        least = bounds.least_scores(size)[rivals]
        best = bounds.score(rivals[[least.argmin()]], remaining, size)[0]
        rivals = rivals[least <= best]
        winner = int(rivals[bounds.score(rivals, remaining, size).argmin() if len(rivals) > 1 else 0])
        winners.append(winner)
        bounds.remove(winner)
        remaining, may_win[winner] = remaining[remaining != winner], False
        if winner in next_twin:
            may_win[next_twin[winner]] = True
    return winners


class _Bounds:
    def __init__(self, distances: np.ndarray):
        self._distances = distances
        self._radii, self._shortfalls = np.zeros(len(distances)), np.zeros(len(distances))

    def least_scores(self, size: int) -> np.ndarray:
        return (size - ROUNDING * len(self._radii) ** 2) * self._radii - self._shortfalls

    def score(self, rows: np.ndarray, remaining: np.ndarray, size: int) -> np.ndarray:
        """Their exact scores, which also make their bounds tight."""
        scores = []
        for piece in few_rows(len(rows), len(self._radii)):
            some = rows[piece]
            nearest = self._distances[some].take(remaining, 1)
            nearest.sort()
            scores.append(np.add.reduce(nearest[:, :size], 1))
            self._radii[some] = nearest[:, size - 1]
            self._shortfalls[some] = size * nearest[:, size - 1] - scores[-1]
        return np.concatenate(scores)

    def remove(self, row: int) -> None:
        self._shortfalls -= np.maximum(self._radii - self._distances[row], 0)


def _next_twins(distances: np.ndarray) -> dict[int, int]:
    """Row -> the next row that equals it. Many clients with one update would otherwise tie in every step."""
    following: dict[int, int] = {}
    latest: dict[int, int] = {}
    for row, first in enumerate(distances.argmin(1).tolist()):
        if first < row and np.array_equal(distances[first], distances[row]):
            following[latest.get(first, first)], latest[first] = row, row
    return following
