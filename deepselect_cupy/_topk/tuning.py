"""Each method's tunings for whole rows, given a GPU's limits. They affect only speed.

The tables come from benchmarks/sweep.py on an H100, and times are microseconds there. Its 132
multiprocessors form groups of 16 or 18, so it holds 7 clusters of 16 at a block each, 15 of 8, and
so on: hence the steps.
"""

import math
from collections.abc import Iterator

from .._core.sizes import above_mean, divide_up, round_up
from .._runtime.launch import H100, VECTOR_BYTES, Limits
from .plan import (
    CANDIDATE_BYTES,
    ITEM_SIZES,
    LARGE,
    MAX_SAMPLES,
    ROOMY,
    SLOTS,
    SMALL,
    Binning,
    SelectProblem,
    Tuning,
    build,
    least_threads,
    paired,
    share,
)

_ANY = 1 << 62
# Up to so many rows: blocks to a row, if each block has a multiprocessor to itself.
_BINNED_CLUSTERS = ((7, 16), (15, 8), (17, 6), (30, 4), (39, 3), (66, 2), (_ANY, 1))
# Vectors to a thread, up to so many threads in a block. 256 rows of 2048 bfloat16 take 3.7 in
# registers, and else 5.3.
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
# One block takes 4.0 for so many float32, and four take 4.3. For twice as many, it is 5.8 and 4.5.
SOLO_COLUMNS = 8192
# Eight blocks take 4.3 for so many bfloat16, and sixteen 4.4. For twice as many, it is 5.6 and 4.8.
EIGHT_COLUMNS = 65536
# By item size, the most columns that a block of LARGE bins. It takes 8.4 for 50,000 bfloat16, where
# streaming takes 9.1; for 65,536 it takes 9.0, and streaming 8.2.
_MOST_BINNED = {2: 57344, 4: 81920}
# The sampler takes 22.6 to bin 64 rows of 129,280 float32, and 20.8 to stream them.
_MOST_BINNED_FOR_DRAWS = {2: 32768, 4: 32768}
_LARGE_COLUMNS = 12288  # 1024 threads take 4.3 for 8192 against 4.0, but 5.3 for 16,384 against 5.8
# The vectors that 512 threads or so hold, with room for a row's ragged ends. This bound is not
# sharp: 256 rows of 32,768 bfloat16 take 10.1, and 9.9 with half of it.
_ONE_BLOCK = 4096 + 64
# Nor is this one: 256 rows of 131,072 bfloat16 take 25.8, and 25.4 with 8.
LEAST_SAMPLE_STRIDE = 32
_RESIDENT_THREADS = 1024  # to a multiprocessor, at the kernels' 64 registers
_MAX_CAPACITY = 8192  # a 16-bit handle must be able to name each of its elements
# For a multiprocessor's blocks together; the rest is L1, for the loads in flight. 256 windows of
# 200,000 float32 take 81.7, and 82.0 with 226 KiB.
_SHARED_BUDGET = 194 << 10
# About a third of L2. 256 rows of 131,072 bfloat16 take 25.7, and 27.8 without it.
PREFETCH_VECTORS = (18 << 20) // VECTOR_BYTES


def _blocks_each(problem: SelectProblem, limits: Limits, cluster: int) -> int:
    """The blocks on the busiest multiprocessor. Large clusters cannot use every multiprocessor."""
    usable = limits.multiprocessors * (1 if cluster <= 2 else 0.92)
    return math.ceil(problem.rows * cluster / usable)


def _by_rows(
    table: tuple[tuple[int, ...], ...], problem: SelectProblem, limits: Limits
) -> tuple[int, ...]:
    """The table's first entry for this many rows whose cluster the GPU can run."""
    rows = problem.rows * H100.multiprocessors / limits.multiprocessors  # that load an H100 as much
    return next(entry[1:] for entry in table if rows <= entry[0] and entry[1] <= limits.max_cluster)


def short_tuning(problem: SelectProblem, vectors: int) -> Tuning:
    threads = max(least_threads(problem), round_up(divide_up(problem.vectors, vectors), 32))
    return Tuning("short_rows", threads, vectors)


def in_registers(problem: SelectProblem, limits: Limits) -> Iterator[Tuning]:
    """A tuning for rows in registers, if that is faster than streaming them."""
    each, blocks = problem.vectors, _blocks_each(problem, limits, 1)
    # Streaming pays once a threshold drops most vectors, and sooner where rows overlap its steps.
    most = 2560 if streams_in_quarters(problem, limits) else _ONE_BLOCK
    if each > max(most, min(3 * problem.need, 6144)):
        return
    # More vectors to a thread mean fewer instructions in all, but longer for each row.
    room = _RESIDENT_THREADS // blocks // 32 * 32  # threads, if all blocks are to run at once
    vectors = next((v for v, top in _SHORT_VECTORS if each <= min(v * top + 64, v * room)), 8)
    while vectors > 1 and each <= 16 * vectors:  # half of a warp would idle
        vectors //= 2
    yield short_tuning(problem, 4 if problem.extended else vectors)


def binned_tuning(problem: SelectProblem, cluster: int, binning: Binning) -> Tuning:
    each = share(problem, cluster)
    return Tuning("binned_rows", binning.threads, 1, cluster, binning=binning, binned=each)


def binned_cluster(problem: SelectProblem, limits: Limits) -> int:
    (cluster,) = _by_rows(_BINNED_CLUSTERS, problem, limits)
    if problem.columns <= SOLO_COLUMNS * (1.25 if cluster > 2 else 1.5):
        return 1
    return min(cluster, 8) if problem.columns <= EIGHT_COLUMNS else cluster


def most_binned(problem: SelectProblem, group: int, table: dict[int, int]) -> int:
    """The columns of a block, by item size, beyond which streaming is faster.

    Where scores drift, one block of a group that streams has all of the candidates. Sixteen blocks
    take 14.0 to stream a million such bfloat16 and 10.7 to bin them, against 9.1 and 10.1 if they
    are shuffled. So large groups bin all that they can.
    """
    return max(table.values()) if group > 4 else table[ITEM_SIZES[problem.dtype]]


def in_bins(problem: SelectProblem, limits: Limits, cluster: int) -> Iterator[Tuning]:
    """A tuning that bins every row, if the GPU has the room to run its blocks side by side."""
    columns = share(problem, cluster) * VECTOR_BYTES // ITEM_SIZES[problem.dtype]
    blocks = _blocks_each(problem, limits, 1)
    # SMALL takes 3.3 for 4096 float32 against 3.5, but 3.3 for as many bfloat16 against 2.9.
    few = problem.dtype != "bfloat16" and columns <= (4096 if blocks == 1 else 6144) + 64
    if (blocks > 2 or (few and cluster == 1)) and least_threads(problem) <= SMALL.threads:
        binning = SMALL
    elif blocks == 1 and columns > _LARGE_COLUMNS and not problem.windowed:
        binning = LARGE
    else:
        binning = ROOMY if cluster > 1 else paired(problem.dtype)
    tuning, together = binned_tuning(problem, cluster, binning), min(blocks, binning.resident)
    room = limits.shared_bytes // together - 1024 * (together > 1)  # CUDA takes that for each block
    table = _MOST_BINNED if problem.epilogue == SLOTS else _MOST_BINNED_FOR_DRAWS
    is_faster = columns <= most_binned(problem, cluster, table)
    if is_faster and build(problem, tuning).shared_bytes <= room:
        yield tuning


def streams_in_quarters(problem: SelectProblem, limits: Limits) -> bool:
    """Whether blocks of 256 threads, four to a multiprocessor, have the rows and the room."""
    return problem.rows > 2 * limits.multiprocessors and problem.need <= 512


def _sample_stride(problem: SelectProblem) -> int:
    return min(max(LEAST_SAMPLE_STRIDE, problem.vectors // 1024), 128)


def _hits(problem: SelectProblem, threads: int) -> int:
    """How many vectors pass the threshold of topk/estimate.cuh: the mean, plus three deviations."""
    stride = max(_sample_stride(problem), problem.vectors / (MAX_SAMPLES * threads))
    return int(stride * above_mean(above_mean(problem.need / stride, 4) + 3, 3))


def budget(tuning: Tuning, limits: Limits) -> int:
    """A block's part of the shared memory."""
    blocks = tuning.binning.resident if tuning.binning.bits else _RESIDENT_THREADS / tuning.threads
    return min(limits.shared_bytes, int(_SHARED_BUDGET / blocks))


def with_capacity(problem: SelectProblem, limits: Limits, tuning: Tuning) -> Tuning:
    """Room for all that should pass the threshold, as far as a block's shared memory goes."""
    threads = tuning.threads
    least = round_up(problem.need + threads * tuning.vectors, 4)
    tight = tuning._replace(capacity=least)
    room = least + (budget(tuning, limits) - build(problem, tight).shared_bytes) // CANDIDATE_BYTES
    wanted = max(_hits(problem, threads), least + threads)
    return tight._replace(capacity=max(least, min(wanted, room, _MAX_CAPACITY) // 4 * 4))


def long_tuning(
    problem: SelectProblem, limits: Limits, cluster: int, threads: int, vectors: int
) -> Tuning:
    resident = limits.multiprocessors * max(1, _RESIDENT_THREADS // threads)
    at_once = min(resident, problem.rows * cluster)
    lookahead = min(share(problem, cluster), PREFETCH_VECTORS // at_once)
    shape = threads, vectors, cluster, lookahead, 0, _sample_stride(problem), resident
    return with_capacity(problem, limits, Tuning("long_rows", *shape))


def streamed(problem: SelectProblem, limits: Limits) -> Iterator[Tuning]:
    """Tunings for streamed rows, from the fastest to the one that needs least shared memory."""
    cluster, threads = _by_rows(_LONG_SHAPES, problem, limits)
    if threads == 256 and problem.need > 2048:
        cluster, threads = cluster // 2, 512
    if _hits(problem, threads) > 5600:  # more than two blocks have room for
        while _blocks_each(problem, limits, cluster) > 1 and cluster > 1:
            cluster //= 2
        threads = 1024
    elif streams_in_quarters(problem, limits) and problem.vectors <= 8192:
        threads = 256
    for shape in ((cluster, threads, 2), (1, threads, 2), (1, 512, 2), (1, 256, 1)):
        if shape[1] >= least_threads(problem) // (3 - shape[2]):
            yield long_tuning(problem, limits, *shape)
