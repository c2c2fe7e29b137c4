"""The top k among candidates that carry their own indices."""

import contextlib
from typing import Any

from .._runtime import views as _views
from .._runtime.libraries import library_of
from . import TopK
from . import options as _options
from .api import run
from .checks import INT32_MAX, Role

_ROLE = Role("values")


def merge_topk(
    values: Any,
    indices: Any,
    topk: int,
    *,
    largest: bool = True,
    idx_oob_fill_value: int = INT32_MAX,
    **options: Any,
) -> TopK:
    """Selects among candidates, such as every shard's `topk`. Equal values rank by lowest index.

    Args:
        values: `[..., m]` bfloat16, float16 or float32.
        indices: int32 or int64 of the same shape: each candidate's index in the whole row.
        topk: How many to select from each row.
        largest: If false, select the smallest.
        idx_oob_fill_value: A candidate with this index is skipped. It also fills short results.
        options: Those of `topk`, other than `hint`. `sorted_index` orders by these indices.
    """
    library_of("indices", indices)
    own = {"indices": indices, "largest": largest, "idx_oob_fill_value": idx_oob_fill_value}
    arrays, scalars, stream = _options.gather(_ROLE, topk, options, (), **own)
    library, handle, source, scope = _views.first("values", values, stream)
    with scope or contextlib.nullcontext():
        return run(library, handle, values, source, arrays, scalars)
