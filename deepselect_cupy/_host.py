"""`topk` in NumPy, a bounded block of the input at a time.

As in the kernels, an element becomes an item: an integer key, lowest for the best, above its
column. Items are distinct, so the k least are exactly the top k.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from ._request import Batch, Request, batches

_BLOCK = 1 << 18  # elements
_ABSENT = np.uint64(2**64 - 1)
_NAN_KEYS = {"abort": 0, "mark": 0, "first": 0, "last": 2**32 - 2}
_NAN_MARK = 0x3F3F3F3F


def select(request: Request, addresses: list[int]) -> None:
    if request.on_nan == "abort":  # before anything is written
        for block in _blocks(request, addresses):
            _refuse_nan(block)
    for block in _blocks(request, addresses):
        _select(block, request)


class _Block:
    """Some rows of a batch, as NumPy arrays."""

    def __init__(self, batch: Batch, arrays: list[Any], part: slice) -> None:
        *by_row, self.page_table = arrays
        parts: list[Any] = [None if array is None else array[part] for array in by_row]
        self.input, self.indices, self.values, begin, end, self.offset, self.page_rows = parts
        count, columns = self.input.shape
        self.numbers = batch.first_row + (part.start + np.arange(count)) * batch.row_step
        self.begin = np.zeros(count, np.int64) if begin is None else begin.clip(0, columns)
        self.end = np.full(count, columns) if end is None else end.clip(0, columns)
        self.bits = self.input.view(f"u{self.input.itemsize}")
        self.sign = self.bits.dtype.type(1 << 8 * self.input.itemsize - 1)
        self.infinity = np.array(np.inf, self.input.dtype).view(self.bits.dtype)

    def spans(self, width: int) -> list[slice]:
        """The columns that any window touches, in pieces."""
        stop = int(self.end.max())
        return [
            slice(at, min(at + width, stop)) for at in range(int(self.begin.min()), stop, width)
        ]

    def inside(self, span: slice) -> np.ndarray:
        columns = np.arange(span.start, span.stop)
        return np.asarray((columns >= self.begin[:, None]) & (columns < self.end[:, None]))

    def is_nan(self, span: slice) -> np.ndarray:
        return np.asarray(self.bits[:, span] & ~self.sign > self.infinity)


def _blocks(request: Request, addresses: list[int]) -> Iterator[_Block]:
    for batch in batches(request):
        places = zip(batch.operands, addresses, batch.offsets, strict=True)
        arrays = [
            layout.numpy(address + offset) if layout else None for layout, address, offset in places
        ]
        count, columns = batch.operands.input.shape
        step = max(1, _BLOCK // max(columns, request.k))
        for first in range(0, count, step):
            yield _Block(batch, arrays, slice(first, first + step))


def _refuse_nan(block: _Block) -> None:
    for span in block.spans(_BLOCK):
        nan = block.is_nan(span)
        if nan.any() and (rows := block.numbers[(nan & block.inside(span)).any(1)]).size:
            raise ValueError(
                f"NaN in row {rows[0]} of input. Pass abort_when_nan_found=False to mark such "
                "rows, or nan_rank to rank NaN."
            )


def _items(block: _Block, span: slice, request: Request) -> np.ndarray:
    bits = block.bits[:, span]
    magnitude = (bits & ~block.sign).astype(np.uint32)
    better_than_zero = (bits < block.sign) == request.largest
    keys = np.uint32(2**31) + np.where(better_than_zero, -magnitude, magnitude)
    keys[block.is_nan(span)] = _NAN_KEYS[request.on_nan]
    items = keys.astype(np.uint64) << 32 | np.arange(span.start, span.stop, dtype=np.uint64)
    items[~block.inside(span)] = _ABSENT
    return np.asarray(items)


def _select(block: _Block, request: Request) -> None:
    k = request.k
    best = np.full((len(block.input), k), _ABSENT)
    for span in block.spans(max(_BLOCK, k)):
        best = np.concatenate([best, _items(block, span, request)], axis=1)
        best.partition(k - 1, axis=1)
        best = best[:, :k]
    marked = best.min(axis=1) >> 32 == 0 if request.on_nan == "mark" else np.zeros(len(best), bool)
    best[marked] = _ABSENT
    columns = (
        np.sort(best).astype(np.uint32) if request.by_rank else np.sort(best.astype(np.uint32))
    )
    real = columns != np.uint32(2**32 - 1)

    indices, valid = _translate(block, columns.astype(np.int64), real, request)
    block.indices[:] = np.where(valid, indices, request.index_fill)
    block.indices[marked, 0] = _NAN_MARK
    if block.values is not None:
        values = block.values.view(block.bits.dtype)
        values[:] = request.value_fill
        values[real] = block.bits[real.nonzero()[0], columns[real]]
        values[marked, 0] = ~block.sign


def _translate(
    block: _Block, indices: np.ndarray, valid: np.ndarray, request: Request
) -> tuple[np.ndarray, np.ndarray]:
    """Applies the offset and the page table. An index stays valid if it exists and fits."""
    if block.offset is not None:
        indices = indices + block.offset[:, None]
        valid = valid & (indices >= block.offset[:, None])
    if block.page_table is not None:
        table = block.page_table
        rows = (block.numbers if block.page_rows is None else block.page_rows)[:, None]
        pages, within = np.divmod(indices, request.page_size)
        valid = valid & (rows >= 0) & (rows < len(table)) & (pages >= 0) & (pages < table.shape[1])
        frames = np.zeros_like(indices)
        frames[valid] = table[np.broadcast_to(rows, valid.shape)[valid], pages[valid]]
        indices = frames * request.page_size + within
    return indices, valid & (indices.astype(block.indices.dtype) == indices)
