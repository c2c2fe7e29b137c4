"""The top k among candidates that carry their own indices."""

from typing import Any, Unpack

from .._core import checks as check
from .._core.sizes import INT32_MAX
from .._runtime.trace import Call
from . import TopK
from .api import rows, run_selection, selection
from .checks import Role, checked
from .options import MergeOptions
from .select import select_given, with_outputs


def merge_topk(
    values: Any,
    indices: Any,
    topk: int,
    *,
    largest: bool = True,
    idx_oob_fill_value: int = INT32_MAX,
    **options: Unpack[MergeOptions],
) -> TopK:
    """Selects among candidates, such as every shard's `topk`. Equal values rank by lowest index.

    Args:
        values: `[..., m]` bfloat16, float16 or float32.
        indices: int32 or int64 of the same shape: each candidate's index in the whole row. They
            may come in any order. Repeated indices are not removed.
        topk: How many to select from each row.
        largest: If false, select the smallest.
        idx_oob_fill_value: A candidate with this index is skipped. It also fills short results.
        options: Those of `topk`, other than `begin`, `end`, `hint`, `keep_*` and `block_size`.
            `sorted_index` orders by these indices.

    Example:
        >>> values, indices = np.float32([9, 4, 9, 7]), np.int64([600, 610, 30, 2])
        >>> ds.merge_topk(values, indices, 3, sorted=True).indices.tolist()
        [30, 600, 2]
    """
    return run_selection(
        _MERGE, {"values": values, "indices": indices}, options, MergeOptions, topk=topk,
        largest=largest, idx_oob_fill_value=idx_oob_fill_value,
    )  # fmt: skip


def merge(call: Call, topk: Any, absent_id: int | None = None, **options: Any) -> TopK:
    """A candidate is skipped if its index is `absent_id`, by default the fill."""
    request, ids = checked(call, Role("values"), call.arrays, topk, options), call.arrays["indices"]
    shape = request.operands.input.shape
    if check.array("indices", ids.layout, check.INTEGERS).shape != shape:
        raise ValueError(f"indices has shape {ids.shape}; it must be that of values, {shape}")
    request = request._replace(absent_id=request.index_fill if absent_id is None else absent_id)
    return with_outputs(call, request.on(ids=ids), select_given)


_MERGE = selection(rows, None, name="merge_topk", operation=merge, by_row=("values", "indices"))
