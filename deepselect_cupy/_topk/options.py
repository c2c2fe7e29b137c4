"""`topk`'s options, for the functions that take them by the same names. Its docstring has them."""

from typing import Any, Literal, TypedDict


class _Shared(TypedDict, total=False):
    indices_type: Any
    sorted_index: bool
    output_idx: Any
    output_val: Any
    output_raw_idx: Any
    output_idx_offset: Any
    value_oob_fill_value: float
    return_value: bool
    abort_when_nan_found: bool
    nan_rank: Literal["first", "last", "skip"] | None
    page_table: Any
    page_size: int | None
    page_rows: Any
    stream: Any


class KnnOptions(_Shared, total=False):
    idx_oob_fill_value: int


class MergeOptions(_Shared, total=False):
    sorted: bool


class Options(KnnOptions, MergeOptions, total=False):
    largest: bool


class IndexerOptions(Options, total=False):
    keep_first: int
    keep_last: int
    block_size: int
    relative: bool


OUTPUTS = ("output_idx", "output_val", "output_raw_idx")
ARRAYS = (*OUTPUTS, "output_idx_offset", "page_rows", "page_table")
