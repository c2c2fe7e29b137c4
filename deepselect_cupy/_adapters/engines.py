"""The calls that the engines' adapters share."""

from typing import Any

import deepselect_cupy as ds


def top_indices(logits: Any, k: int, **options: Any) -> Any:
    """int32 indices from each window's start, then -1. Warm-up and padding rows may hold NaN."""
    return ds.topk(
        logits, k, relative=True, indices_type="int32", idx_oob_fill_value=-1, return_value=False,
        nan_rank="last", **options,
    ).indices  # fmt: skip


def tokens(logits: Any, **settings: Any) -> Any:
    """int64 tokens. A row with nothing to draw gets 0, since an engine would index with -1."""
    return ds.sample(logits, **settings).clamp_(min=0).long()
