"""What a selection's launch consists of, and the layout of its shared memory."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .._core.sizes import divide_up, round_up
from .._runtime.launch import VECTOR_BYTES

MAX_K = 4096
MAX_LIST = 16384  # slots: four vectors for each of a block's threads
CANDIDATE_BYTES = VECTOR_BYTES + 4  # and its place in the row
ITEM_SIZES = {"bfloat16": 2, "float16": 2, "float32": 4}
HEADER_BYTES = 2048  # Header in common/block.cuh, and what topk/long_rows.cuh saves behind it
MAX_SAMPLES = 4  # to a thread: kMaxSamples in topk/estimate.cuh
SAMPLE_RUN = 4  # kSampleRun there
RAGGED_VECTORS = 8  # kRaggedVectors in topk/ragged_rows.cuh
OUTLIER_UNIT = 4096  # kOutlierUnit in topk/params.cuh
SORT_ITEMS = 8
_HISTOGRAM_BYTES = 512  # 256 16-bit counts
_FINALISTS_BYTES = 4 * 512  # a list of kMaxFinalists in topk/cluster.cuh
_VECTORS = {"short_rows": (1, 2, 4, 8), "long_rows": (1, 2)}  # to a thread, for each method


class Epilogue(NamedTuple):
    """What becomes of the winners: a kernel's source, and the shared memory that it needs."""

    source: str
    header_bytes: int = 0  # its own throughout, behind the selection's header
    shared_bytes: int = 0  # behind that, for rows that it declines to have selected


SLOTS = Epilogue("topk/select_rows.cu")
LISTS = Epilogue("topk/list_rows.cu")  # its rows come in no order, and so are always sorted somehow
MERGES = Epilogue("topk/merge_rows.cu")  # likewise


class Problem(NamedTuple):
    dtype: str
    rows: int
    columns: int
    k: int
    by_rank: bool = False
    nan_last: bool = False
    aligned: bool = True  # every row starts on a vector boundary
    epilogue: Epilogue = SLOTS
    windowed: bool = False  # a row may be any part of its columns
    extended: bool = False  # NaN is skipped, columns are kept, or blocks are selected
    blocks: bool = False  # the last of those

    @property
    def need(self) -> int:
        return max(1, min(self.k, self.columns))

    @property
    def sorts(self) -> bool:
        return self.by_rank or self.epilogue in (LISTS, MERGES)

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


class Ragged(NamedTuple):
    """The part of `Geometry` that is for rows whose lengths only the GPU knows."""

    solo_columns: int = 0
    outlier_weight: int = 2**32 - 1
    most_outliers: int = 0
    takes_outliers: bool = False


class Tuning(NamedTuple):
    """The planner's choices. Any that `build` accepts gives the same results."""

    method: str  # a header in cuda_src/topk
    threads: int
    vectors: int  # that a thread holds at once
    cluster: int = 1  # blocks to a row
    lookahead: int = 0  # vectors to prefetch
    capacity: int = 0  # vectors in the candidate buffer
    sample_stride: int = 0
    resident: int = 1  # blocks that the GPU holds at once
    ragged: Ragged = Ragged()
    helper: "Tuning | None" = None


class SelectKernel(NamedTuple):
    source: str
    method: str
    dtype: str
    vectors: int
    clustered: bool
    by_rank: bool
    nan_last: bool
    extended: bool = False
    blocks: bool = False

    @property
    def sort_items(self) -> int:
        """To a thread, at most. The kernel for small shared memory has fewer threads."""
        return SORT_ITEMS * (2 if self.method != "short_rows" and self.vectors == 1 else 1)

    def constants(self) -> dict[str, int | str]:
        own = {name: getattr(self, name) for name in self._fields[1:]}
        return own | {"sort_items": self.sort_items, "header_bytes": HEADER_BYTES}


def specialisations(
    source: str, by_rank: tuple[bool, ...], nan_last: tuple[bool, ...]
) -> Iterator[SelectKernel]:
    for method, counts in _VECTORS.items():
        for choice in itertools.product(ITEM_SIZES, counts, (False, True), by_rank, nan_last):
            yield SelectKernel(source, method, *choice)


def kernels() -> Iterator[SelectKernel]:
    both = False, True
    yield from specialisations(SLOTS.source, both, both)
    for choice in itertools.product(ITEM_SIZES, (1, 2), both, both, both):
        for options in ((False, False), (True, False), (True, True)):
            yield SelectKernel(SLOTS.source, "ragged_rows", *choice, *options)
    for vectors, by_rank, nan_last in itertools.product((1, 4), both, both):
        yield SelectKernel(LISTS.source, "short_rows", "float32", vectors, False, by_rank, nan_last)
    for dtype, vectors, nan_last in itertools.product(ITEM_SIZES, (1, 4), both):
        yield SelectKernel(MERGES.source, "short_rows", dtype, vectors, False, False, nan_last)


class Geometry(NamedTuple):
    """`Geometry` of topk/params.cuh."""

    cluster: int = 1
    cluster_inverse: int = 0
    ragged: Ragged = Ragged()
    capacity: int = 0
    wave: int = 0
    lookahead: int = 0
    sample_stride: int = 0
    sample_stretch: int = 0
    histograms_at: int = 0
    finalists_at: int = 0
    winners_at: int = 0
    candidates_at: int = 0
    items_at: int = 0
    counters_at: int = 0


class Plan(NamedTuple):
    kernel: SelectKernel
    threads: int
    shared_bytes: int
    geometry: Geometry
    helper: "Plan | None" = None  # of a second launch, for the outliers of a ragged batch

    def alone(self) -> "Plan":
        """Without the helper."""
        ragged = Ragged(self.geometry.ragged.solo_columns)
        return self._replace(geometry=self.geometry._replace(ragged=ragged), helper=None)


def cluster_inverse(cluster: int) -> int:
    return divide_up(2**32, cluster) % 2**32


def share(problem: Problem, cluster: int) -> int:
    """The most vectors that one block gets, as `Team` in topk/cluster.cuh deals them."""
    return problem.vectors if cluster == 1 else round_up(divide_up(problem.vectors, cluster), 8)


def build(problem: Problem, tuning: Tuning) -> Plan:
    """Lays out shared memory for a tuning, and checks what the kernels' safety rests on."""
    method, threads, vectors, cluster = tuning[:4]
    need, clustered, tile, epilogue = problem.need, cluster > 1, threads * vectors, problem.epilogue
    modes = problem.by_rank, problem.nan_last, problem.extended, problem.blocks
    kernel = SelectKernel(epilogue.source, method, problem.dtype, vectors, clustered, *modes)
    per_vector = VECTOR_BYTES // ITEM_SIZES[problem.dtype]
    in_registers = {"short_rows": tile, "ragged_rows": threads * RAGGED_VECTORS}.get(method, 0)
    code_bytes = in_registers * per_vector // 4
    held_bytes = round_up(max(code_bytes, tuning.capacity * CANDIDATE_BYTES), VECTOR_BYTES)
    if not (
        (
            tile >= share(problem, cluster)
            if method == "short_rows"
            else tuning.capacity >= need + tile
        )
        and max(in_registers, tuning.capacity) * per_vector <= 1 << 16  # a handle has 16 bits
        and (not problem.sorts or need <= threads * kernel.sort_items)
        and threads in range(32, 1025, 32)
        and (not clustered or tuning.ragged.solo_columns <= max(0, in_registers - 1) * per_vector)
        and (clustered or not tuning.ragged.takes_outliers)
    ):
        raise AssertionError(f"{tuning} cannot serve {problem}")

    histograms_at = HEADER_BYTES + epilogue.header_bytes
    finalists_at = histograms_at + 2 * cluster * _HISTOGRAM_BYTES * clustered
    lists = 2 * (clustered and problem.dtype == "float32")
    winners_at = finalists_at + lists * _FINALISTS_BYTES
    candidates_at = round_up(winners_at + 2 * need, 128)
    end = candidates_at + held_bytes
    # The sort reuses the candidates' memory, unless other blocks send items while it is in use.
    items_at = end if clustered else candidates_at
    counters_at, sort_end = sort_layout(items_at, need, threads)
    end = max(end, sort_end * problem.sorts, histograms_at + epilogue.shared_bytes)

    geometry = Geometry(
        cluster=cluster,
        cluster_inverse=cluster_inverse(cluster),
        ragged=tuning.ragged,
        capacity=tuning.capacity,
        wave=max(1, tuning.resident // cluster),
        lookahead=tuning.lookahead,
        sample_stride=tuning.sample_stride,
        sample_stretch=(2**32 - 1) // (threads // SAMPLE_RUN),
        histograms_at=histograms_at,
        finalists_at=finalists_at,
        winners_at=winners_at,
        candidates_at=candidates_at,
        items_at=items_at,
        counters_at=counters_at,
    )
    return Plan(kernel, threads, end, geometry, tuning.helper and build(problem, tuning.helper))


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
