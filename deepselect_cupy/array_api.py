"""`top_k` as NumPy and the array API standard define it."""

from typing import Any, Literal

from ._core.checks import choice
from ._runtime.dispatch import run as _run
from ._topk import TopK
from ._topk import any_axis as _any_axis

__all__ = ["top_k"]


def top_k(
    a: Any,
    k: int,
    /,
    *,
    axis: int | None = -1,
    mode: Literal["largest", "smallest"] = "largest",
    sorted: bool = True,
) -> TopK:
    """The `k` largest or smallest elements along an axis, and their indices.

    NaN ranks last in both modes, and equal values rank by lowest index.

    Args:
        a: An array of floats, integers or booleans, from any library that `topk` takes. On a GPU
            it is copied once unless `axis` is contiguous.
        k: From 0 to the length of the axis.
        axis: The axis to select along. With None, the array is flattened.
        mode: "largest" or "smallest".
        sorted: Return them best first.

    Example:
        >>> ds.array_api.top_k(np.array([5, 1, 7, 3]), 2, mode="smallest").values.tolist()
        [1, 3]
    """
    largest = choice("mode", mode, ("largest", "smallest")) == "largest"
    scalars = {"k": k, "axis": axis, "largest": largest, "sorted": sorted, "nan_rank": "last"}
    result: TopK = _run(_any_axis.ARRAY_API, {"a": a}, scalars, None)
    return result
