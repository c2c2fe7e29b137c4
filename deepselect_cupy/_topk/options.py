"""`topk`'s options, for the functions that take them by the same names. Its docstring has them."""

import math
from collections.abc import Mapping
from typing import Any, Literal, TypedDict

from .._core.sizes import INT32_MAX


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
# The other options, but for the stream, and their defaults.
SCALARS: dict[str, Any] = {
    "sorted": False,
    "sorted_index": False,
    "indices_type": None,
    "idx_oob_fill_value": INT32_MAX,
    "value_oob_fill_value": -math.inf,
    "return_value": True,
    "abort_when_nan_found": True,
    "largest": True,
    "nan_rank": None,
    "page_size": None,
    "keep_first": 0,
    "keep_last": 0,
    "block_size": 1,
    "relative": False,
}


def split(options: Mapping[str, Any], kind: Any) -> tuple[dict[str, Any], dict[str, Any], Any]:
    """The arrays, all of SCALARS, and the stream. `kind` is the TypedDict of the known options."""
    arrays, scalars = {}, SCALARS.copy()
    for name, value in options.items():
        if name not in kind.__optional_keys__:
            raise TypeError(f"{name} is no option; they are {', '.join(kind.__annotations__)}")
        if name in ARRAYS:
            arrays[name] = value
        elif name != "stream":
            scalars[name] = value
    return arrays, scalars, options.get("stream")
