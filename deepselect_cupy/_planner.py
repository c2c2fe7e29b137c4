"""Chooses a tuning for a problem and a GPU's limits. It is pure, and affects only speed.

The tables come from benchmarks/sweep.py on an H100. Its 132 multiprocessors form groups of 16 or
18, so it holds 7 clusters of 16 at a block each, 15 of 8, and so on: hence the steps.
"""

import functools
import itertools
import math
from collections.abc import Iterator

from ._plan import (
    H100,
    MAX_K,
    MAX_SAMPLES,
    VECTOR_BYTES,
    Limits,
    Plan,
    Problem,
    Tuning,
    build,
    divide_up,
    least_threads,
    round_up,
    share,
)

_ANY = 1 << 62
# Up to so many rows: blocks to a row.
_SHORT_CLUSTERS = ((7, 16), (24, 8), (30, 4), (36, 6), (48, 4), (66, 2), (_ANY, 1))
# Vectors to a thread, up to so many in a block. The slack admits unaligned rows of round lengths.
_SHORT_VECTORS = ((1, 256 + 32), (2, 1024 + 32), (4, 2048 + 32))
# Up to so many rows: blocks to a row, threads, vectors to a thread.
_LONG_SHAPES = (
    (7, 16, 1024, 2),
    (15, 8, 1024, 2),
    (18, 6, 1024, 2),
    (30, 4, 1024, 2),
    (36, 6, 512, 2),
    (56, 4, 512, 2),
    (66, 2, 1024, 2),
    (132, 1, 1024, 2),
    (_ANY, 1, 512, 4),
)
_RESIDENT_THREADS = 1024  # to a multiprocessor, at the kernels' 64 registers
_MAX_CAPACITY = 8192  # a 16-bit handle must be able to name each of its elements
_PAIRED_CAPACITY = 4608  # any more, and two blocks leave L1 too small for their loads in flight
_PREFETCH_VECTORS = (18 << 20) // VECTOR_BYTES  # about a third of L2


def _by_rows(
    table: tuple[tuple[int, ...], ...], problem: Problem, limits: Limits
) -> tuple[int, ...]:
    """The table's first entry for this many rows, scaled to the GPU, whose cluster it can run."""
    rows = problem.rows * H100.multiprocessors / limits.multiprocessors
    return next(entry[1:] for entry in table if rows <= entry[0] and entry[1] <= limits.max_cluster)


def _resident(threads: int, limits: Limits) -> int:
    return limits.multiprocessors * max(1, _RESIDENT_THREADS // threads)


def short_tuning(problem: Problem, limits: Limits, cluster: int, vectors: int) -> Tuning:
    each = share(problem, cluster)
    threads = max(least_threads(problem), round_up(divide_up(each, vectors), 32))
    return Tuning(
        "short_rows", threads, vectors, cluster, each, resident=_resident(threads, limits)
    )


def _short(problem: Problem, limits: Limits) -> Iterator[Tuning]:
    """A tuning for rows in registers, if that is the faster way."""
    (cluster,) = _by_rows(_SHORT_CLUSTERS, problem, limits)
    # A float32 search has twice the rounds, and so twice the exchanges to pay for.
    alone = 2048 if problem.dtype == "float32" or cluster < 4 else 1024
    if problem.vectors <= alone:
        cluster = 1
    while cluster > 1 and problem.vectors < cluster * (alone * 3 // 4 if cluster > 8 else 256):
        cluster //= 2
    each, blocks = share(problem, cluster), problem.rows * cluster
    # Whether each block has a multiprocessor to itself. Large clusters cannot use them all.
    few = blocks <= limits.multiprocessors * (1 if cluster <= 2 else 0.92)
    # Streaming pays once a threshold drops most vectors, and sooner where rows overlap its steps.
    if each > (4096 if few or each <= 4 * problem.need else 2560) + 32:
        return
    # More vectors to a thread mean fewer instructions in all, but longer for each row. Clusters
    # that have to share multiprocessors pack better with smaller blocks.
    load = each * blocks // limits.multiprocessors
    size = each if cluster == 1 or few else 2 * each - 256
    vectors = next((v for v, most in _SHORT_VECTORS if size <= most and load <= 1200 * v), 8)
    while vectors > 1 and each <= 16 * vectors:  # half of a warp would idle
        vectors //= 2
    yield short_tuning(problem, limits, cluster, vectors)


def _sample_stride(problem: Problem) -> int:
    return min(max(32, problem.vectors // 1024), 128)


def _hits(problem: Problem, threads: int) -> int:
    """How many vectors pass the threshold of sample.cuh: the mean, plus three deviations."""
    stride = max(_sample_stride(problem), problem.vectors / (MAX_SAMPLES * threads))
    mean = problem.need / stride
    rank = mean + 4 * math.sqrt(mean) + 3
    return int(stride * (rank + 3 * math.sqrt(rank)))


def long_tuning(
    problem: Problem, limits: Limits, cluster: int, threads: int, vectors: int, tight: bool = False
) -> Tuning:
    least = problem.need + threads * vectors
    most = _MAX_CAPACITY if threads == 1024 else _PAIRED_CAPACITY
    roomy = min(most, max(_hits(problem, threads), least + threads))
    capacity = round_up(least if tight else max(least, roomy), 4)
    resident = _resident(threads, limits)
    at_once = min(resident, problem.rows * cluster)
    lookahead = min(share(problem, cluster), _PREFETCH_VECTORS // at_once)
    stride = _sample_stride(problem)
    return Tuning("long_rows", threads, vectors, cluster, lookahead, capacity, stride, resident)


def _long(problem: Problem, limits: Limits) -> Iterator[Tuning]:
    """Tunings for streamed rows, from the fastest to the one that needs least shared memory."""
    cluster, threads, vectors = _by_rows(_LONG_SHAPES, problem, limits)
    rows_each = problem.rows / limits.multiprocessors
    if _hits(problem, threads) > _PAIRED_CAPACITY + 1024:  # no second block would fit beside it
        threads, vectors = 1024, 2
    elif rows_each > 1 and problem.vectors >= 65536:
        vectors = 2
        if 2 < rows_each < 8:  # halves the time that a last, thin wave takes
            cluster = min(2, limits.max_cluster)
    elif rows_each > 2 and problem.vectors <= 4096 + 32 and problem.need <= 512:
        threads = 256
    for shape in ((cluster, threads, vectors), (1, threads, vectors), (1, 512, 2), (1, 256, 1)):
        for tight in (False, True):
            yield long_tuning(problem, limits, *shape, tight)


def tune(problem: Problem, limits: Limits) -> Tuning:
    tunings = itertools.chain(_short(problem, limits), _long(problem, limits))
    return next(t for t in tunings if build(problem, t).shared_bytes <= limits.shared_bytes)


@functools.lru_cache(maxsize=4096)
def plan(problem: Problem, limits: Limits) -> Plan:
    if problem.need > MAX_K:
        raise ValueError(f"topk is {problem.k}; on a GPU it must be at most {MAX_K}")
    return build(problem, tune(problem, limits))
