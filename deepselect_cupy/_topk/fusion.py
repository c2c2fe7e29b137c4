"""Whether to select while scoring, and how to size the sample and the lists.

It affects only speed.
"""

import functools
import math
from typing import NamedTuple

from .._core.sizes import above_mean, round_up, size_class
from .._core.symbols import apply
from .._runtime import params
from .plan import MAX_K, MAX_LIST

# Primes, so that keys with a period, such as a page's, are sampled at every phase.
_STEPS = (13, 19, 29, 43, 61, 89, 127, 179, 251, 359, 509, 719, 1021)
_RISK = 1e-6  # that too few of a query's scores pass, and again that too many do
_LATE_TIES = 256  # ties with the threshold pass until the end of its tile
# In picoseconds on an H100: a multiply-add of one byte's width, a score's trip through memory, and
# a listed score's way through the epilogue and the select. The step that they choose matters
# little: 2048 queries on 128K keys take 3.7 ms, as long with ten times the first, and 4.0 with ten
# times the last.
PRODUCT, _STORED, LISTED = 0.0018, 3, 40
_LEAST_KEYS_A_SLOT = 8  # 2048 queries on 64K keys take 1.88 ms stored, and 1.93 ms listed
_MOST_SUMMED = 400  # a Poisson distribution with a greater mean is as good as normal
# The words of a query's counters.
PASSED, REDO_END, DIRECT_END = (
    params.declared("Counters").fields[name][0] // 4
    for name in ("passed", "redo_end", "direct_end")
)


class Costs(NamedTuple):
    """What fusion costs one query, in picoseconds."""

    sampled: float  # to score a key of the sample
    listed: float  # to list a score
    least_scores: int  # of all queries together; fewer are not worth fusing
    fixed_keys: int = 0  # its other costs, as the scores that could be stored in that time


class Fusion(NamedTuple):
    step: int  # the sample is every step-th key
    rank: int  # the threshold is the sample's rank-th best
    capacity: int  # slots in a query's list
    fixed_keys: int = 0  # see Costs

    @property
    def break_even(self) -> int:
        """The keys below which listing scores costs more than storing them all."""
        return self.fixed_keys + _LEAST_KEYS_A_SLOT * self.capacity


def _poisson_below(count: int, mean: float) -> float:
    return sum(math.exp(i * math.log(mean) - mean - math.lgamma(i + 1)) for i in range(count))


@functools.lru_cache(maxsize=4096)
def sized(k: int, step: int) -> Fusion:
    """If the order of keys is unrelated to their scores, a query fails with at most twice _RISK."""
    if k > MAX_K and (mean := k / step) > _MOST_SUMMED:
        rank = round(above_mean(mean, 5))
        return Fusion(step, rank, round_up(round(above_mean(rank, 5.5)) * step, 32))
    rank = next((r for r in range(k // step + 1, k) if 1 - _poisson_below(r, k / step) < _RISK), k)
    sampled = next(n for n in range(rank, 99 * rank) if _poisson_below(rank, n) < _RISK)
    return Fusion(step, rank, round_up(sampled * step + _LATE_TIES, 32))


@functools.lru_cache(maxsize=4096)
def _cheapest(columns: int, k: int, sampled: float, listed: float) -> Fusion:
    def cost(step: int) -> float:
        passing = (above_mean(k / step, 5) + 3) * step
        return columns / step * (sampled + _STORED) + passing * listed

    fusions = (sized(k, step) for step in sorted(_STEPS, key=cost))
    return next(f for f in fusions if f.capacity <= MAX_LIST or k > MAX_K)


def choose(queries: int, columns: int, k: int, costs: Costs) -> Fusion | None:
    if not k or queries * columns < costs.least_scores:
        return None
    fusion = apply(_cheapest, apply(size_class, columns), k, costs.sampled, costs.listed)
    # It is made anew, since a symbol has no _replace.
    made = Fusion(fusion.step, fusion.rank, fusion.capacity, costs.fixed_keys)
    return made if columns >= made.break_even else None
