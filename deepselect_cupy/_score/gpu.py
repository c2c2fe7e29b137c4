"""The launches of the scoring kernels."""

import functools
import operator
from typing import Any

from .._core.layout import Tensor
from .._core.sizes import divide_up
from .._runtime import params
from .._runtime.launch import VECTOR_BYTES, Launch
from .._runtime.trace import Call
from . import plan
from .operands import Scoring, Target
from .plan import PAGE_KEYS, ScoreKernel, ScoreProblem

_NORM_THREADS, _NORM_LANES = 256, 8


def _steps(tensor: Tensor) -> tuple[int, ...]:
    """The strides, with a harmless one for an axis that is never stepped along."""
    *outer, inner = tensor.strides
    return *(
        s if size > 1 else 1 << 20 for size, s in zip(tensor.shape, outer, strict=False)
    ), inner


def _in_vectors(tensor: Tensor) -> bool:
    """Whether TMA can read it."""
    *outer, inner = _steps(tensor)
    aligned = functools.reduce(operator.or_, outer, tensor.address) % VECTOR_BYTES == 0
    return bool(
        aligned and inner == tensor.item_size and all(n > 0 for n in (*outer, *tensor.shape))
    )


def _map(call: Call, vectors: Tensor, rows: int) -> Any:
    """A tensor map of `[page, vector, dimension]`, in boxes of 128 bytes of so many vectors."""
    (pages, count, dimension), (page_step, step, size) = vectors.shape, _steps(vectors)
    sizes, steps = (dimension * size, count, pages), (step, page_step if pages > 1 else step)
    return call.do(call.gpu.tensor_map, vectors.address, sizes, steps, (128, rows, 1), stand_in=b"")


def score(call: Call, scoring: Scoring, target: Target) -> None:
    if 0 in target.scores.shape:
        return
    columns, keys = scoring.columns, scoring.columns
    if target.step is not None:
        keys = divide_up(columns, target.step)
        scoring = scoring.slab(0, keys, target.step)
    q, k = scoring.q, scoring.k
    kind = _in_vectors(q) and _in_vectors(k), target.listed is not None, bool(scoring.end)
    problem = ScoreProblem._make((scoring.metric, k.dtype, *q.shape, keys, *kind))
    kernel, launch, splits = plan.plan(problem, call.gpu.limits)

    fields = scoring._asdict() | target._asdict()
    del fields["metric"], fields["largest"]
    fields |= zip(("sequences", "queries", "heads", "dimensions"), q.shape, strict=True)
    fields |= {
        "pages": k.shape[0],
        "columns": columns,
        "step": 1 if target.step is None else target.step,
        "splits": splits,
        "flip": 0 if target.largest else 1 << 31,
        "capacity": target.scores.shape[-1],
    }
    if kernel.family == "sm90_indexer":
        fields["key_map"] = _map(call, k, PAGE_KEYS)
    elif kernel.family == "sm90_knn":
        fields["key_map"] = _map(call, k, plan.KNN_TILE_KEYS)
        fields["query_map"] = _map(call, scoring.query_vectors, plan.KNN_GROUP_QUERIES)
    call.launch(launch, params.of(kernel.source).pack(fields))


def measure(call: Call, vectors: Tensor, terms: Tensor, metric: str) -> None:
    """Writes the term that a metric needs of each of `[1, count, dimension]` vectors."""
    _, count, dimensions = vectors.shape
    if count:
        kernel = ScoreKernel("norms", vectors.dtype, metric=metric)
        fields = {"vectors": vectors, "terms": terms, "count": count, "dimensions": dimensions}
        blocks = divide_up(count * _NORM_LANES, _NORM_THREADS)
        call.launch(Launch(kernel, blocks, _NORM_THREADS, 0), params.of(kernel.source).pack(fields))
