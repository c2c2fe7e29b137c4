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

    -0 equals +0, denormals are kept, and values come back bit for bit. An argument with one integer
    for each row is an int32 or int64 array on the input's device. It is flat, with the rows in C
    order, or shaped like the input's leading axes. A bad argument raises a TypeError or a
    ValueError before anything is launched.

    Args:
        input: `[..., n]` bfloat16, float16 or float32, from CuPy, torch, JAX, NumPy or any DLPack
            producer. `n` must be under 2**31, though the whole array may be larger or empty. It is
            not copied if its last axis is contiguous.
        topk: How many to select from each row: 0 or more. Above 4096, a slower path selects them.
        sorted: Return them best first.
        begin, end: One integer for each row. Only the row's window, the columns `[begin, end)`,
            competes. Both are clamped to `[0, n]`, and the window is empty if `end <= begin`.
        indices_type: int32 or int64, as any library's dtype or its name. The default is that of
            `output_idx`, and else int64, or int32 in JAX without 64-bit mode.
        sorted_index: Return them by ascending column, as happens anyway without `sorted`. Passing
            both is an error.
        hint: Must be None. It holds its place in DeepSelect's signature.
        output_idx, output_val: Buffers to write and return. They may have any row stride, but their
            last axis must be contiguous. They must be writable, which JAX's arrays are not, and
            share no byte with another argument. Nothing outside their `topk` columns is touched.
        output_idx_offset: One integer for each row, which is added to its indices, but not to its
            fill.
        idx_oob_fill_value, value_oob_fill_value: The fill, which follows the elements of a window
            that is shorter than `topk`. An index also becomes the fill if it lies outside the page
            table or does not fit `indices_type`. Its slot then keeps the element's value.
        return_value: If false, `values` is None.
        abort_when_nan_found: If true, a NaN in a window aborts the kernel, or on the host raises a
            ValueError. If false, that row's first index is 0x3F3F3F3F, its first value is NaN, and
            the rest is fill.
        largest: If false, select the smallest.
        nan_rank: With "first" or "last", NaN is no error, and ranks ahead of or behind every
            number. With "skip", NaN is never selected, and a row that is left short gets the fill.
        page_table, page_size, page_rows: The table is int32 `[tables, pages]`. After its offset,
            each index `p` becomes `page_table[t, p // page_size] * page_size + p % page_size`.
            There `t` is `page_rows[row]`, or without that, the row's own number.
        output_raw_idx: A buffer like `output_idx`. It gets the indices after the offset, and before
            the page table.
        keep_first, keep_last: So many of the window's first and last columns rank ahead of the
            others, and among themselves by column. They count toward `topk`, so their sum may not
            exceed it. They keep their values, and a NaN among them is treated as any other.
        block_size: A power of two up to 128. Above 1, the call selects blocks of so many columns,
            each worth its best element. The last block may be short. Indices and `keep_*` then
            count blocks, from the window's start.
        lengths: In place of `end`: each window's length, counted from its clamped `begin`.
        relative: Indices count from the window's start, before any offset.
        stream: A CuPy or torch stream, anything with `__cuda_stream__`, or a raw handle. The
            default is the current stream of the input's library.

    Returns:
        `values` and `indices`, both `[..., topk]`, in the input's library and on its device.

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
