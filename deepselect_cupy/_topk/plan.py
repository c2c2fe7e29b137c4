"""What a selection's launch consists of, and the layout of its shared memory."""

from typing import NamedTuple

from .._core.sizes import divide_up, round_up
from .._runtime import params
from .._runtime.launch import VECTOR_BYTES

MAX_K = params.constant("topk/params.cuh", "kMaxK")
MAX_LIST = 16384  # slots: four vectors for each of a block's threads
CANDIDATE_BYTES = VECTOR_BYTES + 4  # and its place in the row
ITEM_SIZES = {"bfloat16": 2, "float16": 2, "float32": 4}
HEADER_BYTES = 2048  # Header in common/block.cuh, and what topk/long_rows.cuh saves behind it
MAX_SAMPLES = params.constant("topk/estimate.cuh", "kMaxSamples")
SAMPLE_RUN = params.constant("topk/estimate.cuh", "kSampleRun")
OUTLIER_UNIT = params.constant("topk/params.cuh", "kOutlierUnit")
SORT_ITEMS = 8
HISTOGRAM_BYTES = 2 << params.constant("common/bins.cuh", "kBits")  # of a ScoreHistogram
_ROUND_BYTES = 512  # 256 16-bit counts
_LIST_BYTES = 4 * params.constant("topk/cluster.cuh", "kListWords")
_BLOCKS_AT_ONCE = params.constant("topk/cluster.cuh", "kBlocksAtOnce")


class Epilogue(NamedTuple):
    """What becomes of the winners: a kernel's source, and the shared memory that it needs."""

    source: str
    header_bytes: int = 0  # its own throughout, behind the selection's header
    shared_bytes: int = 0  # behind that, for rows that it declines to have selected


SLOTS = Epilogue("topk/select_rows.cu")
LISTS = Epilogue("topk/list_rows.cu")  # its rows come in no order, and so are always sorted somehow
MERGES = Epilogue("topk/merge_rows.cu")  # likewise


class SelectProblem(NamedTuple):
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
    plain: bool = False  # see kPlain in topk/params.cuh
    counted: bool = False  # the scorer has kept each row's histogram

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


class Divisor(NamedTuple):
    """`Divisor` of topk/params.cuh."""

    value: int
    inverse: int


def divisor(value: int) -> Divisor:
    return Divisor(value, divide_up(2**31, value))


class Ragged(NamedTuple):
    """`Ragged` of topk/params.cuh: how a cluster shares out rows whose lengths only it knows."""

    rows: int = 1
    group: Divisor = divisor(1)
    solo_columns: int = 0
    eight_columns: int = 0
    borrowing_columns: int = 2**31


class Helping(NamedTuple):
    """`Helping` of topk/params.cuh: how two launches divide a ragged batch."""

    outlier_weight: int = 2**32 - 1
    most_outliers: int = 0


class Binning(NamedTuple):
    """The constants of a kernel that counts a wide histogram."""

    threads: int = 0
    bits: int = 0  # of a bin's number
    resident: int = 1  # blocks on a multiprocessor at once, which limits their registers


SMALL = Binning(256, 11, 4)  # for many rows
ROOMY = Binning(512, 13, 1)  # in clusters: it has the registers to stream four vectors to a thread
LARGE = Binning(1024, 13, 1)  # for a block with many columns
COUNTED = Binning(512, 12, 2)  # a block fits beside the scorer's


def paired(dtype: str) -> Binning:
    """Two blocks to a multiprocessor. 13 bits spare bfloat16 the ranking of finalists."""
    return Binning(512, 13 if dtype == "bfloat16" else 12, 2)


class Tuning(NamedTuple):
    """The planner's choices. Any that `build` accepts gives the same results."""

    method: str  # a header in cuda_src/topk
    threads: int
    vectors: int  # that a thread holds at once
    cluster: int = 1  # blocks
    lookahead: int = 0  # vectors to prefetch
    capacity: int = 0  # vectors in the candidate buffer
    sample_stride: int = 0
    resident: int = 1  # blocks that the GPU holds at once
    binning: Binning = Binning()
    binned: int = 0  # vectors whose bins a block can hold
    ragged: Ragged = Ragged()
    helping: Helping = Helping()
    helps: bool = False  # it is the launch for another one's outliers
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
    plain: bool = False
    helps: bool = False
    binning: Binning = Binning()

    @property
    def sort_items(self) -> int:
        """The most items that a thread sorts. The kernel for little memory has few threads."""
        streams = self.method in ("long_rows", "ragged_rows")
        return SORT_ITEMS * (2 if streams and self.vectors == 1 else 1)

    @property
    def gains_from_plain(self) -> bool:
        """Whether kPlain pays. It saves 0.15 microseconds, which only brief ones feel."""
        return bool(self.binning.bits and not self.by_rank and not self.extended)

    def constants(self) -> dict[str, int | str]:
        constants = {name: getattr(self, name) for name in self._fields[1:-1]}
        constants |= zip(("fixed_threads", "bin_bits", "resident"), self.binning, strict=True)
        constants["counted"] = constants["shares_multiprocessor"] = self.method == "counted_rows"
        return constants | {"sort_items": self.sort_items, "header_bytes": HEADER_BYTES}


class Geometry(NamedTuple):
    """`Geometry` of topk/params.cuh."""

    cluster: Divisor = divisor(1)
    ragged: Ragged = Ragged()
    helping: Helping = Helping()
    binned: int = 0
    capacity: int = 0
    wave: int = 0
    lookahead: int = 0
    sample_stride: int = 0
    sample_stretch: int = 0
    histograms_at: int = 0
    lists_at: int = 0
    winners_at: int = 0
    bins_at: int = 0
    candidates_at: int = 0
    items_at: int = 0
    counters_at: int = 0
    params_at: int = 0


class SelectPlan(NamedTuple):
    kernel: SelectKernel
    threads: int
    shared_bytes: int
    geometry: Geometry
    helper: "SelectPlan | None" = None  # of a second launch, for the outliers of a ragged batch

    def alone(self) -> "SelectPlan":
        """The same plan without its launch for outliers."""
        return self._replace(geometry=self.geometry._replace(helping=Helping()), helper=None)


def share(problem: SelectProblem, cluster: int) -> int:
    """The most vectors that one block gets, as `BlockGroup` in topk/cluster.cuh deals them."""
    return problem.vectors if cluster == 1 else round_up(divide_up(problem.vectors, cluster), 8)


def binned_bytes(problem: SelectProblem, binning: Binning, vectors: int) -> int:
    """A wide histogram, and the bins of so many vectors."""
    elements = round_up(vectors * VECTOR_BYTES // ITEM_SIZES[problem.dtype], 8)
    return (4 << binning.bits) + 2 * elements if binning.bits else 0


def _is_safe(problem: SelectProblem, tuning: Tuning, kernel: SelectKernel) -> bool:
    """Whether all that the kernels' safety rests on holds."""
    threads, cluster, ragged = tuning.threads, tuning.cluster, tuning.ragged
    tile, per_vector = threads * tuning.vectors, VECTOR_BYTES // ITEM_SIZES[problem.dtype]
    has_room = {
        "short_rows": cluster == 1 and problem.vectors <= tile,
        "binned_rows": share(problem, cluster) <= tuning.binned,
    }.get(tuning.method, problem.need + tile <= tuning.capacity)
    most_solo = min(ragged.borrowing_columns, max(0, tuning.binned - 1) * per_vector)
    return (
        has_room
        and max(tile, tuning.capacity) * per_vector <= 1 << 16  # their handles have 16 bits
        and (not problem.sorts or problem.need <= threads * kernel.sort_items)
        and threads in range(32, 1025, 32)
        and tuning.binning.threads in (0, threads)
        and ragged.rows * ragged.group.value <= cluster
        and ragged.solo_columns <= most_solo
        and (ragged.group.value >= 8 or not ragged.eight_columns)
        and (cluster > 1 or not tuning.helps)
        and (problem.counted or tuning.method != "counted_rows")
    )


def build(problem: SelectProblem, tuning: Tuning) -> SelectPlan:
    """Lays out shared memory for a tuning."""
    method, threads, vectors, cluster = tuning[:4]
    need, clustered, epilogue = problem.need, cluster > 1, problem.epilogue
    kernel = SelectKernel(
        epilogue.source, method, problem.dtype, vectors, clustered, problem.by_rank,
        problem.nan_last, problem.extended, problem.blocks, helps=tuning.helps,
        binning=tuning.binning,
    )  # fmt: skip
    kernel = kernel._replace(plain=problem.plain and kernel.gains_from_plain)
    if not _is_safe(problem, tuning, kernel):
        raise AssertionError(f"{tuning} cannot serve {problem}")

    bins, per_vector = tuning.binning.bits > 0, VECTOR_BYTES // ITEM_SIZES[problem.dtype]
    code_bytes = threads * vectors * per_vector // 4 * (method == "short_rows")
    held_bytes = max(code_bytes, tuning.capacity * CANDIDATE_BYTES)
    params_at = HEADER_BYTES + epilogue.header_bytes
    histograms_at = params_at + bins * round_up(params.of(epilogue.source).size, VECTOR_BYTES)
    lists_at = histograms_at + clustered * 2 * round_up(cluster, _BLOCKS_AT_ONCE) * _ROUND_BYTES
    winners_at = lists_at + (clustered and (bins or problem.dtype == "float32")) * 2 * _LIST_BYTES
    # A row has either candidates or bins. Handles have 16 bits with the first, and else 32.
    candidates_at = round_up(winners_at + 2 * need, 128)
    bins_at = round_up(winners_at + 4 * need, 128) if bins else candidates_at
    bins_end = bins_at + binned_bytes(problem, tuning.binning, tuning.binned)
    end = round_up(max(candidates_at + held_bytes, bins_end), VECTOR_BYTES)
    # The sort reuses that memory, unless other blocks send items while it is in use.
    items_at = end if clustered else bins_at
    counters_at, sort_end = sort_layout(items_at, need, threads)
    end = max(end, sort_end * problem.sorts, histograms_at + epilogue.shared_bytes)

    geometry = Geometry(
        cluster=divisor(cluster),
        ragged=tuning.ragged,
        helping=tuning.helping,
        binned=tuning.binned,
        capacity=tuning.capacity,
        wave=max(1, tuning.resident // cluster) * tuning.ragged.rows,
        lookahead=tuning.lookahead,
        sample_stride=tuning.sample_stride,
        sample_stretch=(2**32 - 1) // (threads // SAMPLE_RUN),
        histograms_at=histograms_at,
        lists_at=lists_at,
        winners_at=winners_at,
        bins_at=bins_at,
        candidates_at=candidates_at,
        items_at=items_at,
        counters_at=counters_at,
        params_at=params_at,
    )
    return SelectPlan(
        kernel, threads, end, geometry, tuning.helper and build(problem, tuning.helper)
    )


def sort_layout(items_at: int, count: int, threads: int) -> tuple[int, int]:
    """Where the counters of a sort of `count` items start, and where they end."""
    counters_at = items_at + round_up(8 * count, VECTOR_BYTES)
    buckets = (divide_up(count, threads) | 1) * threads
    return counters_at, counters_at + max(4 * buckets, (threads // 32 + 1) * _ROUND_BYTES)


def sort_threads(count: int) -> int:
    """Enough to sort with, in any kernel."""
    return round_up(divide_up(count, SORT_ITEMS), 32)


def least_threads(problem: SelectProblem) -> int:
    return sort_threads(problem.need) if problem.sorts else 32
