"""Exact nearest neighbours, without holding all the scores."""

import functools
from typing import Any, Literal

from .._core.checks import choice
from .._topk import TopK
from .._topk import options as _options
from .._topk.checks import Role
from .._topk.plan import METRICS
from . import api as _scored
from . import operands as _scoring

_CHECKS = {metric: functools.partial(_scoring.search, metric) for metric in METRICS}
_ROLE = Role(k_name="k")


def knn(
    queries: Any,
    corpus: Any,
    k: int,
    *,
    metric: Literal["ip", "cosine", "l2"] = "ip",
    sorted: bool = True,
    workspace_bytes: int | None = None,
    **options: Any,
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
        options: Those of `topk`, other than `hint` and `largest`. For "l2", the default
            `value_oob_fill_value` is +inf.

    Returns:
        float32 scores and rows of `corpus`, both `[Q, k]`.
    """
    largest = choice("metric", metric, METRICS) != "l2"
    given = options if largest else {"value_oob_fill_value": float("inf")} | options
    gathered = _options.gather(_ROLE, k, given, ("largest",), sorted=sorted, largest=largest)
    arrays = {"queries": queries, "corpus": corpus}
    return _scored.top(_CHECKS[metric], arrays, gathered, workspace_bytes)
