"""Chooses a method and its tuning for a problem. It is pure, and affects only speed."""

import functools
from collections.abc import Iterator
from typing import Any

from .._runtime.launch import Limits
from . import ragged, tuning
from .plan import LISTS, MERGES, SMALL, SelectPlan, SelectProblem, Tuning, build

# The vectors that 256 threads hold at four each, with room for a row's ragged ends. On an H100,
# 4096 windows of 2000 bfloat16 take 14.1 microseconds in registers, and else 27.6.
_FEW_VECTORS = 1024 + 64


def _prefers_registers(problem: SelectProblem, limits: Limits) -> bool:
    """Whether rows are so many that the extra work of a wide histogram would show."""
    each = problem.rows / limits.multiprocessors
    if each <= 1 or ((problem.windowed or problem.extended) and problem.vectors > _FEW_VECTORS):
        return False
    # On an H100, 512 rows of 4096 take 5.0 microseconds against 5.5 in bfloat16, but 6.0 against
    # 5.4 in float32. For 4096 such rows it is 35 against 36.
    return problem.dtype != "float32" or problem.columns <= 2048 or each > 2 * SMALL.resident


def _tunings(problem: SelectProblem, limits: Limits) -> Iterator[Tuning]:
    """The tunings to try, from the fastest to the one that needs least shared memory."""
    if problem.counted:
        yield ragged.counted(problem, limits)
    registers_first = _prefers_registers(problem, limits)
    if registers_first:
        yield from tuning.in_registers(problem, limits)
    if problem.windowed or problem.extended:
        yield from ragged.tunings(problem, limits)
        return
    if not registers_first:
        yield from tuning.in_bins(problem, limits, tuning.binned_cluster(problem, limits))
        yield from tuning.in_registers(problem, limits)
    yield from tuning.streamed(problem, limits)


def tune(problem: SelectProblem, limits: Limits) -> Tuning:
    if problem.epilogue in (LISTS, MERGES):
        few = problem.rows <= limits.multiprocessors and problem.vectors <= 1024
        return tuning.short_tuning(problem, 1 if few else 4)
    tunings = _tunings(problem, limits)
    return next(t for t in tunings if build(problem, t).shared_bytes <= limits.shared_bytes)


@functools.lru_cache(maxsize=4096)
def plan(limits: Limits, *fields: Any) -> SelectPlan:
    """Plans for the SelectProblem of these fields, which is made only if its plan is new."""
    problem = SelectProblem(*fields)
    return build(problem, tune(problem, limits))
