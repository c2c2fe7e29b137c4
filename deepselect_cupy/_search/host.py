"""A vector search's scores in NumPy, a bounded block at a time.

Each is a float64 sum, rounded to float32. The order of a matrix product's sums depends on the
batch, so wherever that could change the rounded score, the pair is summed again on its own.
"""

import itertools
from typing import Any

import numpy as np

from .._core.layout import Tensor
from .operands import Search

_ELEMENTS = 1 << 18  # in a block


def _direct(metric: str, queries: np.ndarray, points: np.ndarray) -> Any:
    """The score of each query with the point in the same row."""
    terms = (queries - points) ** 2 if metric == "l2" else queries * points
    return terms.sum(1)


def _scores(metric: str, queries: np.ndarray, points: np.ndarray) -> Any:
    sums = queries @ points.T
    query_squares, point_squares = (_direct("ip", a, a) for a in (queries, points))
    lengths = np.ones((1, 1))
    if metric == "l2":
        error = query_squares[:, None] + point_squares
        sums = error - 2 * sums
    else:
        error = abs(queries) @ abs(points).T
    if metric == "cosine":
        lengths = np.sqrt(query_squares[:, None] * point_squares)
        lengths[lengths == 0] = 1
    error *= (points.shape[1] + 4) * 2.0**-51
    low, high = (((sums + e) / lengths).astype(np.float32) for e in (-error, error))
    rows, columns = np.nonzero(low != high)
    each = max(1, _ELEMENTS // max(1, points.shape[1]))
    for at in range(0, len(rows), each):
        pairs = rows[at : at + each], columns[at : at + each]
        sums[pairs] = _direct(metric, queries[pairs[0]], points[pairs[1]])
    return (sums / lengths).clip(-1, 1) if metric == "cosine" else sums


def score(search: Search, scores: Tensor, listed: Tensor | None) -> None:
    """Stores all scores, and marks what a mask forbids as search/direct_scores.cu does."""
    queries, corpus, matrix = search.queries.numpy(), search.corpus.numpy(), scores.numpy()
    most = max(1, _ELEMENTS // max(1, search.dimensions))
    height = min(most, search.rows, 256)
    width = min(most, _ELEMENTS // height)
    with np.errstate(all="ignore"):
        for top, left in itertools.product(
            range(0, search.rows, height), range(0, search.columns, width)
        ):
            block = slice(top, top + height), slice(left, left + width)
            vectors = (
                np.ascontiguousarray(a, float) for a in (queries[block[0]], corpus[block[1]])
            )
            matrix[block] = _scores(search.metric, *vectors)
            if search.mask:
                forbidden = ~search.mask.numpy()[block]
                matrix[block][forbidden] = 0 if listed else np.nan
                if listed:
                    columns = np.arange(left, left + forbidden.shape[1])
                    listed.numpy()[block] = np.where(forbidden, -1, columns)
