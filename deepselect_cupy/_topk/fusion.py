"""Whether to select while scoring, and how to size the sample and the lists.

It affects only speed.
"""

import functools
import math
from typing import NamedTuple

from .._core.sizes import round_up, size_class
from .._core.symbols import apply
from .plan import MAX_K, MAX_LIST

# Primes, so that keys with a period, such as a page's, are sampled at every phase.
_STEPS = (13, 19, 29, 43, 61, 89, 127, 179, 251, 359, 509, 719, 1021)
_RISK = 1e-6  # that too few of a query's scores pass, and again that too many do
_LATE_TIES = 256  # ties with the threshold pass until the end of its tile
# In picoseconds on an H100: a multiply-add of one byte's width, a score's trip through memory, and
# a listed score's way through the epilogue and the select.
_PRODUCT, _STORED, _LISTED = 0.0018, 3, 40
# Fewer scores are written and read again faster than the extra launches run. A vector search is
# bound by memory, and so gains sooner.
_LEAST_SCORES, _LEAST_SEARCH_SCORES = 1 << 24, 1 << 22
_LEAST_KEYS_A_SLOT = 8


class Fusion(NamedTuple):
    step: int  # the sample is every step-th key
    rank: int  # the threshold is the sample's rank-th best
    capacity: int  # slots in a query's list

    @property
    def break_even(self) -> int:
        """With fewer keys, listing costs more than storing them all."""
        return _LEAST_KEYS_A_SLOT * self.capacity


def _poisson_below(count: int, mean: float) -> float:
    return sum(math.exp(i * math.log(mean) - mean - math.lgamma(i + 1)) for i in range(count))


@functools.cache
def sized(k: int, step: int) -> Fusion:
    """If the order of keys is unrelated to their scores, a query fails with at most twice _RISK."""
    rank = next((r for r in range(k // step + 1, k) if 1 - _poisson_below(r, k / step) < _RISK), k)
    sampled = next(n for n in range(rank, 99 * rank) if _poisson_below(rank, n) < _RISK)
    return Fusion(step, rank, round_up(sampled * step + _LATE_TIES, 32))


@functools.lru_cache(maxsize=4096)
def _cheapest(columns: int, k: int, query_bytes: int) -> Fusion:
    def cost(step: int) -> float:
        listed = k + 5 * math.sqrt(k * step) + 3 * step
        return columns / step * (query_bytes * _PRODUCT + _STORED) + listed * _LISTED

    return next(
        f for step in sorted(_STEPS, key=cost) if (f := sized(k, step)).capacity <= MAX_LIST
    )


def choose(queries: int, columns: int, k: int, query_bytes: int, search: bool) -> Fusion | None:
    least = _LEAST_SEARCH_SCORES if search else _LEAST_SCORES
    if not 0 < k <= MAX_K or queries * columns < least:
        return None
    fusion = apply(_cheapest, apply(size_class, columns), k, query_bytes)
    if columns < fusion.break_even:
        return None
    return Fusion(fusion.step, fusion.rank, fusion.capacity)
