"""The planner: a problem and a GPU's limits in, a kernel and its launch out. It is pure."""

import functools
from typing import NamedTuple

MAX_K = 4096
VECTOR_BYTES = 16
HEADER_BYTES = 1536  # Header in block.cuh
_HISTOGRAM_BYTES = 512  # 256 16-bit counts
_SORT_ITEMS = 8  # to a thread: kSortItems in sort.cuh
ITEM_SIZES = {"bfloat16": 2, "float16": 2, "float32": 4}


class Limits(NamedTuple):
    """What the planner needs to know of a GPU."""

    capability: int  # 90 for sm_90
    multiprocessors: int
    shared_bytes: int  # the most that one block may have
    max_cluster: int  # 1 without clusters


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
        return max(1, _divide_up(self.columns * size + (0 if self.aligned else VECTOR_BYTES - size), VECTOR_BYTES))


class Tuning(NamedTuple):
    """The planner's choices. Any that `build` accepts gives the same results."""

    family: str  # a file in cuda_src
    threads: int
    vectors: int  # that a thread holds at once
    cluster: int = 1  # blocks to a row
    lookahead: int = 0  # vectors to prefetch
    capacity: int = 0  # vectors in the candidate buffer
    sample_stride: int = 0
    early_blocks: int = 1 << 30
    x0: int = 0
    flags: tuple[str, ...] = ()
    overlap: bool = True


class Kernel(NamedTuple):
    """One specialisation, compiled on its own."""

    family: str
    dtype: str
    vectors: int
    clustered: bool
    by_rank: bool
    nan_last: bool
    flags: tuple[str, ...] = ()


class Geometry(NamedTuple):
    """The plan's part of `Params`, in order."""

    cluster: int
    capacity: int
    early_blocks: int
    lookahead: int
    sample_stride: int
    inbox_at: int
    picked_at: int
    candidates_at: int
    items_at: int
    counters_at: int
    x0: int


class Plan(NamedTuple):
    kernel: Kernel
    blocks: int
    threads: int
    shared_bytes: int
    geometry: Geometry
    overlap: bool


def _divide_up(a: int, b: int) -> int:
    return -(-a // b)


def _round_up(a: int, b: int) -> int:
    return _divide_up(a, b) * b


def share(problem: Problem, cluster: int) -> int:
    """The most vectors that one block gets, as `Row::locate` deals them."""
    return problem.vectors if cluster == 1 else _round_up(_divide_up(problem.vectors, cluster), 8)


def build(problem: Problem, tuning: Tuning) -> Plan:
    """Lays out shared memory for a tuning, and checks what the kernels' safety rests on."""
    need, clustered = problem.need, tuning.cluster > 1
    tile = tuning.threads * tuning.vectors
    if tuning.family == "short_rows":
        held = tile
        fits = tile >= share(problem, tuning.cluster)
    else:
        held = tuning.capacity
        fits = tuning.capacity >= need + tile
    handles_fit = held * VECTOR_BYTES // ITEM_SIZES[problem.dtype] <= 1 << 16
    sort_fits = not problem.by_rank or need <= tuning.threads * _SORT_ITEMS
    if not (fits and handles_fit and sort_fits and tuning.threads in range(32, 1025, 32)):
        raise AssertionError(f"{tuning} cannot serve {problem}")

    inbox_at = HEADER_BYTES
    picked_at = inbox_at + clustered * 2 * _round_up(tuning.cluster, 8) * _HISTOGRAM_BYTES
    candidates_at = _round_up(picked_at + 2 * need, 128)
    end = candidates_at + _round_up(tuning.capacity * (VECTOR_BYTES + 4), VECTOR_BYTES)
    if tuning.family == "short_rows" and tuning.vectors > 2:
        end += tile * 16
    # The sort reuses the candidates' memory, unless other blocks send items while it is in use.
    items_at = end if clustered else candidates_at
    counters_at = items_at + _round_up(8 * need, VECTOR_BYTES)
    if problem.by_rank:
        buckets = (_divide_up(need, tuning.threads) | 1) * tuning.threads
        end = max(end, counters_at + max(4 * buckets, (tuning.threads // 32 + 1) * _HISTOGRAM_BYTES))

    kernel = Kernel(tuning.family, problem.dtype, tuning.vectors, clustered, problem.by_rank, problem.nan_last, tuning.flags)
    geometry = Geometry(
        tuning.cluster, tuning.capacity, tuning.early_blocks, tuning.lookahead, tuning.sample_stride,
        inbox_at, picked_at, candidates_at, items_at, counters_at, tuning.x0,
    )  # fmt: skip
    return Plan(kernel, problem.rows * tuning.cluster, tuning.threads, end, geometry, tuning.overlap)


def tune(problem: Problem, limits: Limits) -> Tuning:
    need = problem.need
    least = _round_up(_divide_up(need, _SORT_ITEMS), 32) if problem.by_rank else 32
    cluster = max(1, min(limits.max_cluster, limits.multiprocessors // problem.rows, problem.vectors // 1024))
    each = share(problem, cluster)
    if each <= 4096:
        vectors = 8 if each > 2048 else 4 if each > 1024 else 2
        threads = max(least, _round_up(_divide_up(each, vectors), 32))
        return Tuning("short_rows", threads, vectors, cluster, each)
    for vectors, cluster in ((4, cluster), (4, 1), (1, 1)):
        tuning = Tuning("long_rows", 512, vectors, cluster, 0, min(8192, need + max(512 * vectors, need * (vectors > 1))), 32)
        if build(problem, tuning).shared_bytes <= limits.shared_bytes:
            return tuning
    raise AssertionError


@functools.lru_cache(maxsize=4096)
def plan(problem: Problem, limits: Limits) -> Plan:
    if problem.need > MAX_K:
        raise ValueError(f"topk is {problem.k}; on a GPU it must be at most {MAX_K}")
    return build(problem, tune(problem, limits))
