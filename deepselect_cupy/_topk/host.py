"""`topk` in NumPy, a bounded part of the input at a time.

As in the kernels, an element becomes an integer key, lowest for the best. It ranks by that, then by
its index.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np

from .request import Operands, Ranking, Request, batches

_AT_ONCE = 1 << 18  # elements
_KEPT_KEY = 1  # no float's: it is ahead of both infinities
_NAN_MARK = 0x3F3F3F3F


def select(request: Request) -> None:
    if request.on_nan == "abort":  # before anything is written
        for rows in _parts(request):
            if (numbers := rows.numbers[rows.has_nan()]).size:
                raise ValueError(
                    f"NaN in row {numbers[0]} of input. Pass abort_when_nan_found=False to mark "
                    "such rows, or nan_rank to rank NaN."
                )
    for rows in _parts(request):
        _write(rows, _best(rows, request.k), request)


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


class _Rows:
    """Some rows of a batch, as NumPy arrays. A position is a column, or the number of a block."""

    def __init__(self, request: Request, part: slice) -> None:
        own: Any = Operands._make(tensor and tensor.numpy()[part] for tensor in request.operands)
        source, self.ids, self.page_rows = own.input, own.ids, own.page_rows
        self.indices, self.raw_indices = own.output_idx, own.output_raw_idx
        self.values, self.offset = own.output_val, own.output_idx_offset
        self.page_table = request.page_table and request.page_table.numpy()
        count, columns = source.shape
        self.numbers = request.first_row + (part.start + np.arange(count)) * request.row_step
        self._bits, self._request = source.view(f"u{source.itemsize}"), request
        self.unsigned, self._ranking = self._bits.dtype, request.ranking
        self._columns = self._begin, self._end = [
            np.full((count, 1), absent)
            if bound is None
            else bound[:, None].astype(int).clip(0, columns)
            for bound, absent in ((own.begin, 0), (own.end, columns))
        ]
        if request.block_size > 1:
            self._end = -((self._begin - self._end) // request.block_size)
            self._begin = np.zeros_like(self._begin)

    def spans(self, width: int) -> Iterator[np.ndarray]:
        """The positions that any window touches, in pieces."""
        stop = int(self._end.max())
        for at in range(int(self._begin.min()), stop, width):
            yield np.arange(at, min(at + width, stop))

    def bits_at(self, positions: np.ndarray) -> np.ndarray:
        """A block's are those of its first best column. `positions` has a row for each, or one."""
        size, (begin, end) = self._request.block_size, self._columns
        if size == 1:
            return np.take_along_axis(self._bits, positions, 1)
        columns = ((begin + positions * size + i).clip(None, end - 1) for i in range(size))
        best = np.take_along_axis(self._bits, next(columns).clip(0), 1)
        for each in columns:
            bits = np.take_along_axis(self._bits, each.clip(0), 1)
            best = np.where(_keys(bits, self._ranking) < _keys(best, self._ranking), bits, best)
        return best

    def read(self, span: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The bits in a span, and which of them are elements."""
        part = slice(span[0], span[-1] + 1)
        bits = self._bits[:, part] if self._request.block_size == 1 else self.bits_at(span[None])
        if self.ids is None:
            present = (span >= self._begin) & (span < self._end)
        else:
            present = self.ids[:, part] != self._request.absent_id
        return bits, present & ~self._is_nan(bits) if self._request.on_nan == "skip" else present

    def keys(self, span: np.ndarray, bits: np.ndarray) -> np.ndarray:
        keys, first, last = (
            _keys(bits, self._ranking),
            self._request.keep_first,
            self._request.keep_last,
        )
        if first or last:
            kept = (span < self._begin + first) | (span >= self._end - last)
            keys[kept & ~self._is_nan(bits)] = _KEPT_KEY
        return keys

    def _is_nan(self, bits: np.ndarray) -> np.ndarray:
        return np.asarray(bits & ~_sign(bits) > self._ranking.infinity)

    def has_nan(self) -> np.ndarray:
        found = np.zeros(len(self._bits), bool)
        for bits, present in map(self.read, self.spans(_AT_ONCE)):
            found |= (self._is_nan(bits) & present).any(1)
        return found

    def ids_at(self, positions: np.ndarray) -> np.ndarray:
        return positions if self.ids is None else np.take_along_axis(self.ids, positions, 1)


def _parts(request: Request) -> Iterator[_Rows]:
    for batch in batches(request):
        count, columns = batch.operands.input.shape
        step = max(1, _AT_ONCE // max(columns, request.k))
        for first in range(0, count, step):
            yield _Rows(batch, slice(first, first + step))


def _best(rows: _Rows, k: int) -> np.ndarray:
    """Each row's best columns in rank order: at most k, and -1 where a row has fewer."""
    keys, columns = (np.empty((len(rows.numbers), 0), kind) for kind in (rows.unsigned, int))
    for span in rows.spans(max(_AT_ONCE, k)):
        bits, present = rows.read(span)
        new = np.where(present, rows.keys(span, bits), ~keys.dtype.type(0))
        keys = np.hstack([keys, new])
        columns = np.hstack([columns, np.where(present, span, -1)])
        if keys.shape[1] > k:  # only those that reach the k-th key are worth sorting
            lost = (keys > np.partition(keys, k - 1)[:, k - 1 : k]) | (columns < 0)
            kept = np.argsort(lost, kind="stable")[:, : keys.shape[1] - lost.sum(1).min()]
            keys, columns = (np.take_along_axis(a, kept, 1) for a in (keys, columns))
        order = np.lexsort((rows.ids_at(columns), keys, columns < 0))[:, :k]
        keys, columns = (np.take_along_axis(a, order, 1) for a in (keys, columns))
    return columns


def _write(rows: _Rows, columns: np.ndarray, request: Request) -> None:
    marked = rows.has_nan() if request.on_nan == "mark" else np.zeros(len(columns), bool)
    columns[marked] = -1
    if not request.by_rank:
        order = np.lexsort((columns, rows.ids_at(columns), columns < 0))
        columns = np.take_along_axis(columns, order, 1)
    real, width = columns >= 0, columns.shape[1]

    indices = rows.ids_at(columns).astype(np.int64)
    offset = (request.base or 0) if rows.offset is None else rows.offset[:, None]
    valid = real & ((indices + offset < offset) == (indices < 0))  # otherwise the sum overflows
    raw = indices + offset, valid
    for out, (indices, valid) in (
        (rows.raw_indices, raw),
        (rows.indices, _paged(rows, *raw, request)),
    ):
        if out is not None:
            fits = valid & (indices.astype(out.dtype) == indices)
            out[:, :width] = np.where(fits, indices, request.index_fill)
            out[:, width:] = request.index_fill
            out[marked, 0] = _NAN_MARK
    if rows.values is not None:
        values = rows.values.view(rows.unsigned)
        values[:] = request.value_fill
        values[:, :width][real] = rows.bits_at(columns)[real]
        values[marked, 0] = ~_sign(values)


def _paged(
    rows: _Rows, indices: np.ndarray, valid: np.ndarray, request: Request
) -> tuple[np.ndarray, np.ndarray]:
    """Applies the page table. An index stays valid if its page exists."""
    if (table := rows.page_table) is None:
        return indices, valid
    tables = (rows.numbers if rows.page_rows is None else rows.page_rows)[:, None]
    pages, within = np.divmod(indices, request.page_size)
    valid = valid & (tables >= 0) & (tables < len(table)) & (pages >= 0) & (pages < table.shape[1])
    frames = np.zeros_like(indices)
    frames[valid] = table[np.broadcast_to(tables, valid.shape)[valid], pages[valid]]
    return frames * request.page_size + within, valid


def ranked(x: np.ndarray, k: int) -> np.ndarray:
    """The columns of each float32 row's k largest, in rank order. It has no NaN."""
    keys = _keys(x.view(np.uint32), Ranking(0x7F800000, 0xFFFFFFFF, 0))
    items = keys.astype(np.uint64) << 32 | np.arange(x.shape[1], dtype=np.uint64)
    if 0 < k < x.shape[1]:
        items.partition(k - 1)
    return (np.sort(items[:, :k]) & 0xFFFFFFFF).astype(np.int64)
