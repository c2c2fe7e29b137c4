"""Exact nearest neighbours, without holding all the scores."""

import functools
import math
from typing import Any, Literal, Unpack

from .._core.checks import choice
from .._runtime.function import run
from .._topk import TopK
from .._topk.function import rows, selection
from .._topk.options import KnnOptions, split
from . import operands, operations
from .plan import METRICS

_KNN = selection(
    rows,
    "float32",
    name="knn",
    operation=functools.partial(operations.top, operands.search, k_name="k"),
    by_row=("queries",),
    shared=("corpus",),
    numbers=("workspace_bytes",),
    words=("metric",),
)


def knn(
    queries: Any,
    corpus: Any,
    k: int,
    *,
    metric: Literal["ip", "cosine", "l2"] = "ip",
    sorted: bool = True,
    workspace_bytes: int | None = None,
    **options: Unpack[KnnOptions],
) -> TopK:
    """The `k` vectors of `corpus` nearest to each query. Equal scores rank by lowest index.

    Args:
        queries: `[Q, D]` float16, bfloat16 or float32.
        corpus: `[N, D]`, of the same dtype.
        k: How many to find for each query.
        metric: "ip" (inner product) and "cosine" are largest first; "l2" is the squared distance,
            smallest first. The cosine with a vector of zeros is 0.
        sorted: Return them nearest first. It must be false to pass `sorted_index`.
        workspace_bytes: The most memory to use beyond inputs and outputs. The default is 480 MiB.
        options: Those of `topk`, other than `begin`, `end`, `hint`, `largest`, `keep_*` and
            `block_size`. For "l2", the default `value_oob_fill_value` is +inf.

    Returns:
        float32 scores and rows of `corpus`, both `[Q, k]`.
    """
    largest = choice("metric", metric, METRICS) != "l2"
    arrays, scalars, stream = split(options, KnnOptions)
    scalars |= {"topk": k, "sorted": sorted, "largest": largest, "workspace_bytes": workspace_bytes}
    scalars["metric"] = metric
    if not largest and "value_oob_fill_value" not in options:
        scalars["value_oob_fill_value"] = math.inf
    arrays = {"queries": queries, "corpus": corpus} | arrays
    result: TopK = run(_KNN, arrays, scalars, stream)
    return result
