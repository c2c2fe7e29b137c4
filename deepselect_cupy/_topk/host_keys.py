"""Selection among integer keys in NumPy. As in the kernels, the best element has the lowest."""

from typing import Any

import numpy as np

from .request import Ranking

Mask = np.ndarray | None  # None: all
_FLOAT32 = Ranking(infinity=0x7F800000, flip=0xFFFFFFFF, nan_key=0)


def sign_of(bits: np.ndarray) -> Any:
    return bits.dtype.type(1 << 8 * bits.itemsize - 1)


def _signed(bits: np.ndarray) -> np.ndarray:
    return bits.view(f"i{bits.itemsize}")


def is_nan(bits: np.ndarray, ranking: Ranking) -> np.ndarray:
    return np.asarray(bits & ~sign_of(bits) > ranking.infinity)


def any_nan(bits: np.ndarray, ranking: Ranking) -> bool:
    """Whether there is a NaN of either sign. It allocates no array."""
    positive, negative = int(_signed(bits).max(initial=0)), int(bits.max(initial=0))
    return max(positive, negative - int(sign_of(bits))) > ranking.infinity


def keys_of(bits: np.ndarray, ranking: Ranking, may_be_nan: bool = True) -> np.ndarray:
    """A new array."""
    infinity, flip, nan_key = map(bits.dtype.type, ranking)
    if not infinity:
        return np.asarray(bits ^ flip)
    # These two turn a sign and a magnitude into two's complement, which has one zero.
    keys = np.abs(_signed(bits)).view(bits.dtype)
    keys ^= bits & sign_of(bits)
    keys ^= flip ^ sign_of(bits)
    if may_be_nan and any_nan(bits, ranking):
        keys[is_nan(bits, ranking)] = nan_key
    return np.asarray(keys)


def take(array: np.ndarray, places: np.ndarray) -> np.ndarray:
    """Takes the given places from each row. The place -1 gives any element."""
    if not array.flags.c_contiguous:
        return np.take_along_axis(array, places, 1)
    return np.asarray(array.take(places + array.shape[1] * np.arange(len(array))[:, None]))


def lowest(keys: np.ndarray, k: int, present: Mask = None, ids: Mask = None) -> np.ndarray:
    """The places of each row's k lowest keys, ascending, and then -1 where it has fewer.

    Equal keys rank by their ids, and then by place. What is not present must have the highest key.
    """
    rows, width = keys.shape
    k = min(k, width)
    cut = np.partition(keys, k - 1)[:, k - 1 : k]
    flat = np.flatnonzero(keys <= cut if present is None else (keys <= cut) & present)
    offsets = width * np.arange(rows + 1)
    starts = flat.searchsorted(offsets)
    counts = np.diff(starts)
    if counts.max() > k:  # each row drops its last ties
        ties = np.flatnonzero(keys.take(flat) == cut.repeat(counts))
        ends, excess = ties.searchsorted(starts[1:]), (counts - k).clip(0)
        if ids is not None:
            row, place = np.divmod(flat[ties], width)
            ties = ties[np.lexsort((ids[row, place], row))]
        dropped = (ends - excess.cumsum()).repeat(excess) + np.arange(excess.sum())
        flat, counts = np.delete(flat, ties[dropped]), counts - excess
    if len(flat) == rows * k:
        return np.asarray(flat.reshape(rows, k) - offsets[:-1, None])
    places = np.full((rows, k), -1)
    places[np.arange(k) < counts[:, None]] = flat % width
    return places


def stable_order(keys: np.ndarray) -> np.ndarray:
    if keys.itemsize > 4:
        return keys.argsort(kind="stable")
    items = keys.astype(np.uint64) << 32 | np.arange(keys.shape[1], dtype=np.uint64)
    items.sort()  # several times as fast as a stable sort
    return items.view(np.int64) & 0xFFFFFFFF


def ranked(x: np.ndarray, k: int) -> np.ndarray:
    """The columns of each float32 row's k largest, in rank order."""
    keys = keys_of(x.view(np.uint32), _FLOAT32)
    if not 0 < k < x.shape[1]:
        return stable_order(keys[:, :k])
    columns = lowest(keys, k)
    return take(columns, stable_order(take(keys, columns)))
