"""A checked `topk` call, as the host path and the GPU path both take it."""

import itertools
import math
from collections.abc import Iterator
from typing import NamedTuple

from ._view import View

NAN_MARK = 0x3F3F3F3F
_MAX_ROWS = 1 << 26  # to a launch: times the largest cluster, it still fits a grid


class Rows(NamedTuple):
    """The arrays that have an entry for each row. They share their leading axes."""

    input: View
    indices: View
    values: View | None
    begin: View | None
    end: View | None
    offset: View | None
    page_rows: View | None


class Options(NamedTuple):
    k: int
    largest: bool
    by_rank: bool  # otherwise the output is in column order
    on_nan: str  # "abort", "mark", "first" or "last"
    index_fill: int
    value_fill: int  # the dtype's bits
    page_table: View | None
    page_size: int


class Batch(NamedTuple):
    """Rows along a single axis. Its row r is the caller's row `first_row + r * row_step`."""

    rows: Rows
    first_row: int
    row_step: int


def batches(rows: Rows) -> Iterator[Batch]:
    """Covers every row, with one batch if the leading axes merge into one in every array."""
    leading = rows.input.shape[:-1]
    if len(leading) == 1 and leading[0] <= _MAX_ROWS:
        yield Batch(rows, 0, 1)
        return
    views = [view for view in rows if view is not None]
    # An axis is its size and its step in each view, then in the row number.
    axes = [(1, [0] * (len(views) + 1))]
    for axis, size in enumerate(leading):
        steps = [view.strides[axis] for view in views] + [math.prod(leading[axis + 1 :])]
        if axes[-1][1] == [step * size for step in steps]:
            axes[-1] = (axes[-1][0] * size, steps)
        elif size != 1:
            axes.append((size, steps))
    length, along = axes.pop(max(range(len(axes)), key=lambda i: axes[i][0]))
    axes.append((-(-length // _MAX_ROWS), [step * _MAX_ROWS for step in along]))
    for index in itertools.product(*(range(size) for size, _ in axes)):
        *starts, first_row = (
            sum(i * steps[n] for i, (_, steps) in zip(index, axes, strict=True)) for n in range(len(along))
        )
        count = min(_MAX_ROWS, length - index[-1] * _MAX_ROWS)
        parts = (
            view._replace(
                address=view.address + start,
                shape=(count, *view.shape[len(leading) :]),
                strides=(step, *view.strides[len(leading) :]),
            )
            for view, start, step in zip(views, starts, along, strict=False)
        )
        yield Batch(Rows._make(view and next(parts) for view in rows), first_row, along[-1])
