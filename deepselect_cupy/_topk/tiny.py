"""The plan for rows so short that each gets a part of a warp: topk/tiny_rows.cu."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .._core.sizes import divide_up
from .._runtime.launch import VECTOR_BYTES, Launch, Limits
from .._runtime.params import constant
from .._runtime.sources import Kernel, specialised
from .plan import HEADER_BYTES, ITEM_SIZES

SOURCE = "topk/tiny_rows.cu"
MAX_K = 32
REPEATED = ("input", "indices", "values", "rows", "columns", "k", "largest", "folds", "on_nan")
# Vectors to a lane, or 0 for one column; and whether in two steps.
_SHAPES = ((0, False), (1, False), (2, False), (4, False), (4, True), (8, True))
_MOST_VECTORS = _SHAPES[-1][0]
# Counting is so brief that starting many blocks shows. On an H100, 32,768 rows of 8 take 2.9
# microseconds, and 3.4 with 128 threads.
_THREADS, _COUNTING_THREADS = 128, 512
_LEAST_COUNTED = constant(SOURCE, "kLeastCounted")
# Up to so many threads on a multiprocessor, more lanes only shorten a row's time. 256 rows of 256
# take 2.3, and 3.4 with the fewest lanes.
_BUSY_THREADS = 512


def _kernel(dtype: str, vectors: int, two_steps: bool, nan_last: bool) -> Kernel:
    return specialised(
        SOURCE, dtype=dtype, vectors=vectors, two_steps=two_steps, nan_last=nan_last,
        extended=False, plain=False, header_bytes=HEADER_BYTES,
    )  # fmt: skip


class TinyPlan(NamedTuple):
    launch: Launch
    lane_shift: int


def kernels() -> Iterator[Kernel]:
    for dtype, shape, nan_last in itertools.product(ITEM_SIZES, _SHAPES, (False, True)):
        yield _kernel(dtype, *shape, nan_last)


def serves(dtype: str, columns: int, k: int) -> bool:
    """Whether the kernel can take whole rows of this shape, whose indices are their columns."""
    most = 32 * _MOST_VECTORS * VECTOR_BYTES // ITEM_SIZES[dtype]
    return bool(columns <= most and k <= MAX_K and k <= columns)


def _shift_for(count: int) -> int:
    return min(5, (count - 1).bit_length())


def _shape(busy: int, rows: int, columns: int, vectors: int, k: int) -> tuple[int, int, bool]:
    """The lane shift, and one of _SHAPES. `busy` are the threads that keep the GPU so."""
    shift = _shift_for(max(columns, _LEAST_COUNTED))
    if columns <= 32 and rows << 2 * shift <= 32 * busy:  # each lane compares with each
        return shift, 0, False
    shift = _shift_for(max(k, divide_up(vectors, _MOST_VECTORS)))
    while shift < _shift_for(vectors) and rows << shift < busy:
        shift += 1
    each = next(each for each, _ in _SHAPES if each << shift >= vectors)
    # Two steps do less, but wait more.
    return shift, each, (each, False) not in _SHAPES or (each > 2 and rows << shift > busy)


def plan(limits: Limits, dtype: str, rows: int, columns: int, k: int, nan_last: bool) -> TinyPlan:
    vectors = divide_up(columns * ITEM_SIZES[dtype], VECTOR_BYTES)
    busy = limits.multiprocessors * _BUSY_THREADS
    shift, each, two_steps = _shape(busy, rows, columns, vectors, k)
    kernel = _kernel(dtype, each, two_steps, nan_last)
    threads = _COUNTING_THREADS if not each and rows << shift > busy else _THREADS
    blocks = divide_up(rows << shift, threads)
    return TinyPlan(Launch(kernel, blocks, threads, 0, overlaps=False), shift)
