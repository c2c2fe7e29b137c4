"""Scores in NumPy, a bounded block at a time."""

from typing import Any

import numpy as np

from .._core.layout import Tensor
from .scoring import Masking, Scoring, Target

_KEYS = 2048
_PRODUCTS = 1 << 20


def in_numpy(record: Any) -> Any:
    return record._make(x.numpy() if isinstance(x, Tensor) else x for x in record)


def windows(arrays: Any, columns: int) -> tuple[np.ndarray, np.ndarray]:
    leading = arrays.q.shape[:2]
    begin = np.zeros(leading, int) if arrays.begin is None else arrays.begin.astype(int)
    end = np.full(leading, columns) if arrays.end is None else arrays.end.astype(int)
    if arrays.lag is not None:
        end = end.clip(0) - (arrays.lag - np.arange(leading[1]))
    return begin.clip(0, columns), end.clip(0, columns)


def are_elements(arrays: Any, sequence: int, columns: Any, begin: Any, end: Any) -> Any:
    """Whether each column lies in its window, and the mask allows it."""
    inside = (columns >= begin) & (columns < end)
    if arrays.key_mask is not None:
        inside[inside] = arrays.key_mask[sequence, np.broadcast_to(columns, inside.shape)[inside]]
    return inside


def _pages(arrays: Any, sequence: int, columns: np.ndarray) -> Any:
    if arrays.table is None:
        return np.full_like(columns, sequence)
    row = sequence if arrays.table_rows is None else arrays.table_rows[sequence]
    inside = 0 <= row < len(arrays.table)
    return arrays.table[row, columns // arrays.k.shape[1]] if inside else np.full_like(columns, -1)


def _scores(arrays: Any, sequence: int, queries: np.ndarray, columns: np.ndarray) -> np.ndarray:
    """Some queries' scores in float64. A key whose page does not exist has -inf."""
    pages = _pages(arrays, sequence, columns)
    exists = (pages >= 0) & (pages < len(arrays.k))
    scores = np.full((len(queries), len(columns)), -np.inf)
    if not exists.any():
        return scores
    place = np.where(exists, pages, 0), columns % arrays.k.shape[1]
    scales = 1 if arrays.scale is None else arrays.scale[place]
    keys = arrays.format.values(arrays.k[place], scales)
    step = max(1, _PRODUCTS // _KEYS // max(1, arrays.q.shape[2]))
    for at in range(0, len(queries), step):
        rows = sequence, queries[at : at + step]
        q_scale = None if arrays.q_scale is None else arrays.q_scale[rows]
        heads = arrays.format.values(arrays.q[rows], q_scale)
        weights = np.ones(heads.shape[:2]) if arrays.weights is None else arrays.weights[rows]
        sums = (weights[:, None].astype(float) @ np.maximum(heads @ keys.T, 0))[:, 0]
        sums *= 1 if arrays.format.block_scaled else scales
        np.copyto(scores[at : at + step], sums, where=exists)
    return scores


def _in_windows(arrays: Any, sequence: int, begin: np.ndarray, end: np.ndarray, to: Any) -> None:
    """Scores in blocks at fixed columns, so that no score depends on which others are wanted."""
    for first in range(begin.min() // _KEYS * _KEYS, end.max(), _KEYS):
        columns = np.arange(first, min(first + _KEYS, to.scores.shape[-1]))
        wanted = np.flatnonzero((begin <= columns[-1]) & (end > first))
        for at in range(0, len(wanted), _PRODUCTS // _KEYS):
            queries = wanted[at : at + _PRODUCTS // _KEYS]
            inside = (columns >= begin[queries, None]) & (columns < end[queries, None])
            place = sequence, queries, slice(first, first + _KEYS)
            made = _scores(arrays, sequence, queries, columns)
            to.scores[place] = np.where(inside, made.astype(np.float32), to.scores[place])


def _among_candidates(arrays: Any, row: tuple[int, ...], begin: Any, end: Any, to: Any) -> None:
    size = arrays.candidate_size
    blocks = arrays.candidates[row].astype(int)
    columns = (
        blocks if arrays.indexed else (begin + blocks[:, None] * size + np.arange(size)).ravel()
    )
    inside = are_elements(arrays, row[0], columns, begin, end)
    if to.listed is not None:
        to.listed[row] = np.where(inside, columns, -1)
    if arrays.indexed:
        to.scores[row] = -np.inf
    present = np.flatnonzero(inside)
    for at in range(0, len(present), _KEYS):
        slots = present[at : at + _KEYS]
        made = _scores(arrays, row[0], np.array(row[1:]), columns[slots])[0]
        to.scores[row][columns[slots] if to.listed is None and not arrays.indexed else slots] = made


def score(scoring: Scoring, target: Target) -> None:
    arrays, to = in_numpy(scoring), in_numpy(target)
    begin, end = windows(arrays, scoring.columns)
    if target.scored:
        to.scored[...] = np.stack([begin, end], -1)
    with np.errstate(all="ignore"):  # keys outside a window may be anything
        if scoring.candidates:
            for row in np.ndindex(scoring.leading):
                _among_candidates(arrays, row, begin[row], end[row], to)
        else:
            for sequence in range(len(begin)):
                _in_windows(arrays, sequence, begin[sequence], end[sequence], to)


def fill(scores: Tensor) -> None:
    scores.numpy()[...] = -np.inf


def mask(scoring: Scoring, masking: Masking) -> None:
    """It never `aborts`: unless the host's selection skips NaN, it gets `listed`."""
    arrays, to = in_numpy(scoring), in_numpy(masking)
    np.copyto(to.scores, to.absent, where=~arrays.key_mask[:, None])
    if to.listed is None:
        return
    begin, end = windows(arrays, scoring.columns)
    for row in np.ndindex(scoring.leading):
        allowed = begin[row] + np.flatnonzero(arrays.key_mask[row[0], begin[row] : end[row]])
        numbers = (allowed - begin[row]) >> to.block_shift if to.block_shift else allowed
        to.listed[row] = -1
        to.listed[row][numbers] = numbers
