"""Chooses a tuning for a problem and a GPU's limits. It is pure, and affects only speed.

The tables come from benchmarks/sweep.py on an H100. Its 132 multiprocessors form groups of 16 or
18, so it holds 7 clusters of 16 at a block each, 15 of 8, and so on: hence the steps.
"""

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

from .._core.sizes import divide_up, round_up
from .._runtime.launch import H100, VECTOR_BYTES, Limits
from .plan import (
    CANDIDATE_BYTES,
    LISTS,
    MAX_SAMPLES,
    Plan,
    Problem,
    Tuning,
    build,
    least_threads,
    share,
)

_ANY = 1 << 62
# Up to so many rows: blocks to a row.
_SHORT_CLUSTERS = ((7, 16), (24, 8), (30, 4), (36, 6), (48, 4), (66, 2), (_ANY, 1))
# Vectors to a thread, up to so many threads in a block.
_SHORT_VECTORS = ((1, 256), (2, 512), (4, 512))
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
# For a multiprocessor's blocks together. Any more leaves L1 too small for the loads in flight.
_SHARED_BUDGET = 192 << 10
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
    # A float32 radix select has more rounds, and so more exchanges to pay for.
    alone = 3072 if problem.dtype == "float32" else 2304 if cluster < 4 else 1536
    if problem.vectors <= alone:
        cluster = 1
    while cluster > 1 and problem.vectors < cluster * (alone // 2 if cluster > 8 else 256):
        cluster //= 2
    each, rows_each = share(problem, cluster), problem.rows / limits.multiprocessors
    # Whether each block has a multiprocessor to itself. Large clusters cannot use them all.
    few = rows_each * cluster <= (1 if cluster <= 2 else 0.92)

    # Streaming pays once a threshold drops most vectors, and sooner where rows overlap its steps.
    most = 2560 if _streams_in_quarters(problem, limits) or (cluster > 1 and not few) else 4096 + 64
    if each > max(most, min(3 * problem.need, 6144 if few or cluster == 1 else 4096 + 64)):
        return
    if each > 4096 and not few and cluster == 1 and limits.max_cluster > 1:
        cluster, each = 2, share(problem, 2)  # a block of over 512 threads would have no company

    # More vectors to a thread mean fewer instructions in all, but longer for each row. Clusters
    # that have to share multiprocessors pack better with smaller blocks.
    size = each - 64 if few else each if cluster == 1 else 2 * each - 256
    load = each * cluster * rows_each
    vectors = next((v for v, most in _SHORT_VECTORS if size <= v * most and load <= 1200 * v), 8)
    while vectors > 1 and each <= 16 * vectors:  # half of a warp would idle
        vectors //= 2
    yield short_tuning(problem, limits, cluster, vectors)


def _streams_in_quarters(problem: Problem, limits: Limits) -> bool:
    """Whether blocks of 256 threads, four to a multiprocessor, have the rows and the room."""
    return problem.rows > 2 * limits.multiprocessors and problem.need <= 512


def _sample_stride(problem: Problem) -> int:
    return min(max(32, problem.vectors // 1024), 128)


def _hits(problem: Problem, threads: int) -> int:
    """How many vectors pass the threshold of topk/estimate.cuh: the mean, plus three deviations."""
    stride = max(_sample_stride(problem), problem.vectors / (MAX_SAMPLES * threads))
    mean = problem.need / stride
    rank = mean + 4 * math.sqrt(mean) + 3
    return int(stride * (rank + 3 * math.sqrt(rank)))


def long_tuning(
    problem: Problem, limits: Limits, cluster: int, threads: int, vectors: int
) -> Tuning:
    resident = _resident(threads, limits)
    at_once = min(resident, problem.rows * cluster)
    lookahead = min(share(problem, cluster), _PREFETCH_VECTORS // at_once)
    least, stride = round_up(problem.need + threads * vectors, 4), _sample_stride(problem)
    tight = Tuning("long_rows", threads, vectors, cluster, lookahead, least, stride, resident)
    budget = min(limits.shared_bytes, _SHARED_BUDGET * threads // _RESIDENT_THREADS)
    room = least + (budget - build(problem, tight).shared_bytes) // CANDIDATE_BYTES
    wanted = max(_hits(problem, threads), least + threads)
    return tight._replace(capacity=max(least, min(wanted, room, _MAX_CAPACITY) // 4 * 4))


def _long(problem: Problem, limits: Limits) -> Iterator[Tuning]:
    """Tunings for streamed rows, from the fastest to the one that needs least shared memory."""
    cluster, threads, vectors = _by_rows(_LONG_SHAPES, problem, limits)
    rows_each = problem.rows / limits.multiprocessors
    if _hits(problem, threads) > 5600:  # more than two blocks have room for
        threads, vectors = 1024, 2
    elif rows_each > 1 and problem.vectors >= 65536:
        if 2 < rows_each < 5:  # halves the time that a last, thin wave takes
            cluster = min(2, limits.max_cluster)
        else:
            vectors = 2
    elif _streams_in_quarters(problem, limits) and problem.vectors <= 6144:
        threads = 256
    for shape in ((cluster, threads, vectors), (1, threads, vectors), (1, 512, 2), (1, 256, 1)):
        yield long_tuning(problem, limits, *shape)


def tune(problem: Problem, limits: Limits) -> Tuning:
    if problem.epilogue == LISTS:
        few = problem.rows <= limits.multiprocessors and problem.vectors <= 1024
        return short_tuning(problem, limits, 1, 1 if few else 4)
    tunings = itertools.chain(_short(problem, limits), _long(problem, limits))
    return next(t for t in tunings if build(problem, t).shared_bytes <= limits.shared_bytes)


@functools.lru_cache(maxsize=4096)
def plan(limits: Limits, *fields: Any) -> Plan:
    """For the Problem of these fields, which is made only if its plan is new."""
    problem = Problem(*fields)
    return build(problem, tune(problem, limits))
