"""`topk` in NumPy, a bounded part of the input at a time."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from .._core.sizes import INT32_MAX
from .host_keys import Mask, any_nan, is_nan, keys_of, lowest, sign_of, stable_order, take
from .request import Operands, Request, batches

_AT_ONCE = 1 << 18  # elements
_KEPT_KEY = 1  # no float's: it is ahead of both infinities
_NAN_MARK = 0x3F3F3F3F


def select(request: Request) -> None:
    if request.on_nan == "abort":  # before anything is written
        for rows in _parts(request):
            if (found := np.flatnonzero(rows.has_nan())).size:
                raise ValueError(_nan_message(rows, found[0], request))
    for rows in _parts(request):
        _write(rows, _ordered(rows, _best(rows, request.k), request.by_rank), request)


class _Rows:
    """Some rows of a batch, as NumPy arrays. A position is a column, or the number of a block."""

    def __init__(self, request: Request, part: slice) -> None:
        arrays: Any = Operands._make(tensor and tensor.numpy()[part] for tensor in request.operands)
        source, self.ids, self.page_rows = arrays.input, arrays.ids, arrays.page_rows
        self.indices, self.raw_indices = arrays.output_idx, arrays.output_raw_idx
        self.values, self.offset = arrays.output_val, arrays.output_idx_offset
        self.page_table = request.page_table and request.page_table.numpy()
        count, columns = source.shape
        self.numbers = request.first_row + (part.start + np.arange(count)) * request.row_step
        self.bits, self._request = source.view(f"u{source.itemsize}"), request
        self.unsigned, self._ranking = self.bits.dtype, request.ranking
        # An origin is not limited to these columns, which may be a list of candidates.
        bounds = (
            (arrays.origin, 0, INT32_MAX),
            (arrays.begin, 0, columns),
            (arrays.end, columns, columns),
        )
        self.origin, self._begin, self._end = (
            np.full((count, 1), absent)
            if bound is None
            else bound[:, None].astype(int).clip(0, most)
            for bound, absent, most in bounds
        )
        if request.end_is_length:
            self._end = np.minimum(self._begin + self._end, columns)
        self._columns = self._begin, self._end
        if request.block_size > 1:
            self._end = -((self._begin - self._end) // request.block_size)
            self._begin = np.zeros_like(self._begin)

    def spans(self, width: int) -> Iterator[slice]:
        """The positions that any window touches, in pieces."""
        stop = int(self._end.max())
        for at in range(int(self._begin.min()), stop, width):
            yield slice(at, min(at + width, stop))

    def bits_at(self, positions: np.ndarray) -> np.ndarray:
        """A block's are those of its first best column. `positions` has a row for each, or one."""
        size, (begin, end) = self._request.block_size, self._columns
        if size == 1:
            return take(self.bits, positions)
        columns = ((begin + positions * size + i).clip(None, end - 1) for i in range(size))
        best = np.take_along_axis(self.bits, next(columns).clip(0), 1)
        for each in columns:
            bits = np.take_along_axis(self.bits, each.clip(0), 1)
            best = np.where(keys_of(bits, self._ranking) < keys_of(best, self._ranking), bits, best)
        return best

    def read(self, span: slice) -> tuple[np.ndarray, Mask]:
        """The bits in a span, and which of them are elements."""
        whole = self._request.block_size == 1
        bits, present = self.bits[:, span] if whole else self.bits_at(np.r_[span][None]), None
        if self._begin.max() > span.start or self._end.min() < span.stop:
            present = (np.r_[span] >= self._begin) & (np.r_[span] < self._end)
        if self.ids is not None:
            listed = self.ids[:, span] != self._request.absent_id
            present = listed if present is None else present & listed
        if self._request.on_nan == "skip":
            present = ~self._is_nan(bits) if present is None else present & ~self._is_nan(bits)
        return bits, present

    def keys(self, span: slice) -> tuple[np.ndarray, Mask]:
        """What is no element has the highest."""
        (bits, present), request = self.read(span), self._request
        keys = keys_of(bits, self._ranking, may_be_nan=request.on_nan != "abort")
        first, last = request.keep_first, request.keep_last
        if first or last:
            kept = (np.r_[span] < self._begin + first) | (np.r_[span] >= self._end - last)
            keys[kept & ~self._is_nan(bits)] = _KEPT_KEY
        if present is not None:
            keys |= present.astype(keys.dtype) - 1
        return keys, present

    def _is_nan(self, bits: np.ndarray) -> np.ndarray:
        return is_nan(bits, self._ranking)

    def has_nan(self) -> np.ndarray:
        found = np.zeros(len(self.bits), bool)
        for bits, present in map(self.read, self.spans(_AT_ONCE)):
            if any_nan(bits, self._ranking):
                nan = self._is_nan(bits)
                found |= (nan if present is None else nan & present).any(1)
        return found


def _nan_message(rows: _Rows, row: int, request: Request) -> str:
    if not request.of_search:
        return (
            f"NaN in row {rows.numbers[row]} of input. Pass abort_when_nan_found=False to mark "
            "such rows, or nan_rank to rank NaN."
        )
    at = np.isnan(rows.bits[row].view(np.float32)).argmax()
    return (
        f"NaN score for row {rows.numbers[row]} of queries and row "
        f'{at if rows.ids is None else rows.ids[row, at]} of corpus. Pass nan_rank="skip" to pass '
        "over such vectors."
    )


def _parts(request: Request) -> Iterator[_Rows]:
    for batch in batches(request):
        count, columns = batch.operands.input.shape
        step = max(1, _AT_ONCE // max(columns, request.k))
        for first in range(0, count, step):
            yield _Rows(batch, slice(first, first + step))


class _Best(NamedTuple):
    """Each row's winners so far: at most k, by ascending position, and then -1."""

    among: np.ndarray  # keys
    places: np.ndarray  # in those
    positions: np.ndarray

    def keys(self) -> np.ndarray:
        """What is no element has the highest."""
        keys = take(self.among, self.places)
        keys[self.places < 0] = ~keys.dtype.type(0)
        return keys


def _best(rows: _Rows, k: int) -> _Best:
    none = np.empty((len(rows.numbers), 0), int)
    best = _Best(none.astype(rows.unsigned), none, none)
    for span in rows.spans(max(_AT_ONCE, k)):
        keys, present = rows.keys(span)
        places = lowest(keys, k, present, None if rows.ids is None else rows.ids[:, span])
        positions = np.where(places < 0, -1, places + span.start) if span.start else places
        new = _Best(keys, places, positions)
        best = _merged(rows, best, new, k) if best.places.size else new
    return best


def _merged(rows: _Rows, first: _Best, second: _Best, k: int) -> _Best:
    keys = np.hstack((first.keys(), second.keys()))
    positions = np.hstack((first.positions, second.positions))
    ids = None if rows.ids is None else take(rows.ids, positions)
    places = lowest(keys, k, positions >= 0, ids)
    return _Best(keys, places, np.where(places < 0, -1, take(positions, places)))


def _ordered(rows: _Rows, best: _Best, by_rank: bool) -> np.ndarray:
    positions = best.positions
    if rows.ids is None:
        return take(positions, stable_order(best.keys())) if by_rank else positions
    by = take(rows.ids, positions), *[best.keys()] * by_rank, positions < 0
    return take(positions, np.lexsort(by))


def _write(rows: _Rows, positions: np.ndarray, request: Request) -> None:
    marked = rows.has_nan() if request.on_nan == "mark" else np.zeros(len(positions), bool)
    positions[marked] = -1
    valid = positions >= 0
    if rows.values is not None:
        values = rows.values.view(rows.unsigned)
        _put(values, rows.bits_at(positions), valid, request.value_fill)
        values[marked, 0] = ~sign_of(values)

    indices = positions if rows.ids is None else take(rows.ids, positions).astype(np.int64)
    if request.operands.origin:
        indices = indices - rows.origin
    if request.base or rows.offset is not None:
        offset = (request.base or 0) if rows.offset is None else rows.offset[:, None]
        valid &= (indices + offset < offset) == (indices < 0)  # otherwise the sum overflows
        indices = indices + offset
    raw = indices, valid
    for out, (indices, valid) in (
        (rows.raw_indices, raw),
        (rows.indices, _paged(rows, *raw, request)),
    ):
        if out is not None:
            narrowed = indices.astype(out.dtype, copy=False)
            fits = valid if narrowed is indices else valid & (narrowed == indices)
            _put(out, narrowed, fits, request.index_fill)
            out[marked, 0] = _NAN_MARK


def _put(out: np.ndarray, found: np.ndarray, valid: np.ndarray, fill: int) -> None:
    width = found.shape[1]
    out[:, :width] = found if valid.all() else np.where(valid, found, out.dtype.type(fill))
    out[:, width:] = fill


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
