"""What a launch consists of, and the layout of its shared memory."""

from dataclasses import dataclass
from typing import NamedTuple

MAX_K = 4096
MAX_LIST = 16384  # slots: four vectors for each of a block's threads
VECTOR_BYTES = 16
PAGE_KEYS = 64
METRICS = ("ip", "cosine", "l2")
CANDIDATE_BYTES = VECTOR_BYTES + 4  # and its place in the row
ITEM_SIZES = {"bfloat16": 2, "float16": 2, "float32": 4}
# The size of `Params` in each kind of kernel, as it checks when it compiles.
PARAMS_BYTES = {"select": 304, "draw": 592, "general": 400, "scoring": 896}
HEADER_BYTES = 2048  # Header in common/block.cuh, and what topk/long_rows.cu saves behind it
MAX_SAMPLES = 4  # to a thread: kMaxSamples in topk/estimate.cuh
_HISTOGRAM_BYTES = 512  # 256 16-bit counts
_FINALISTS_BYTES = 2 * 4 * 512  # two lists of kMaxFinalists in topk/cluster.cuh
SORT_ITEMS = 8
_MASS_BYTES, _ANSWER_BYTES = 2 * 256 * 16 * 4, 256 * 8  # MassMemory in sample/whole_row.cuh


class Limits(NamedTuple):
    """What the planner needs to know of a GPU."""

    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block may have
    max_cluster: int  # 1 without clusters


H100 = Limits(90, 132, 232448, 16)


class Problem(NamedTuple):
    dtype: str
    rows: int
    columns: int
    k: int
    by_rank: bool = False
    nan_last: bool = False
    aligned: bool = True  # every row starts on a vector boundary
    listed: bool = (
        False  # the rows are the lists of a threshold epilogue, which are always sorted somehow
    )
    draws: bool = False  # the output is one token a row
    draws_beyond: bool = False  # some row may draw from more than k

    @property
    def need(self) -> int:
        return max(1, min(self.k, self.columns))

    @property
    def sorts(self) -> bool:
        return self.by_rank or self.listed

    @property
    def vectors(self) -> int:
        """The most that a row can touch."""
        size = ITEM_SIZES[self.dtype]
        return max(
            1,
            divide_up(
                self.columns * size + (0 if self.aligned else VECTOR_BYTES - size), VECTOR_BYTES
            ),
        )


class Tuning(NamedTuple):
    """The planner's choices. Any that `build` accepts gives the same results."""

    family: str  # a file in cuda_src
    threads: int
    vectors: int  # that a thread holds at once
    cluster: int = 1  # blocks to a row
    lookahead: int = 0  # vectors to prefetch
    capacity: int = 0  # vectors in the candidate buffer
    sample_stride: int = 0
    resident: int = 1  # blocks that the GPU holds at once


class Kernel(NamedTuple):
    """One specialisation, compiled on its own."""

    family: str
    dtype: str
    vectors: int
    clustered: bool
    by_rank: bool
    nan_last: bool
    draws: bool = False

    @property
    def sort_items(self) -> int:
        """To a thread, at most. The kernel for small shared memory has fewer threads."""
        return SORT_ITEMS * (2 if (self.family, self.vectors) == ("long_rows", 1) else 1)


class Geometry(NamedTuple):
    """The plan's part of `Params`, in order."""

    cluster: int = 1
    capacity: int = 0
    wave: int = 0
    lookahead: int = 0
    sample_stride: int = 0
    histograms_at: int = 0
    winners_at: int = 0
    candidates_at: int = 0
    items_at: int = 0
    counters_at: int = 0


class GeneralKernel(NamedTuple):
    """One specialisation of the general path."""

    family: str
    element_bytes: int
    listed: bool


class ScoreKernel(NamedTuple):
    """One specialisation of a scorer."""

    family: str
    operand: str
    thresholded: bool = False
    queries: int = 1  # in a block
    heads: int = 0  # 0 for any
    metric: str = ""


AnyKernel = Kernel | GeneralKernel | ScoreKernel


@dataclass(frozen=True, eq=False)  # compared by identity, which makes it a cheap cache key
class Launch:
    kernel: AnyKernel
    blocks: int
    threads: int
    shared_bytes: int

    @property
    def cluster(self) -> int:
        return 1


@dataclass(frozen=True, eq=False)
class Plan(Launch):
    """The launch of a selection."""

    kernel: Kernel
    geometry: Geometry

    @property
    def cluster(self) -> int:
        return self.geometry.cluster


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return divide_up(a, b) * b


def share(problem: Problem, cluster: int) -> int:
    """The most vectors that one block gets, as `Row` in topk/row.cuh deals them."""
    return problem.vectors if cluster == 1 else round_up(divide_up(problem.vectors, cluster), 8)


def build(problem: Problem, tuning: Tuning) -> Plan:
    """Lays out shared memory for a tuning, and checks what the kernels' safety rests on."""
    family, threads, vectors, cluster, lookahead, capacity, sample_stride, resident = tuning
    need, clustered, tile = problem.need, cluster > 1, threads * vectors
    kernel = Kernel(
        family, problem.dtype, vectors, clustered, problem.by_rank, problem.nan_last, problem.draws
    )
    if family != "long_rows":
        held, least = tile, share(problem, cluster)
        held_bytes = tile * VECTOR_BYTES if vectors > 2 else 0  # to transpose through
    else:
        held, least = capacity, need + tile
        held_bytes = round_up(capacity * CANDIDATE_BYTES, VECTOR_BYTES)
    handles = held * VECTOR_BYTES // ITEM_SIZES[problem.dtype]
    sortable = not problem.sorts or need <= threads * kernel.sort_items
    if not (held >= least and handles <= 1 << 16 and sortable and threads in range(32, 1025, 32)):
        raise AssertionError(f"{tuning} cannot serve {problem}")

    histograms_at = winners_at = HEADER_BYTES
    if clustered:
        winners_at += 2 * round_up(cluster, 8) * _HISTOGRAM_BYTES + _FINALISTS_BYTES
    candidates_at = round_up(winners_at + 2 * need, 128)
    end = candidates_at + held_bytes
    # The sort reuses the candidates' memory, unless other blocks send items while it is in use.
    items_at = end if clustered else candidates_at
    counters_at, sort_end = sort_layout(items_at, need, threads)
    mass_end = counters_at + _MASS_BYTES + cluster * _ANSWER_BYTES
    end = max(end, sort_end * problem.sorts, mass_end * problem.draws_beyond)

    offsets = histograms_at, winners_at, candidates_at, items_at, counters_at
    wave = max(1, resident // cluster)
    geometry = Geometry(cluster, capacity, wave, lookahead, sample_stride, *offsets)
    return Plan(kernel, problem.rows * cluster, threads, end, geometry)


def sort_layout(items_at: int, count: int, threads: int) -> tuple[int, int]:
    """Where the counters of a sort of `count` items start, and where they end."""
    counters_at = items_at + round_up(8 * count, VECTOR_BYTES)
    buckets = (divide_up(count, threads) | 1) * threads
    return counters_at, counters_at + max(4 * buckets, (threads // 32 + 1) * _HISTOGRAM_BYTES)


def sort_threads(count: int) -> int:
    """Enough to sort with, in any kernel."""
    return round_up(divide_up(count, SORT_ITEMS), 32)


def least_threads(problem: Problem) -> int:
    return sort_threads(problem.need) if problem.sorts else 32
