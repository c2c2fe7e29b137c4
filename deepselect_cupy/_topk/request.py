"""A checked selection, as the host path and the GPU path both take it."""

import functools
import itertools
import math
import operator
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from .._core.checks import float_bits
from .._core.layout import Shape, Tensor, contiguous_strides, merged_axes
from .._core.sizes import INT32_MAX, divide_up
from .._runtime.launch import VECTOR_BYTES
from .plan import ITEM_SIZES, MAX_K, MAX_LIST

_MAX_ROWS = 1 << 26  # to a batch: times the largest cluster, it still fits a grid


class Operands(NamedTuple):
    """The arrays whose leading axes number the rows."""

    input: Tensor
    output_idx: Tensor
    output_val: Tensor | None = None
    output_raw_idx: Tensor | None = None
    begin: Tensor | None = None
    end: Tensor | None = None
    output_idx_offset: Tensor | None = None
    page_rows: Tensor | None = None
    origin: Tensor | None = None  # the column from which the indices count
    ids: Tensor | None = None  # each element's own index, in place of its column
    counters: Tensor | None = None  # if the rows are lists: see topk/list_rows.cu
    histograms: Tensor | None = None  # if the scorer has counted them: see topk/counted_rows.cuh


class Ranking(NamedTuple):
    """How an element's bits become a key: see `Elements::key` in topk/general.cuh."""

    infinity: int
    flip: int
    nan_key: int


class Request(NamedTuple):
    operands: Operands
    k: int
    largest: bool = True
    by_rank: bool = False  # otherwise the output is in column order
    on_nan: str = "first"  # "abort", "mark", "first", "last" or "skip"
    index_fill: int = 0
    value_fill: int = 0  # the dtype's bits
    page_table: Tensor | None = None
    page_size: int = 1
    keep_first: int = 0
    keep_last: int = 0
    block_size: int = 1
    end_is_length: bool = False  # it counts from `begin`
    # If these are only some of the caller's rows, row r is its `first_row + r * row_step`.
    first_row: int = 0
    row_step: int = 1
    base: int | None = None  # added to the indices, unless there is an output_idx_offset
    absent_id: int = 0  # among the ids, the mark of no element
    skips_empty: bool = False  # a row with an empty window keeps the output that it has
    needed: Tensor | None = None  # see is_idle in common/start.cuh
    late_windows: bool = False  # the scorer that counts the rows also writes their windows
    complete_lists: bool = False  # see topk/list_rows.cu
    of_search: bool = False  # the rows are queries, and the columns a corpus's vectors
    # On the tuned kernels, an input row may start at column `begin & rebase_mask` of `columns`.
    rebase_mask: int = 0
    columns: int | None = None
    folds: tuple[Shape, ...] = ()  # sizes and strides: see input_row in topk/params.cuh

    def on(self, **arrays: Tensor | None) -> "Request":
        return self._replace(operands=self.operands._replace(**arrays))  # type: ignore[arg-type]

    def cut(self, first: int, count: int, axis: int) -> "Request":
        """The request for only some rows along one of the leading axes."""
        operands = Operands._make(t and t.rows(first, count, axis) for t in self.operands)
        skipped = first * math.prod(self.operands.input.shape[axis + 1 : -1])
        return self._replace(operands=operands, first_row=self.first_row + skipped)

    def interim(self) -> "Request":
        """The same ranking, with no outputs yet. It leaves NaN for a later selection to report."""
        worst = float_bits("", -math.inf if self.largest else math.inf, "float32")
        on_nan = self.on_nan if self.nan_last else "first"
        return Request(
            Operands(self.operands.input, self.operands.output_idx), k=self.k, largest=self.largest,
            on_nan=on_nan, index_fill=INT32_MAX, value_fill=worst, needed=self.needed,
        )  # fmt: skip

    @property
    def nan_last(self) -> bool:
        return self.on_nan in ("last", "skip")

    @property
    def is_windowed(self) -> bool:
        return bool(self.operands.begin or self.operands.end)

    @property
    def is_translated(self) -> bool:
        """Whether its indices are more than one array of columns."""
        operands = self.operands
        arrays = (
            operands.output_idx_offset,
            operands.output_raw_idx,
            operands.origin,
            self.page_table,
        )
        return self.base is not None or any(arrays)

    @property
    def ranks_by_place(self) -> bool:
        """Whether an element's rank depends on more than one score."""
        return bool(self.keep_first + self.keep_last or self.block_size > 1)

    @property
    def is_extended(self) -> bool:
        """Whether it needs kernels with the code for the rarer options."""
        return self.on_nan == "skip" or self.ranks_by_place

    @property
    def reads_short_rows(self) -> bool:
        """Whether it reads the scores of a row of at most k, all of which win."""
        ranks = self.by_rank or self.is_extended or self.k > MAX_K
        return ranks or self.on_nan in ("abort", "mark") or bool(self.operands.output_val)

    @property
    def is_aligned(self) -> bool:
        """Whether every row starts on a vector boundary."""
        source = self.operands.input
        strides = *source.strides[:-1], *(stride for _, stride in self.folds)
        return not functools.reduce(operator.or_, strides, source.address) % VECTOR_BYTES

    @property
    def is_plain(self) -> bool:
        """Whether its rows are as kPlain in topk/params.cuh describes."""
        operands = self.operands
        return self.is_aligned and not (
            self.folds
            or self.needed
            or operands.begin
            or (operands.end and operands.end.item_size > 4)
        )

    @property
    def is_bare(self) -> bool:
        """Whether its only output is int32 indices, in rows of whole vectors."""
        operands, out = self.operands, self.operands.output_idx
        if operands.output_val or operands.output_raw_idx or out.item_size != 4:
            return False
        return not (out.address | out.strides[0] | 4 * self.k) % VECTOR_BYTES

    @property
    def most_merged(self) -> int:
        """The columns that one block can merge: as many vectors as a list has."""
        size = self.operands.input.item_size
        return (4 * MAX_LIST - (0 if self.is_aligned else VECTOR_BYTES - size)) // size

    @property
    def is_general(self) -> bool:
        """Whether it is beyond the tuned kernels."""
        source = self.operands.input
        if source.dtype not in ITEM_SIZES:
            return True
        if self.operands.ids and not self.operands.counters:
            fits = 0 < source.shape[-1] <= self.most_merged
            if not fits or self.is_extended or self.is_windowed:
                return True
        return bool(self.k > MAX_K and source.shape[-1] > MAX_K)

    @property
    def ranking(self) -> Ranking:
        dtype, size = self.operands.input.dtype, self.operands.input.item_size
        ones, sign = (1 << 8 * size) - 1, 1 << 8 * size - 1
        infinity = int(np.array(np.inf, dtype).view(f"u{size}")) if "float" in dtype else 0
        flip = (ones if self.largest else 0) ^ (sign if dtype.startswith("int") else 0)
        return Ranking(infinity, flip, ones if self.nan_last else 0)


def batches(request: Request, most_rows: int = _MAX_ROWS) -> Iterator[Request]:
    """Requests with one leading axis. They are one if the leading axes merge in every array."""
    operands, leading = request.operands, request.operands.input.shape[:-1]
    if request.k == 0 or 0 in leading:
        return
    # An axis is its size, and its step in each array and then in the row number.
    steps = [tensor.strides if tensor else [0] * len(leading) for tensor in operands]
    axes = merged_axes(zip(leading, *steps, contiguous_strides(leading, 1), strict=False))
    axes = axes or [(1, *[0] * (len(operands) + 1))]
    length, *along = axes.pop(max(range(len(axes)), key=lambda i: axes[i][0]))
    parts = 1 if length <= most_rows else divide_up(length, most_rows)
    axes.append((parts, *(step * most_rows for step in along)))

    for index in itertools.product(*(range(axis[0]) for axis in axes)):
        moves = ([i * step for step in axis[1:]] for i, axis in zip(index, axes, strict=True))
        *offsets, first_row = map(sum, zip(*moves, strict=True))
        count, rank = min(length - index[-1] * most_rows, most_rows), len(leading)
        flat = Operands._make(
            t and t.viewed((count, *t.shape[rank:]), (step, *t.strides[rank:]), offset)
            for t, step, offset in zip(operands, along, offsets, strict=False)
        )
        yield request._replace(
            operands=flat, first_row=request.first_row + first_row, row_step=along[-1]
        )
