"""The public `topk`, and how other functions take its options by the same names."""

import inspect
import math
from collections.abc import Callable, Mapping
from typing import Any, Literal

from .._core.checks import index_type
from .._core.layout import Shape
from .._core.sizes import INT32_MAX
from .._runtime.dispatch import run
from .._runtime.function import Function, Results
from .._runtime.trace import Call
from . import TopK
from .checks import Role, checked
from .options import ARRAYS
from .select import select_given, with_outputs


def get_stride_requirement() -> tuple[int, int]:
    """Input and output row strides, in bytes, for code ported from DeepSelect to pad to.

    Nothing requires them. Input rows that start on a multiple of 16 bytes are a little faster.

    Example:
        >>> ds.get_stride_requirement()
        (32, 32)
    """
    return 32, 32


def topk(
    input: Any,
    topk: int,
    sorted: bool = False,
    begin: Any = None,
    end: Any = None,
    indices_type: Any = None,
    sorted_index: bool = False,
    hint: None = None,
    output_idx: Any = None,
    output_idx_offset: Any = None,
    idx_oob_fill_value: int = INT32_MAX,
    value_oob_fill_value: float = -math.inf,
    return_value: bool = True,
    abort_when_nan_found: bool = True,
    *,
    largest: bool = True,
    nan_rank: Literal["first", "last", "skip"] | None = None,
    output_val: Any = None,
    page_table: Any = None,
    page_size: int | None = None,
    page_rows: Any = None,
    output_raw_idx: Any = None,
    keep_first: int = 0,
    keep_last: int = 0,
    block_size: int = 1,
    lengths: Any = None,
    relative: bool = False,
    stream: Any = None,
) -> TopK:
    """Selects the `topk` best elements of each row, exactly. Equal values rank by lowest column.

    Args:
        input: `[..., n]` bfloat16, float16 or float32, from CuPy, torch, JAX, NumPy or any DLPack
            producer. It is not copied if its last axis is contiguous.
        topk: How many to select from each row.
        sorted: Return them best first.
        begin, end: One integer a row: select from the columns `[begin, end)` only.
        indices_type: int32 or int64. The default is that of `output_idx`, else int64.
        sorted_index: Return them by ascending column, as happens anyway without `sorted`.
        hint: Must be None.
        output_idx, output_val: Buffers to write and return, of any row stride.
        output_idx_offset: One integer a row, added to its indices.
        idx_oob_fill_value, value_oob_fill_value: What follows a window shorter than `topk`.
        return_value: If false, `values` is None.
        abort_when_nan_found: If false, a row with NaN gets the first index 0x3F3F3F3F and the
            first value NaN. If true, NaN aborts the kernel, or on the host raises ValueError.
        largest: If false, select the smallest.
        nan_rank: "first" or "last": NaN is no error, and ranks ahead of or behind every number.
            "skip": NaN is no element, and a row that is left short gets the fill.
        page_table, page_size, page_rows: Map each index `p` to
            `page_table[t, p // page_size] * page_size + p % page_size`, where `t` is
            `page_rows[row]`, or the row.
        output_raw_idx: A buffer like `output_idx`, for the indices before the page table.
        keep_first, keep_last: So many of the window's first and last columns rank ahead of the
            other numbers, among themselves by column. Together they may not exceed `topk`.
        block_size: A power of two up to 128. Above 1, selects blocks of so many columns, each
            worth its best. Indices and `keep_*` then count blocks, from the window's start.
        lengths: In place of `end`: each window's length, from its start.
        relative: Indices count from the window's start, before any offset.
        stream: The CUDA stream to run on. The default is the input library's current stream.

    Returns:
        `values` and `indices`, arrays of the input's library and device.

    Example:
        >>> scores = np.float32([[1, 3, 0, 3], [5, 2, 9, 9]])
        >>> values, indices = ds.topk(scores, 2, sorted=True)
        >>> values.tolist(), indices.tolist()
        ([[3.0, 3.0], [9.0, 9.0]], [[1, 3], [2, 3]])
        >>> ds.topk(scores, 2, end=np.int32([4, 1]), idx_oob_fill_value=-1).indices.tolist()
        [[1, 3], [0, -1]]
    """
    if hint is not None:
        raise ValueError(f"hint is a {type(hint).__name__}; it must be None")
    arrays = {
        "input": input,
        "begin": begin,
        "end": end,
        "lengths": lengths,
        "output_idx": output_idx,
        "output_val": output_val,
        "output_raw_idx": output_raw_idx,
        "output_idx_offset": output_idx_offset,
        "page_rows": page_rows,
        "page_table": page_table,
    }
    scalars = {
        "topk": topk,
        "sorted": sorted,
        "sorted_index": sorted_index,
        "indices_type": indices_type,
        "idx_oob_fill_value": idx_oob_fill_value,
        "value_oob_fill_value": value_oob_fill_value,
        "return_value": return_value,
        "abort_when_nan_found": abort_when_nan_found,
        "largest": largest,
        "nan_rank": nan_rank,
        "page_size": page_size,
        "keep_first": keep_first,
        "keep_last": keep_last,
        "block_size": block_size,
        "relative": relative,
    }
    result: TopK = run(_TOPK, arrays, scalars, stream)
    return result


_NO_SCALARS = ("input", "topk", "begin", "end", "lengths", "hint", "stream", *ARRAYS)
# The other options, and their defaults. Saved programs rely on their order.
SCALARS = {
    n: p.default for n, p in inspect.signature(topk).parameters.items() if n not in _NO_SCALARS
}
_STRINGS = ("indices_type", "nan_rank")
_NUMBERS = ("topk", *(name for name in SCALARS if name not in _STRINGS))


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


def run_selection(
    function: Function, arrays: dict[str, Any], options: Mapping[str, Any], kind: Any, **given: Any
) -> TopK:
    """Runs a function on its own arrays and `given` scalars, and on options of a `kind`."""
    more, scalars, stream = split(options, kind)
    result: TopK = run(function, arrays | more, scalars | given, stream)
    return result


def selection(
    leading: Callable[[Shape], Shape], dtype: str | None, *, by_row: tuple[str, ...],
    by_row_number: tuple[str, ...] = (), numbers: tuple[str, ...] = (),
    strings: tuple[str, ...] = (), **rest: Any,
) -> Function:  # fmt: skip
    """Describes a function that takes these options, and returns a `TopK`.

    `leading` gives the results' leading axes from the first array's shape.
    """

    def results(arrays: dict[str, Any], scalars: dict[str, Any]) -> Results:
        shape = *leading(tuple(arrays[by_row[0]].shape)), scalars["topk"]
        made: Results = {"output_idx": (shape, index_type(scalars["indices_type"] or "int64"))}
        return made | {"output_val": (shape, dtype)} if scalars["return_value"] else made

    return Function(
        results=results,
        by_row=(*by_row, "output_idx_offset"),
        by_row_number=(*by_row_number, "page_rows", "page_table"),
        outputs=("output_val", "output_idx", "output_raw_idx"),
        returns=TopK,
        numbers=_NUMBERS + numbers,
        strings=_STRINGS + strings,
        **rest,
    )


def rows(shape: Shape) -> Shape:
    return shape[:-1]


def _topk(call: Call, topk: Any, **options: Any) -> TopK:
    return with_outputs(call, checked(call, Role(), call.arrays, topk, options), select_given)


_TOPK = selection(
    rows, None, name="topk", operation=_topk, by_row=("input", "begin", "end", "lengths")
)
