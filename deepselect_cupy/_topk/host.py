"""`topk` in NumPy, a bounded block of the input at a time.

As in the kernels, an element becomes an integer key, lowest for the best. It ranks by that, then by
its index.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .request import Ranking, Request, batches

_BLOCK = 1 << 18  # elements
_NAN_MARK = 0x3F3F3F3F


def select(request: Request) -> None:
    if request.on_nan == "abort":  # before anything is written
        for block in _blocks(request):
            if (rows := block.numbers[block.has_nan()]).size:
                raise ValueError(
                    f"NaN in row {rows[0]} of input. Pass abort_when_nan_found=False to mark such "
                    "rows, or nan_rank to rank NaN."
                )
    for block in _blocks(request):
        _write(block, _best(block, request.k), request)


def _sign(bits: np.ndarray) -> Any:
    return bits.dtype.type(1 << 8 * bits.itemsize - 1)


def _keys(bits: np.ndarray, ranking: Ranking) -> np.ndarray:
    infinity, flip, nan_key = map(bits.dtype.type, ranking)
    if not infinity:
        return np.asarray(bits ^ flip)
    sign = _sign(bits)
    keys = np.where(bits < sign, bits | sign, -bits) ^ flip
    keys[bits & ~sign > infinity] = nan_key
    return np.asarray(keys)


class _Block:
    """Some rows of a batch, as NumPy arrays."""

    def __init__(self, request: Request, arrays: list[Any], part: slice) -> None:
        self.page_table = request.page_table and request.page_table.numpy()
        parts: list[Any] = [None if array is None else array[part] for array in arrays[:-1]]
        source, self.indices, self.values, begin, end, self.offset, self.page_rows, self.ids = parts
        count, columns = source.shape
        self.numbers = request.first_row + (part.start + np.arange(count)) * request.row_step
        self.begin = np.zeros(count, np.int64) if begin is None else begin.clip(0, columns)
        self.end = np.full(count, columns) if end is None else end.clip(0, columns)
        self.bits = source.view(f"u{source.itemsize}")
        self.ranking, self._absent_id = request.ranking, request.absent_id

    def spans(self, width: int) -> list[slice]:
        """The columns that any window touches, in pieces."""
        stop = int(self.end.max())
        return [
            slice(at, min(at + width, stop)) for at in range(int(self.begin.min()), stop, width)
        ]

    def present(self, span: slice) -> np.ndarray:
        if self.ids is not None:
            return np.asarray(self.ids[:, span] != self._absent_id)
        columns = np.arange(span.start, span.stop)
        return np.asarray((columns >= self.begin[:, None]) & (columns < self.end[:, None]))

    def has_nan(self) -> np.ndarray:
        found = np.zeros(len(self.bits), bool)
        for span in self.spans(_BLOCK):
            if (nan := self.bits[:, span] & ~_sign(self.bits) > self.ranking.infinity).any():
                found |= (nan & self.present(span)).any(1)
        return found

    def ids_at(self, columns: np.ndarray) -> np.ndarray:
        return columns if self.ids is None else np.take_along_axis(self.ids, columns, 1)


def _blocks(request: Request) -> Iterator[_Block]:
    for batch in batches(request):
        arrays = [tensor and tensor.numpy() for tensor in batch.operands]
        count, columns = batch.operands.input.shape
        step = max(1, _BLOCK // max(columns, request.k))
        for first in range(0, count, step):
            yield _Block(batch, arrays, slice(first, first + step))


def _best(block: _Block, k: int) -> np.ndarray:
    """Each row's best columns in rank order: at most k, and -1 where a row has fewer."""
    keys, columns = block.bits[:, :0], np.empty((len(block.bits), 0), np.int64)
    for span in block.spans(max(_BLOCK, k)):
        present = block.present(span)
        new = np.where(present, _keys(block.bits[:, span], block.ranking), ~keys.dtype.type(0))
        keys = np.hstack([keys, new])
        columns = np.hstack([columns, np.where(present, np.arange(span.start, span.stop), -1)])
        if keys.shape[1] > k:  # only those that reach the k-th key are worth sorting
            lost = (keys > np.partition(keys, k - 1)[:, k - 1 : k]) | (columns < 0)
            kept = np.argsort(lost, kind="stable")[:, : keys.shape[1] - lost.sum(1).min()]
            keys, columns = (np.take_along_axis(a, kept, 1) for a in (keys, columns))
        order = np.lexsort((block.ids_at(columns), keys, columns < 0))[:, :k]
        keys, columns = (np.take_along_axis(a, order, 1) for a in (keys, columns))
    return columns


def _write(block: _Block, columns: np.ndarray, request: Request) -> None:
    marked = block.has_nan() if request.on_nan == "mark" else np.zeros(len(columns), bool)
    columns[marked] = -1
    if not request.by_rank:
        order = np.lexsort((columns, block.ids_at(columns), columns < 0))
        columns = np.take_along_axis(columns, order, 1)
    real, width = columns >= 0, columns.shape[1]

    indices, valid = _translate(block, block.ids_at(columns).astype(np.int64), real, request)
    block.indices[:, :width] = np.where(valid, indices, request.index_fill)
    block.indices[:, width:] = request.index_fill
    block.indices[marked, 0] = _NAN_MARK
    if block.values is not None:
        values = block.values.view(block.bits.dtype)
        values[:] = request.value_fill
        values[:, :width][real] = block.bits[real.nonzero()[0], columns[real]]
        values[marked, 0] = ~_sign(values)


def _translate(
    block: _Block, indices: np.ndarray, valid: np.ndarray, request: Request
) -> tuple[np.ndarray, np.ndarray]:
    """Applies the offset and the page table. An index stays valid if it exists and fits."""
    offset = (request.base or 0) if block.offset is None else block.offset[:, None]
    valid = valid & ((indices + offset < offset) == (indices < 0))
    indices = indices + offset
    if block.page_table is not None:
        table = block.page_table
        rows = (block.numbers if block.page_rows is None else block.page_rows)[:, None]
        pages, within = np.divmod(indices, request.page_size)
        valid = valid & (rows >= 0) & (rows < len(table)) & (pages >= 0) & (pages < table.shape[1])
        frames = np.zeros_like(indices)
        frames[valid] = table[np.broadcast_to(rows, valid.shape)[valid], pages[valid]]
        indices = frames * request.page_size + within
    return indices, valid & (indices.astype(block.indices.dtype) == indices)
