"""Scores in NumPy, a bounded block at a time."""

from typing import Any

import numpy as np

from .._core.layout import Tensor
from .operands import Scoring
from .plan import PAGE_KEYS

_KEYS = 32 * PAGE_KEYS
_PRODUCTS = 1 << 20


def _by_metric(metric: str, queries: np.ndarray, keys: np.ndarray) -> Any:
    dots = queries @ keys.T
    if metric == "ip":
        return dots
    query_terms, key_terms = (np.einsum("ij,ij->i", a, a) for a in (queries, keys))
    if metric == "l2":
        return np.maximum(query_terms[:, None] - (2 * dots - key_terms), 0)
    lengths = np.sqrt(query_terms[:, None] * key_terms)
    return dots / np.where(lengths == 0, 1, lengths)


def score(scoring: Scoring, out: Tensor) -> None:
    """In float64 and in blocks at fixed columns, so no score depends on which others are wanted."""
    arrays: list[Any] = [tensor and tensor.numpy() for tensor in scoring[:7]]
    q, k, weights, scale, begin, end, table = arrays
    scores, sequences, columns = out.numpy(), scoring.leading[0], scoring.columns
    low = np.zeros(scoring.leading, int) if begin is None else begin
    high = np.full(scoring.leading, columns) if end is None else end
    step = max(1, _PRODUCTS // _KEYS // max(1, q.shape[2]))
    scores[...] = -np.inf
    for sequence in range(sequences):
        for first in range(0, columns, _KEYS):
            column = np.arange(first, min(first + _KEYS, columns))
            page, key = np.zeros_like(column), column
            if table is not None:
                page, key = table[sequence, column // PAGE_KEYS], column % PAGE_KEYS
            exists = (page >= 0) & (page < len(k))
            wanted = np.flatnonzero((low[sequence] <= column[-1]) & (high[sequence] > first))
            if not (wanted.size and exists.any()):
                continue
            place = np.where(exists, page, 0), key
            keys, scales = k[place].astype(np.float64), 1 if scale is None else scale[place]
            for at in range(0, len(wanted), step):
                rows = sequence, wanted[at : at + step]
                with np.errstate(all="ignore"):  # keys outside a window may be anything
                    heads = q[rows].astype(np.float64)
                    if scoring.metric:
                        sums = _by_metric(scoring.metric, heads[:, 0], keys)
                    else:
                        sums = (weights[rows][:, None] @ np.maximum(heads @ keys.T, 0))[
                            :, 0
                        ] * scales
                    inside = (
                        exists & (column >= low[rows][:, None]) & (column < high[rows][:, None])
                    )
                    scores[*rows, first : first + _KEYS] = np.where(inside, sums, -np.inf)
