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
    ITEM_SIZES,
    LISTS,
    MAX_SAMPLES,
    MERGES,
    OUTLIER_UNIT,
    RAGGED_VECTORS,
    Plan,
    Problem,
    Ragged,
    Tuning,
    build,
    least_threads,
    share,
)

_ANY = 1 << 62
# Up to so many rows: blocks to a row.
_SHORT_CLUSTERS = ((7, 16), (60, 8), (66, 2), (80, 8), (_ANY, 1))
# Vectors to a thread, up to so many threads in a block.
_SHORT_VECTORS = ((1, 256), (2, 512), (4, 1024))
# Up to so many rows: blocks to a row, and threads.
_LONG_SHAPES = (
    (7, 16, 1024),
    (15, 8, 1024),
    (17, 6, 512),
    (30, 4, 1024),
    (56, 8, 256),
    (66, 2, 1024),
    (79, 3, 512),
    (132, 1, 1024),
    (160, 2, 256),
    (_ANY, 1, 512),
)
_RAGGED_CLUSTERS = ((7, 16), (15, 8), (30, 4), (66, 2), (_ANY, 1))
_ONE_BLOCK = 4096 + 64  # vectors that 512 threads or so hold, with room for a row's ragged ends
_OUTLIER_VECTORS = 6144  # for each block of a row: with fewer, a second launch would come too late
_MOST_OUTLIERS, _MOST_HELPED_ROWS = 7, 2048
_LEAST_SAMPLE_STRIDE = 32
_RESIDENT_THREADS = 1024  # to a multiprocessor, at the kernels' 64 registers
_MAX_CAPACITY = 8192  # a 16-bit handle must be able to name each of its elements
# For a multiprocessor's blocks together. Any more leaves L1 too small for the loads in flight.
_SHARED_BUDGET = 192 << 10
_PREFETCH_VECTORS = (18 << 20) // VECTOR_BYTES  # about a third of L2


def _scaled_rows(problem: Problem, limits: Limits) -> float:
    """The rows that would load an H100 as much."""
    return problem.rows * H100.multiprocessors / limits.multiprocessors


def _blocks_each(problem: Problem, limits: Limits, cluster: int) -> int:
    """For the busiest multiprocessor. Large clusters cannot use them all."""
    usable = limits.multiprocessors * (1 if cluster <= 2 else 0.92)
    return math.ceil(problem.rows * cluster / usable)


def _by_rows(
    table: tuple[tuple[int, ...], ...], problem: Problem, limits: Limits
) -> tuple[int, ...]:
    """The table's first entry for this many rows whose cluster the GPU can run."""
    rows = _scaled_rows(problem, limits)
    return next(entry[1:] for entry in table if rows <= entry[0] and entry[1] <= limits.max_cluster)


def _resident(threads: int, limits: Limits) -> int:
    return limits.multiprocessors * max(1, _RESIDENT_THREADS // threads)


def short_tuning(problem: Problem, limits: Limits, cluster: int, vectors: int) -> Tuning:
    each = share(problem, cluster)
    threads = max(least_threads(problem), round_up(divide_up(each, vectors), 32))
    return Tuning("short_rows", threads, vectors, cluster)


def _short_cluster(problem: Problem, limits: Limits) -> int:
    rows = _scaled_rows(problem, limits)
    # A float32 radix select has more rounds, and so more exchanges to pay for.
    if problem.dtype == "float32":
        alone = 3072 if rows <= 32 else _ONE_BLOCK
    else:
        alone = 1536 if rows <= 48 else 2304
    (cluster,) = (1,) if problem.vectors <= alone else _by_rows(_SHORT_CLUSTERS, problem, limits)
    least = 256 if rows <= 15 else 512  # vectors to a block
    while cluster > 1 and problem.vectors < cluster * (alone // 2 if cluster > 8 else least):
        cluster //= 2
    return cluster


def _short(problem: Problem, limits: Limits) -> Iterator[Tuning]:
    """A tuning for rows in registers, if that is the faster way."""
    cluster = _short_cluster(problem, limits)
    each, blocks = share(problem, cluster), _blocks_each(problem, limits, cluster)

    # Streaming pays once a threshold drops most vectors, and sooner where rows overlap its steps.
    most = 2560 if _streams_in_quarters(problem, limits) else _ONE_BLOCK
    if each > max(
        most, min(4 * problem.need, 8192) if blocks == 1 else min(3 * problem.need, 6144)
    ):
        return
    room = _RESIDENT_THREADS // blocks // 32 * 32  # threads, if all blocks are to run at once
    if cluster > 1 and each > 8 * room:
        return
    if each > 4096 and blocks > 1 and cluster == 1 and limits.max_cluster > 1:
        cluster, each = 2, share(problem, 2)  # a block of over 512 threads would have no company
        room //= 2

    # More vectors to a thread mean fewer instructions in all, but longer for each row.
    vectors = next((v for v, top in _SHORT_VECTORS if each <= min(v * top + 64, v * room)), 8)
    while vectors > 1 and each <= 16 * vectors:  # half of a warp would idle
        vectors //= 2
    yield short_tuning(problem, limits, cluster, vectors)


def _streams_in_quarters(problem: Problem, limits: Limits) -> bool:
    """Whether blocks of 256 threads, four to a multiprocessor, have the rows and the room."""
    return problem.rows > 2 * limits.multiprocessors and problem.need <= 512


def _sample_stride(problem: Problem) -> int:
    return min(max(_LEAST_SAMPLE_STRIDE, problem.vectors // 1024), 128)


def _hits(problem: Problem, threads: int) -> int:
    """How many vectors pass the threshold of topk/estimate.cuh: the mean, plus three deviations."""
    stride = max(_sample_stride(problem), problem.vectors / (MAX_SAMPLES * threads))
    mean = problem.need / stride
    rank = mean + 4 * math.sqrt(mean) + 3
    return int(stride * (rank + 3 * math.sqrt(rank)))


def _with_capacity(problem: Problem, limits: Limits, tuning: Tuning) -> Tuning:
    """Room for all that should pass the threshold, as far as a block's shared memory goes."""
    threads = tuning.threads
    least = round_up(problem.need + threads * tuning.vectors, 4)
    tight = tuning._replace(capacity=least)
    budget = min(limits.shared_bytes, _SHARED_BUDGET * threads // _RESIDENT_THREADS)
    room = least + (budget - build(problem, tight).shared_bytes) // CANDIDATE_BYTES
    wanted = max(_hits(problem, threads), least + threads)
    return tight._replace(capacity=max(least, min(wanted, room, _MAX_CAPACITY) // 4 * 4))


def long_tuning(
    problem: Problem, limits: Limits, cluster: int, threads: int, vectors: int
) -> Tuning:
    resident = _resident(threads, limits)
    at_once = min(resident, problem.rows * cluster)
    lookahead = min(share(problem, cluster), _PREFETCH_VECTORS // at_once)
    shape = threads, vectors, cluster, lookahead, 0, _sample_stride(problem), resident
    return _with_capacity(problem, limits, Tuning("long_rows", *shape))


def _long(problem: Problem, limits: Limits) -> Iterator[Tuning]:
    """Tunings for streamed rows, from the fastest to the one that needs least shared memory."""
    cluster, threads = _by_rows(_LONG_SHAPES, problem, limits)
    if threads == 256 and problem.need > 2048:
        cluster, threads = cluster // 2, 512
    if _hits(problem, threads) > 5600:  # more than two blocks have room for
        while _blocks_each(problem, limits, cluster) > 1 and cluster > 1:
            cluster //= 2
        threads = 1024
    elif _streams_in_quarters(problem, limits) and problem.vectors <= 8192:
        threads = 256
    for shape in ((cluster, threads, 2), (1, threads, 2), (1, 512, 2), (1, 256, 1)):
        if shape[1] >= least_threads(problem) // (3 - shape[2]):
            yield long_tuning(problem, limits, *shape)


def ragged_tuning(
    problem: Problem, limits: Limits, cluster: int, threads: int, vectors: int
) -> Tuning:
    size = ITEM_SIZES[problem.dtype]
    # A team pays for its exchanges sooner if it is large, and if it needs only one, as 16 bits do.
    solo = min(960 * size if cluster > 2 else _ANY, RAGGED_VECTORS * threads - 1) * (
        VECTOR_BYTES // size
    )
    tuning = long_tuning(problem, limits, cluster, threads, vectors)
    return tuning._replace(
        method="ragged_rows",
        lookahead=_PREFETCH_VECTORS // min(tuning.resident, problem.rows * cluster),
        sample_stride=_LEAST_SAMPLE_STRIDE,
        ragged=Ragged(solo),
    )


def _with_helper(problem: Problem, limits: Limits, tuning: Tuning) -> Tuning:
    """Adds the launch for outliers, if a row of this width could gain from it."""
    least = _OUTLIER_VECTORS * tuning.cluster
    if problem.rows * tuning.threads > limits.multiprocessors * _RESIDENT_THREADS * 3 // 4:
        least *= 3  # its blocks would have to wait for room
    if not problem.windowed or tuning.cluster == limits.max_cluster:
        return tuning
    if problem.vectors <= least or problem.rows > _MOST_HELPED_ROWS:
        return tuning
    weight = least * VECTOR_BYTES // ITEM_SIZES[problem.dtype] // OUTLIER_UNIT
    ragged = tuning.ragged._replace(outlier_weight=weight, most_outliers=_MOST_OUTLIERS)
    helper = ragged_tuning(
        problem._replace(rows=_MOST_OUTLIERS), limits, limits.max_cluster, 512, 2
    )
    # Its rows are not consecutive, so none has a successor to prefetch for.
    helper = helper._replace(
        resident=_MOST_HELPED_ROWS * helper.cluster, ragged=ragged._replace(takes_outliers=True)
    )
    return (
        tuning._replace(ragged=ragged, helper=helper) if _fits(problem, limits, helper) else tuning
    )


def _ragged(problem: Problem, limits: Limits) -> Iterator[Tuning]:
    """Tunings for rows of any lengths, from the fastest to the one that needs least memory."""
    (cluster,) = _by_rows(_RAGGED_CLUSTERS, problem, limits)
    halves = problem.dtype != "float32"  # 256 threads hold 16K of those
    threads = 256 if halves and _streams_in_quarters(problem, limits) else 512
    if cluster == 1:  # idle warps would keep other rows waiting
        threads = min(threads, short_tuning(problem, limits, 1, RAGGED_VECTORS // 2).threads)
    for shape in ((cluster, threads, 2), (1, 512, 2), (1, 256, 1)):
        yield _with_helper(problem, limits, ragged_tuning(problem, limits, *shape))


def _fits(problem: Problem, limits: Limits, tuning: Tuning) -> bool:
    return build(problem, tuning).shared_bytes <= limits.shared_bytes


def tune(problem: Problem, limits: Limits) -> Tuning:
    if problem.epilogue in (LISTS, MERGES):
        few = problem.rows <= limits.multiprocessors and problem.vectors <= 1024
        return short_tuning(problem, limits, 1, 1 if few else 4)
    if problem.extended or (problem.windowed and problem.vectors > _ONE_BLOCK):
        tunings = _ragged(problem, limits)
    else:
        tunings = itertools.chain(_short(problem, limits), _long(problem, limits))
    return next(tuning for tuning in tunings if _fits(problem, limits, tuning))


@functools.lru_cache(maxsize=4096)
def plan(limits: Limits, *fields: Any) -> Plan:
    """For the Problem of these fields, which is made only if its plan is new."""
    problem = Problem(*fields)
    return build(problem, tune(problem, limits))
