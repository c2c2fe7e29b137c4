"""Scores on a GPU: plans one launch, and packs `Params` of cuda_src/score/scoring.cuh."""

import math
import struct
from collections.abc import Iterator

from .._runtime.program import MAP_BYTES, Part, Step, Tensor, TensorMap, strided
from .._topk.plan import PAGE_KEYS, VECTOR_BYTES, Launch, Limits, ScoreKernel, divide_up
from . import plan as _score_plan
from .operands import Scoring, Target

COUNTS = struct.Struct("=12I16x")
_NORM_THREADS, _NORM_LANES = 256, 8


def _steps(tensor: Tensor) -> tuple[int, ...]:
    """The strides, with a harmless one for an axis that is never stepped along."""
    *outer, inner = tensor.layout.strides
    sizes = tensor.layout.shape
    return *(s if size > 1 else 1 << 20 for size, s in zip(sizes, outer, strict=False)), inner


def _in_vectors(tensor: Tensor) -> bool:
    """Whether TMA can read it."""
    *outer, inner = _steps(tensor)
    aligned = math.gcd(tensor.address, *outer) % VECTOR_BYTES == 0
    return aligned and inner == tensor.layout.item_size and min(*outer, *tensor.layout.shape) > 0


def _map(vectors: Tensor, rows: int) -> TensorMap:
    """Of `[page, vector, dimension]`, in boxes of 128 bytes of so many vectors."""
    (pages, count, dimension), (page_step, step, size) = vectors.layout.shape, _steps(vectors)
    steps = step, page_step if pages > 1 else step
    return TensorMap(vectors.address, (dimension * size, count, pages), steps, (128, rows, 1))


def _parts(scoring: Scoring, target: Target, columns: int, splits: int) -> list[Part]:
    arrays = (*scoring[:-1], *target[:5])
    flip, capacity = 0 if target.largest else 1 << 31, target.scores.layout.shape[-1]
    counts = *scoring.q.layout.shape, scoring.k.layout.shape[0], columns, target.step, splits
    tail = COUNTS.pack(*counts, target.masks, flip, capacity, target.sample_step)
    return [*(part for tensor in arrays for part in strided(tensor)), tail]


def score(scoring: Scoring, target: Target, limits: Limits) -> Iterator[Step]:
    if 0 in target.scores.layout.shape:
        return
    columns, keys = scoring.columns, divide_up(scoring.columns, target.step)
    if target.step > 1:
        scoring = scoring.slab(0, keys, target.step)
    q, k = scoring.q, scoring.k
    aligned, thresholded = _in_vectors(q) and _in_vectors(k), target.listed is not None
    problem = (
        scoring.metric,
        k.layout.dtype,
        *q.layout.shape,
        keys,
        aligned,
        thresholded,
        bool(scoring.end),
    )
    launch, splits = _score_plan.plan(_score_plan.ScoreProblem._make(problem), limits)
    maps: list[Part] = [bytes(MAP_BYTES)] * 2
    if launch.kernel.family == "sm90_indexer":
        maps[0] = _map(k, PAGE_KEYS)
    elif launch.kernel.family == "sm90_knn":
        maps[0] = _map(k, _score_plan.KNN_TILE_KEYS)
        maps[1] = _map(scoring.query_vectors, _score_plan.KNN_GROUP_QUERIES)
    yield launch, maps + _parts(scoring, target, columns, splits)


def measure(vectors: Tensor, terms: Tensor, metric: str) -> Iterator[Step]:
    if count := vectors.layout.shape[1]:
        kernel = ScoreKernel("norms", vectors.layout.dtype, metric=metric)
        launch = Launch(kernel, divide_up(count * _NORM_LANES, _NORM_THREADS), _NORM_THREADS, 0)
        first = vectors.rows(0, 1, 1).split((1, 1), 1)
        scoring, target = (
            Scoring(first, None, None, None, None, vectors, None),
            Target(terms.split((1, count), 1)),
        )
        yield launch, [bytes(2 * MAP_BYTES), *_parts(scoring, target, count, 1)]
