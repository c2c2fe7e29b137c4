"""Chooses how a search is done, its kernels and their grids. It is pure."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .._core.sizes import INT32_MAX, above_mean, divide_up, round_up
from .._core.symbols import apply
from .._runtime.launch import VECTOR_BYTES, WGMMA_CAPABILITY, Blocks, Launch, Limits, best_splits
from .._runtime.params import constant
from .._runtime.sources import Kernel, specialised
from .._topk import fusion
from .._topk.plan import HEADER_BYTES, MAX_K, MAX_LIST
from .operands import DTYPES, METRICS, PADDING, Search

GROUP_QUERIES = constant("search/sm90_filter.cu", "kGroupQueries")
TILE_POINTS = constant("search/candidate_buffer.cuh", "kTilePoints")
_WGMMA_SHARED_BYTES = 225 << 10
_HALVES = ("bfloat16", "float16")
# For each number of queries in a block: threads, and blocks on a multiprocessor.
_MMA_BLOCKS = {8: (512, 1), 16: (256, 2), 64: (384, 1), 128: (384, 1)}
_DIRECT_RESIDENT = {1: 3, 4: 3, 16: 2, 64: 2}
_MOST_DIMENSIONS = 1 << 16  # for which the bound holds

# These affect only speed. Times are microseconds on an H100, for float32 vectors of 128 dimensions
# unless a comment says otherwise.
# Direct scores nearly keep up with memory for so many queries. 4 on 2M vectors take 430, and 392
# filtered, but direct scores take as long on any data.
_STREAMED_QUERIES = 4
# The filter's launches pay off from so many multiplications: 16 queries on 128K vectors take 45
# directly, and 65 filtered. They also do from a prepared copy of so many bytes: one query on an
# index of 200,000 takes 48 either way.
_LEAST_PRODUCTS, _LEAST_PREPARED_BYTES = 1 << 29, 100 << 20
_LEAST_EXACT_SCORES = 1 << 22  # 8 queries on 256K float16 vectors take 38 stored, and 43 listed
# From so many queries on, wgmma filters a prepared copy. 64 on 1M take 144, and 159 with mma.sync.
_WGMMA_QUERIES = 33
# mma.sync reads the corpus for each block of queries, and a copy costs this many reads. 1024
# queries on 1M take 1036 with a copy, and 1922 without.
_PREPARING_READS = 2
# Such a copy is made a piece at a time. That search takes 1135 in pieces of 32 MiB.
PREPARED_BYTES, MOST_PIECES = 256 << 20, 512
# The room lets data that the bounds hardly separate stay on the filter. It costs other data
# nothing: 256 queries on 32K vectors of 8192 take 1587, and 1594 with the least room.
_LEAST_CANDIDATES = 8192
# A block shares a query's list for every so many dimensions. 256 queries on 32K vectors of 8192
# take 1551, and 1721 with a block for each query.
_SPLIT_DIMENSIONS = 1024
# From so many queries on, one warp rescores a short list. 4096 on 8192 vectors take 150, and 187
# with whole blocks.
_WARP_QUERIES = 1024
# Picoseconds for a byte, and to list a score on an idle GPU. One query on an index of 1M takes 120,
# and 122 if listing counts as no dearer there than on a busy one.
_READ, _LONELY_LISTED = 0.35, 1200


class SearchPlan(NamedTuple):
    launch: Launch
    splits: int = 1  # blocks that share the points for the same queries


def _kernel(name: str, **settings: int | str) -> Kernel:
    return specialised(f"search/{name}.cu", **settings)


def _direct_bytes(queries: int, threads: int = TILE_POINTS) -> int:
    """`Shared` in search/direct_scores.cu and search/rescore.cu."""
    return HEADER_BYTES + round_up((threads + queries + 8) * 148, 16) + 8 * threads


def _direct_kernel(points: str, metric: str, queries: int, threads: int = TILE_POINTS) -> Kernel:
    return _kernel(
        "rescore" if queries == 1 else "direct_scores", points=points, metric=metric,
        queries=queries, threads=threads, shared_bytes=_direct_bytes(queries, threads),
        resident=_DIRECT_RESIDENT[queries] * TILE_POINTS // threads, header_bytes=HEADER_BYTES,
        dtype="float32", nan_last=False,
    )  # fmt: skip


def _mma_kernel(points: str, prepared: bool, queries: int) -> Kernel:
    threads, resident = _MMA_BLOCKS[queries]
    return _kernel(
        "sm80_filter", points=points, prepared=prepared, queries=queries, threads=threads,
        resident=resident,
    )  # fmt: skip


def _wgmma_kernel(points: str, bounded: bool, thresholded: bool, lists_nan: bool) -> Kernel:
    return _kernel(
        "sm90_filter", points=points, bounded=bounded, thresholded=thresholded, lists_nan=lists_nan,
        shared_bytes=_WGMMA_SHARED_BYTES,
    )  # fmt: skip


def kernels() -> Iterator[Kernel]:
    for dtype in DTYPES:
        yield from (_kernel(name, points=dtype) for name in ("frame", "prepare_points"))
        yield _kernel("prepare_queries", queries=dtype)
    for points, metric in itertools.product(DTYPES, METRICS):
        yield from (_direct_kernel(points, metric, queries) for queries in _DIRECT_RESIDENT)
        yield _direct_kernel(points, metric, 1, 32)
    for queries in _MMA_BLOCKS:
        yield from (_mma_kernel(points, False, queries) for points in DTYPES)
        yield _mma_kernel("float16", True, queries)
    yield _wgmma_kernel("float16", True, True, True)
    for points in _HALVES:
        yield _wgmma_kernel(points, False, False, False)
        yield from (_wgmma_kernel(points, False, True, lists_nan) for lists_nan in (False, True))


def frame(search: Search) -> SearchPlan:
    shared_bytes = 128 + 4 * round_up(search.dimensions, PADDING)
    return SearchPlan(Launch(_kernel("frame", points=search.corpus.dtype), 1, 768, shared_bytes))


def prepare_queries(search: Search) -> SearchPlan:
    kernel = _kernel("prepare_queries", queries=search.queries.dtype)
    return SearchPlan(Launch(kernel, divide_up(search.rows, 4), 128, 0))


def lane_shift(point_bytes: int) -> int:
    """A lane of search/prepare_points.cu holds four vectors."""
    return min(5, max(2, (divide_up(point_bytes, 4 * VECTOR_BYTES) - 1).bit_length()))


def prepare_points(points: str, count: int, point_bytes: int) -> SearchPlan:
    blocks = divide_up(count << lane_shift(point_bytes), 256)
    return SearchPlan(Launch(_kernel("prepare_points", points=points), blocks, 256, 0))


def _split(
    kernel: Kernel, groups: int, count: int, blocks: Blocks, shared_bytes: int, limits: Limits
) -> SearchPlan:
    tiles = divide_up(count, blocks.tile_keys)
    splits = apply(best_splits, groups, tiles, blocks, limits.multiprocessors)
    return SearchPlan(Launch(kernel, groups * splits, blocks.threads, shared_bytes), splits)


def direct_queries(rows: int) -> int:
    return 4 if rows <= 4 else 16 if rows <= 32 else 64


def direct(search: Search, count: int, limits: Limits) -> SearchPlan:
    """The launch that scores `count` points directly."""
    each = direct_queries(search.rows)
    kernel = _direct_kernel(search.corpus.dtype, search.metric, each)
    blocks = Blocks(256, _DIRECT_RESIDENT[each], TILE_POINTS, 0.1, INT32_MAX)
    groups = divide_up(search.rows, each)
    return _split(kernel, groups, count, blocks, _direct_bytes(each), limits)


def rescore(search: Search, expected: int, limits: Limits) -> SearchPlan:
    """The launch that scores lists of candidates, which are about as long as `expected`."""
    splits = apply(max, 1, apply(min, 2 * limits.multiprocessors // search.rows, expected // 256))
    splits = apply(max, splits, search.dimensions // _SPLIT_DIMENSIONS)
    threads = 32 if search.rows >= _WARP_QUERIES and expected <= TILE_POINTS else TILE_POINTS
    kernel = _direct_kernel(search.corpus.dtype, search.metric, 1, threads)
    launch = Launch(kernel, search.rows * splits, threads, _direct_bytes(1, threads))
    return SearchPlan(launch, splits)


def _mma_bytes(queries: int, dimensions: int) -> int:
    padded = round_up(dimensions, PADDING)
    return 4 * padded + queries * (32 + 2 * padded + 64)


def _mma_sizes(dimensions: int, limits: Limits) -> list[int]:
    """The smallest block of queries serves only the vectors that are too long for any other."""
    fitting = [n for n in _MMA_BLOCKS if _mma_bytes(n, dimensions) <= limits.shared_bytes]
    return fitting[1:] or fitting


def mma_filter(search: Search, count: int, limits: Limits) -> SearchPlan:
    """The launch that bounds `count` points with mma.sync."""
    dimensions = search.dimensions
    fitting = _mma_sizes(dimensions, limits)
    each = next((n for n in fitting if search.rows <= n), fitting[-1])
    kernel = _mma_kernel((search.halves or search.corpus).dtype, bool(search.halves), each)
    (threads, resident), shared_bytes = _MMA_BLOCKS[each], _mma_bytes(each, dimensions)
    if resident * (shared_bytes + 1024) > limits.shared_bytes:
        resident = 1
    blocks = Blocks(threads, resident, threads // 2, 1, INT32_MAX)
    return _split(kernel, divide_up(search.rows, each), count, blocks, shared_bytes, limits)


def wgmma_filter(
    points: str, shape: tuple[int, ...], rows: int, use: str, lists_nan: bool, limits: Limits
) -> SearchPlan:
    """`use` is "store", "redo", "list" or "bound"."""
    count, dimensions = shape
    thresholded = use in ("list", "bound")
    kernel = _wgmma_kernel(points, use == "bound", thresholded, thresholded and lists_nan)
    streams = use == "store" and rows <= GROUP_QUERIES
    most = apply(max, 1, 512 // dimensions) if streams else INT32_MAX
    blocks = Blocks(384, 1, TILE_POINTS, 512 / dimensions, most)
    groups = divide_up(rows, 2 * GROUP_QUERIES)
    return _split(kernel, groups, count, blocks, _WGMMA_SHARED_BYTES, limits)


def is_exact(search: Search, limits: Limits) -> bool:
    """Whether tensor cores give the scores themselves. It must not depend on the batch."""
    dtype = search.corpus.dtype
    plain = search.metric == "ip" and not search.mask and search.queries.dtype == dtype
    return plain and dtype in _HALVES and limits.capability == WGMMA_CAPABILITY


def filters_by_wgmma(search: Search, limits: Limits) -> bool:
    """Whether to bound with wgmma. It applies no mask, so a shared mask needs a new copy."""
    if limits.capability != WGMMA_CAPABILITY or (search.mask and search.mask.strides[0]):
        return False
    if search.halves and not search.mask:
        return bool(search.rows >= _WGMMA_QUERIES)
    most = _mma_sizes(search.dimensions, limits)[-1]
    return bool(search.rows > _PREPARING_READS * most)


def can_bound(dimensions: int, limits: Limits) -> bool:
    return bool(_mma_sizes(dimensions, limits) and 0 < dimensions <= _MOST_DIMENSIONS)


def _least_bounded_scores(rows: int, dimensions: int, prepared: bool) -> int:
    products = round_up(rows, direct_queries(rows)) * dimensions  # for each point
    least = rows * _LEAST_PRODUCTS // products if rows > _STREAMED_QUERIES else 1 << 62
    return min(least, rows * _LEAST_PREPARED_BYTES // (2 * dimensions)) if prepared else least


def fused(search: Search, k: int, limits: Limits) -> fusion.Fusion | None:
    """How to filter, if at all."""
    rows, columns, dimensions = search.rows, search.columns, search.dimensions
    if search.is_exact:
        least = _LEAST_EXACT_SCORES
    elif can_bound(dimensions, limits):
        least = apply(_least_bounded_scores, rows, dimensions, bool(search.halves))
    else:
        return None
    point_bytes = dimensions * (search.halves or search.corpus).item_size
    product = dimensions * fusion.PRODUCT * (2 if search.is_exact else 6)
    sampled = apply(max, point_bytes * _READ / rows, product)
    costs = fusion.Costs(sampled, apply(max, fusion.LISTED, _LONELY_LISTED / rows), least)
    return fusion.choose(rows, columns, k, costs)


def candidates(capacity: int, k: int, columns: int) -> int:
    """The slots in a list of upper bounds, of which more pass than scores would.

    A query that would list over a quarter of the corpus might as well score all of it directly.
    """
    wanted = max(min(_LEAST_CANDIDATES, round_up(columns // 4, 32)), 2 * capacity)
    return min(wanted if k > MAX_K else min(wanted, MAX_LIST), round_up(columns, 32))


def overflow_rank(capacity: int, step: int, columns: int) -> int:
    """If so many of a sample pass, all but surely more than `capacity` of the corpus do.

    It is 0 where ranking so much of the sample would cost more than knowing that could save.
    """
    rank = round(above_mean(capacity / step, 4)) + 4
    return rank if rank <= min(MAX_K, columns // step // 4) else 0
