"""What a launch consists of, and the layout of its shared memory."""

from dataclasses import dataclass
from typing import NamedTuple

MAX_K = 4096
VECTOR_BYTES = 16
CANDIDATE_BYTES = VECTOR_BYTES + 4  # and its place in the row
ITEM_SIZES = {"bfloat16": 2, "float16": 2, "float32": 4}
HEADER_BYTES = 2048  # Header in block.cuh, and what long_rows.cu saves behind it
MAX_SAMPLES = 4  # to a thread: kMaxSamples in sample.cuh
_HISTOGRAM_BYTES = 512  # 256 16-bit counts
_FINALISTS_BYTES = 2 * 4 * 512  # two lists of kMaxFinalists in cluster.cuh
_SORT_ITEMS = 8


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

    @property
    def need(self) -> int:
        return max(1, min(self.k, self.columns))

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

    @property
    def sort_items(self) -> int:
        """To a thread, at most. The kernel for small shared memory has fewer threads."""
        return _SORT_ITEMS * (2 if (self.family, self.vectors) == ("long_rows", 1) else 1)


class Geometry(NamedTuple):
    """The plan's part of `Params`, in order."""

    cluster: int
    capacity: int
    wave: int
    lookahead: int
    sample_stride: int
    inbox_at: int
    picked_at: int
    candidates_at: int
    items_at: int
    counters_at: int


class ScoreKernel(NamedTuple):
    """One specialisation of an indexer's scorer."""

    family: str
    operand_bytes: int
    heads: int = 0  # 0 for any
    groups: int = 0  # of queries in a block
    clustered: bool = False


@dataclass(frozen=True, eq=False)  # compared by identity, which makes it a cheap cache key
class Launch:
    kernel: Kernel | ScoreKernel
    blocks: int
    threads: int
    shared_bytes: int
    cluster: int


@dataclass(frozen=True, eq=False)
class Plan(Launch):
    """The launch of a selection."""

    kernel: Kernel
    geometry: Geometry


def divide_up(a: int, b: int) -> int:
    return -(-a // b)


def round_up(a: int, b: int) -> int:
    return divide_up(a, b) * b


def share(problem: Problem, cluster: int) -> int:
    """The most vectors that one block gets, as `Row` in row.cuh deals them."""
    return problem.vectors if cluster == 1 else round_up(divide_up(problem.vectors, cluster), 8)


def build(problem: Problem, tuning: Tuning) -> Plan:
    """Lays out shared memory for a tuning, and checks what the kernels' safety rests on."""
    family, threads, vectors, cluster, lookahead, capacity, sample_stride, resident = tuning
    need, clustered, tile = problem.need, cluster > 1, threads * vectors
    kernel = Kernel(family, problem.dtype, vectors, clustered, problem.by_rank, problem.nan_last)
    if family == "short_rows":
        held, least = tile, share(problem, cluster)
        held_bytes = tile * VECTOR_BYTES if vectors > 2 else 0  # to transpose through
    else:
        held, least = capacity, need + tile
        held_bytes = round_up(capacity * CANDIDATE_BYTES, VECTOR_BYTES)
    handles = held * VECTOR_BYTES // ITEM_SIZES[problem.dtype]
    sortable = not problem.by_rank or need <= threads * kernel.sort_items
    if not (held >= least and handles <= 1 << 16 and sortable and threads in range(32, 1025, 32)):
        raise AssertionError(f"{tuning} cannot serve {problem}")

    inbox_at = picked_at = HEADER_BYTES
    if clustered:
        picked_at += 2 * round_up(cluster, 8) * _HISTOGRAM_BYTES + _FINALISTS_BYTES
    candidates_at = round_up(picked_at + 2 * need, 128)
    end = candidates_at + held_bytes
    # The sort reuses the candidates' memory, unless other blocks send items while it is in use.
    items_at = end if clustered else candidates_at
    counters_at = items_at + round_up(8 * need, VECTOR_BYTES)
    if problem.by_rank:
        buckets = (divide_up(need, threads) | 1) * threads
        end = max(end, counters_at + max(4 * buckets, (threads // 32 + 1) * _HISTOGRAM_BYTES))

    offsets = inbox_at, picked_at, candidates_at, items_at, counters_at
    wave = max(1, resident // cluster)
    geometry = Geometry(cluster, capacity, wave, lookahead, sample_stride, *offsets)
    return Plan(kernel, problem.rows * cluster, threads, end, cluster, geometry)


def least_threads(problem: Problem) -> int:
    """Enough to sort with, in any kernel."""
    return round_up(divide_up(problem.need, _SORT_ITEMS), 32) if problem.by_rank else 32
