"""A checked `topk` call without its addresses, as the host path and the GPU path both take it."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from .._core.layout import Layout
from .plan import ITEM_SIZES, MAX_K

_MAX_ROWS = 1 << 26  # to a batch: times the largest cluster, it still fits a grid


class Operands(NamedTuple):
    """A call's arrays, by argument name. Addresses come in lists of the same order.

    All but the page table share their leading axes, which number the rows.
    """

    input: Layout
    output_idx: Layout
    output_val: Layout | None
    begin: Layout | None
    end: Layout | None
    output_idx_offset: Layout | None
    page_rows: Layout | None
    indices: Layout | None  # each element's own, in place of its column
    page_table: Layout | None


class Ranking(NamedTuple):
    """How an element's bits become a key: see `Elements::key` in topk/general.cuh."""

    infinity: int
    flip: int
    nan_key: int


@dataclass(frozen=True, eq=False)  # compared by identity, which makes it a cheap cache key
class Request:
    operands: Operands
    k: int
    largest: bool
    by_rank: bool  # otherwise the output is in column order
    on_nan: str  # "abort", "mark", "first" or "last"
    index_fill: int
    value_fill: int  # the dtype's bits
    page_size: int
    first_row: int = 0  # the caller's number for row 0, if these are only some of its rows
    base: int = 0  # added to the indices, unless there is an output_idx_offset
    absent_id: int = 0  # among `operands.indices`, the mark of no element
    from_lists: bool = (
        False  # the rows are the lists of a threshold epilogue: see topk/list_rows.cu
    )
    skips_empty: bool = False  # a row with an empty window keeps the output that it has

    @functools.cached_property
    def is_general(self) -> bool:
        """Whether it is beyond the tuned kernels."""
        source = self.operands.input
        tuned = source.dtype in ITEM_SIZES and min(self.k, source.shape[-1]) <= MAX_K
        return not tuned or (self.operands.indices is not None and not self.from_lists)

    @functools.cached_property
    def ranking(self) -> Ranking:
        dtype, size = self.operands.input.dtype, self.operands.input.item_size
        ones, sign = (1 << 8 * size) - 1, 1 << 8 * size - 1
        infinity = int(np.array(np.inf, dtype).view(f"u{size}")) if "float" in dtype else 0
        flip = (ones if self.largest else 0) ^ (sign if dtype.startswith("int") else 0)
        return Ranking(infinity, flip, ones if self.on_nan == "last" else 0)


class Batch(NamedTuple):
    """Rows along a single axis. Its row r is the caller's row `first_row + r * row_step`."""

    operands: Operands
    offsets: tuple[int, ...]  # bytes, from each of the request's addresses
    first_row: int
    row_step: int


def batches(request: Request, most_rows: int = _MAX_ROWS) -> Iterator[Batch]:
    """Covers every row, with one batch if the leading axes merge into one in every array."""
    operands = request.operands
    leading, by_row = operands.input.shape[:-1], operands[:-1]
    if 0 in operands.output_idx.shape:
        return
    # An axis is its size, and its step in each array and then in the row number.
    axes = [(1, [0] * (len(by_row) + 1))]
    for axis, size in enumerate(leading):
        steps = [layout.strides[axis] if layout else 0 for layout in by_row]
        steps.append(math.prod(leading[axis + 1 :]))
        if axes[-1][1] == [step * size for step in steps]:
            axes[-1] = (axes[-1][0] * size, steps)
        elif size != 1:
            axes.append((size, steps))
    length, along = axes.pop(max(range(len(axes)), key=lambda i: axes[i][0]))
    axes.append((-(-length // most_rows), [step * most_rows for step in along]))

    for index in itertools.product(*(range(size) for size, _ in axes)):
        moves = ([i * step for step in steps] for i, (_, steps) in zip(index, axes, strict=True))
        *offsets, first_row = map(sum, zip(*moves, strict=True))
        count, rank = min(most_rows, length - index[-1] * most_rows), len(leading)
        flat = (
            layout
            and layout._replace(
                shape=(count, *layout.shape[rank:]), strides=(step, *layout.strides[rank:])
            )
            for layout, step in zip(by_row, along, strict=False)
        )
        yield Batch(
            Operands._make((*flat, operands.page_table)),
            (*offsets, 0),
            request.first_row + first_row,
            along[-1],
        )
