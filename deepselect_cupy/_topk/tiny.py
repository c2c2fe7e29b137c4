"""The plan for rows so short that each gets a part of a warp: topk/tiny_rows.cu."""

import itertools
from collections.abc import Iterator
from typing import NamedTuple

from .._core.sizes import divide_up
from .._runtime.launch import VECTOR_BYTES, Launch, Limits
from .plan import HEADER_BYTES, ITEM_SIZES

SOURCE = "topk/tiny_rows.cu"
MAX_K = 32
_VECTORS = (1, 2, 4)  # to a lane
_THREADS = 128
_HELD = 16  # elements to a lane: fewer would spend more of the time across lanes
_BUSY_THREADS = 512  # to a multiprocessor: up to here, more lanes only shorten a row's time


class TinyKernel(NamedTuple):
    dtype: str
    vectors: int
    nan_last: bool
    source: str = SOURCE

    def constants(self) -> dict[str, int | str]:
        own = {name: getattr(self, name) for name in self._fields[:-1]}
        return own | {"extended": False, "header_bytes": HEADER_BYTES}


class TinyPlan(NamedTuple):
    launch: Launch
    lane_shift: int


def kernels() -> Iterator[TinyKernel]:
    return itertools.starmap(TinyKernel, itertools.product(ITEM_SIZES, _VECTORS, (False, True)))


def serves(dtype: str, columns: int, k: int) -> bool:
    """For whole rows, whose indices are their columns."""
    most = 32 * _VECTORS[-1] * VECTOR_BYTES // ITEM_SIZES[dtype]
    return bool(columns <= most and k <= MAX_K and k <= columns)


def _shift_for(count: int) -> int:
    return min(5, (count - 1).bit_length())


def plan(limits: Limits, dtype: str, rows: int, columns: int, k: int, nan_last: bool) -> TinyPlan:
    vectors = divide_up(columns * ITEM_SIZES[dtype], VECTOR_BYTES)
    shift = _shift_for(max(k, divide_up(columns, _HELD)))
    while shift < _shift_for(vectors) and rows << shift < limits.multiprocessors * _BUSY_THREADS:
        shift += 1
    kernel = TinyKernel(dtype, next(v for v in _VECTORS if v << shift >= vectors), nan_last)
    return TinyPlan(Launch(kernel, divide_up(rows << shift, _THREADS), _THREADS, 0), shift)
