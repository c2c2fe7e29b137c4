"""A checked `topk` call without its addresses, as the host path and the GPU path both take it."""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from ._layout import Layout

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
    page_table: Layout | None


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


class Batch(NamedTuple):
    """Rows along a single axis. Its row r is the caller's row `first_row + r * row_step`."""

    operands: Operands
    offsets: tuple[int, ...]  # bytes, from each of the request's addresses
    first_row: int
    row_step: int


def batches(request: Request) -> Iterator[Batch]:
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
    axes.append((-(-length // _MAX_ROWS), [step * _MAX_ROWS for step in along]))

    for index in itertools.product(*(range(size) for size, _ in axes)):
        moves = ([i * step for step in steps] for i, (_, steps) in zip(index, axes, strict=True))
        *offsets, first_row = map(sum, zip(*moves, strict=True))
        count, rank = min(_MAX_ROWS, length - index[-1] * _MAX_ROWS), len(leading)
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
