"""`topk` in NumPy, a bounded block of the input at a time.

As in the kernels, an element becomes an item: an integer key, lowest for the best, above its
column. Items are distinct, so the k least are exactly the top k.
"""

import numpy as np

from ._request import NAN_MARK, Batch, Options, Rows, batches

_BLOCK = 1 << 18  # elements
_ABSENT = np.uint64(2**64 - 1)
_NAN_KEYS = {"abort": 0, "mark": 0, "first": 0, "last": 2**32 - 2}


def select(rows: Rows, options: Options) -> None:
    if options.on_nan == "abort":  # before anything is written
        for batch in batches(rows):
            _refuse_nan(batch, options)
    for batch in batches(rows):
        for block in _blocks(batch, options.k):
            _select(block, options)


class _Block:
    """Some rows of a batch, as NumPy arrays."""

    def __init__(self, batch: Batch, part: slice) -> None:
        arrays = [None if view is None else view.numpy()[part] for view in batch.rows[2:]]
        self.input, self.indices = batch.rows.input.numpy()[part], batch.rows.indices.numpy()[part]
        self.values, begin, end, self.offset, self.page_rows = arrays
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
        return [slice(at, min(at + width, stop)) for at in range(int(self.begin.min()), stop, width)]

    def inside(self, span: slice) -> np.ndarray:
        columns = np.arange(span.start, span.stop)
        return np.asarray((columns >= self.begin[:, None]) & (columns < self.end[:, None]))

    def is_nan(self, span: slice) -> np.ndarray:
        return np.asarray(self.bits[:, span] & ~self.sign > self.infinity)


def _blocks(batch: Batch, k: int) -> "map[_Block]":
    count, columns = batch.rows.input.shape
    step = max(1, _BLOCK // max(columns, k))
    return map(lambda at: _Block(batch, slice(at, at + step)), range(0, count, step))


def _refuse_nan(batch: Batch, options: Options) -> None:
    for block in _blocks(batch, options.k):
        for span in block.spans(_BLOCK):
            nan = block.is_nan(span)
            if nan.any() and (found := block.numbers[(nan & block.inside(span)).any(1)]).size:
                raise ValueError(
                    f"NaN in row {found[0]} of input. Pass abort_when_nan_found=False to mark "
                    "such rows, or nan_rank to rank NaN."
                )


def _items(block: _Block, span: slice, options: Options) -> np.ndarray:
    bits = block.bits[:, span]
    magnitude = (bits & ~block.sign).astype(np.uint32)
    better_than_zero = (bits < block.sign) == options.largest
    keys = np.uint32(2**31) + np.where(better_than_zero, -magnitude, magnitude)
    keys[block.is_nan(span)] = _NAN_KEYS[options.on_nan]
    items = keys.astype(np.uint64) << 32 | np.arange(span.start, span.stop, dtype=np.uint64)
    items[~block.inside(span)] = _ABSENT
    return np.asarray(items)


def _select(block: _Block, options: Options) -> None:
    k = options.k
    best = np.full((len(block.input), k), _ABSENT)
    for span in block.spans(max(_BLOCK, k)):
        best = np.concatenate([best, _items(block, span, options)], axis=1)
        best.partition(k - 1, axis=1)
        best = best[:, :k]
    marked = best.min(axis=1) >> 32 == 0 if options.on_nan == "mark" else np.zeros(len(best), bool)
    best[marked] = _ABSENT
    columns = (np.sort(best) if options.by_rank else np.sort(best.astype(np.uint32))).astype(np.uint32)
    real = columns != np.uint32(2**32 - 1)

    indices, valid = _translate(block, columns.astype(np.int64), real, options)
    block.indices[:] = np.where(valid, indices, options.index_fill)
    block.indices[marked, 0] = NAN_MARK
    if block.values is not None:
        values = block.values.view(block.bits.dtype)
        values[:] = options.value_fill
        values[real] = block.bits[real.nonzero()[0], columns[real]]
        values[marked, 0] = ~block.sign


def _translate(
    block: _Block, indices: np.ndarray, valid: np.ndarray, options: Options
) -> tuple[np.ndarray, np.ndarray]:
    """Applies the offset and the page table. An index stays valid if it exists and fits."""
    if block.offset is not None:
        indices = indices + block.offset[:, None]
        valid = valid & (indices >= block.offset[:, None])
    if options.page_table is not None:
        table = options.page_table.numpy()
        rows = (block.numbers if block.page_rows is None else block.page_rows)[:, None]
        pages, within = np.divmod(indices, options.page_size)
        valid = valid & (rows >= 0) & (rows < len(table)) & (pages >= 0) & (pages < table.shape[1])
        frames = np.zeros_like(indices)
        frames[valid] = table[np.broadcast_to(rows, valid.shape)[valid], pages[valid]]
        indices = frames * options.page_size + within
    return indices, valid & (indices.astype(block.indices.dtype) == indices)
