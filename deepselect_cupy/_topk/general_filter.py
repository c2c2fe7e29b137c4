"""Whether and how the general path narrows its rows first: topk/general_filter.cu. It is pure."""

from typing import NamedTuple

from .._core.sizes import above_mean, divide_up, round_up
from .._runtime.params import constant
from .._runtime.workspace import Buffers

SOURCE = "topk/general_filter.cu"
THREADS, _TILE = constant(SOURCE, "kThreads"), constant(SOURCE, "kTile")
_LEAST_SAMPLE_SHIFT, _MOST_SAMPLE_SHIFT = 8, 12
# These affect only speed. Times are microseconds on an H100.
# A shorter row gets no filter, unless the rows are many. For int8, that loses nothing: 4 rows of
# 30,000 take 23, and 22 filtered. In float64 they take 90, and would take 34.
_LEAST_ELEMENTS = 1 << 15
_MANY_ROWS = 128  # 1024 such rows of float64 take 191, and 786 with no filter
_LEAST_NARROWING = 5  # k = 5000 of 256 rows of 131,072 takes 245, and 447 with no filter
_BLOCKS = 16  # for a multiprocessor, at most; that call takes 271 with 2
_LEAST_PART = 8 * _TILE  # 4 rows of that call take 54, and 72 with eight times as much


class Filter(NamedTuple):
    sample_shift: int
    capacity: int  # for a row's elements that pass


def choose(rows: int, columns: int, k: int) -> Filter | None:
    """The capacity is five standard deviations above what should pass, as that is above k."""
    shift = min((columns // 16).bit_length() - 1, _MOST_SAMPLE_SHIFT)
    if shift < _LEAST_SAMPLE_SHIFT or (columns < _LEAST_ELEMENTS and rows < _MANY_ROWS):
        return None
    step = columns / (1 << shift)
    rank = above_mean(k / step, 5) + 4
    capacity = round_up(round((above_mean(rank, 5) + 8) * step) + _TILE, 32)
    return Filter(shift, capacity) if _LEAST_NARROWING * capacity <= columns else None


def parts(rows: int, columns: int, multiprocessors: int) -> int:
    """The blocks that share a row."""
    return max(1, min(columns // _LEAST_PART, _BLOCKS * multiprocessors // rows))


def buffers(columns: int, capacity: int, parts: int, item_size: int, id_size: int) -> Buffers:
    """The scratch arrays in `GeneralParams`."""
    words = {
        "filtered": 6, "counts": parts, "marks": divide_up(columns, _TILE) * 32,
        "passed": capacity * item_size // 4, "passed_columns": capacity,
    } | ({"passed_ids": capacity * id_size // 4} if id_size else {})  # fmt: skip
    return {name: (width, "int32") for name, width in words.items()}
