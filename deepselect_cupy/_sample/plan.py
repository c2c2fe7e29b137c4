"""The sampler's launches. The draw is an epilogue of the selection."""

from collections.abc import Iterator

from .._core.sizes import divide_up, round_up
from .._runtime import params
from .._runtime.launch import Launch, Limits
from .._runtime.sources import Kernel, specialised
from .._topk import catalog, plan

DRAW = plan.Epilogue("sample/draw.cu", params.constant("sample/passes.cuh", "kSampleHeaderBytes"))
# For rows that may have to be searched whole.
DRAW_OR_SEARCH = DRAW._replace(
    shared_bytes=params.constant("sample/search.cuh", "sizeof(SearchMemory)")
)
KEPT_WORDS = params.declared("Kept").size // 4
# Room for more would slow the rows with the usual k. On an H100, 256 rows of 129,280 with a top_k
# of 50 take 56 microseconds, and 64 with room for 4096.
_SELECTED_K = 2048
_DRAW_SMALL = "sample/draw_small.cu"
_FILTER_COLUMNS = params.constant("sample/filter.cu", "kColumnsEach")


def _kernel(source: str, dtype: str, clustered: bool = False, tokens: int = 0) -> Kernel:
    """It shares the selection's headers and constants. draw_small.cu has `tokens` to a thread."""
    selecting = plan.SelectKernel(source, "short_rows", dtype, 1, clustered, True, False)
    return specialised(source, **selecting.constants(), tokens=tokens)


def kernels() -> Iterator[Kernel]:
    yield from catalog.for_whole_rows(DRAW.source, by_rank=(True,), nan_last=(False,))
    for dtype in plan.ITEM_SIZES:
        yield from (_kernel(_DRAW_SMALL, dtype, tokens=each) for each in (8, 16))
        yield _kernel("sample/filter.cu", dtype)
        yield from (_kernel("sample/logprobs.cu", dtype, each) for each in (False, True))


def selection(top_k: int | None, columns: int) -> tuple[int, plan.Epilogue]:
    """The largest k that is selected, and the epilogue. `top_k` is None if each row has its own."""
    most = min(top_k or columns, columns)
    if most <= plan.MAX_K:
        return max(most, 1), DRAW
    return _SELECTED_K if top_k is None else 1, DRAW_OR_SEARCH


def is_small(top_k: int | None, columns: int) -> bool:
    """Whether a row is drawn from faster in registers than by sorting its top k.

    For 2048 rows of 4096, that takes 88 microseconds. Sorting takes 30 for 250, and 298 for all.
    """
    return 0 < columns <= plan.MAX_K and (not top_k or top_k > max(1, columns // 4))


def tries_roughly(rows: int, columns: int) -> bool:
    """Whether a draw first tries float32 weights. One row in 48,000 / columns then starts again.

    That row delays a batch that runs all at once: 256 rows of 2048 take 9.2 microseconds so, and
    7.5 otherwise. But one row of 1024 takes 4.2 and 5.3, and 1024 rows of 2048 take 14.1 and 17.6.
    """
    return not 1 << 13 < rows * columns < 1 << 21


def small_draw(dtype: str, rows: int, columns: int) -> Launch:
    # 256 rows of 2048 take 7.4 microseconds with 16 tokens to a thread, and 8.5 with 8.
    tokens = 8 if columns <= 256 else 16
    kernel = _kernel(_DRAW_SMALL, dtype, tokens=tokens)
    threads = 32 * divide_up(columns, 32 * tokens)
    return Launch(kernel, rows, threads, plan.HEADER_BYTES + DRAW.header_bytes, overlaps=False)


def filtering(dtype: str, rows: int, columns: int) -> Launch:
    threads = min(256, round_up(divide_up(columns, _FILTER_COLUMNS), 32))
    splits = divide_up(columns, threads * _FILTER_COLUMNS)
    return Launch(_kernel("sample/filter.cu", dtype), rows * splits, threads, 0)


def reduction(limits: Limits, dtype: str, rows: int, columns: int) -> Launch:
    """The launch of `logprobs`: as many blocks as the GPU holds, if each has a few loads to do."""
    threads, cluster = min(512, round_up(divide_up(columns + 1, 16), 32)), 1
    room = 2 * limits.multiprocessors // rows
    while 2 * cluster <= min(limits.max_cluster, room, columns // 4096):
        cluster *= 2
    kernel = _kernel("sample/logprobs.cu", dtype, cluster > 1)
    return Launch(kernel, rows * cluster, threads, plan.HEADER_BYTES + DRAW.header_bytes, cluster)
