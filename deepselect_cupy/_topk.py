"""The public `topk`: checks a call, makes its outputs, and hands it to the host or the GPU."""

import math
from typing import Any, Literal, NamedTuple

from . import _arguments, _cuda, _gpu, _host
from ._arguments import FLOATS, INTEGERS, Arrays, integer
from ._request import Options, Rows
from ._view import HOST, View

_INT32_MAX = 2**31 - 1
_INDEX_MAX = {"int32": _INT32_MAX, "int64": 2**63 - 1}


class TopK(NamedTuple):
    """Each row's selected elements and their columns, both of shape `[..., topk]`."""

    values: Any
    indices: Any


def get_stride_requirement() -> tuple[int, int]:
    """The input and output row strides, in bytes, whose multiples are fastest.

    For code ported from DeepSelect. Nothing requires them.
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
    idx_oob_fill_value: int = _INT32_MAX,
    value_oob_fill_value: float = -math.inf,
    return_value: bool = True,
    abort_when_nan_found: bool = True,
    *,
    largest: bool = True,
    nan_rank: Literal["first", "last"] | None = None,
    output_val: Any = None,
    page_table: Any = None,
    page_size: int | None = None,
    page_rows: Any = None,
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
        sorted_index: Return them by ascending column.
        hint: Must be None.
        output_idx, output_val: Buffers to write and return, of any row stride.
        output_idx_offset: One integer a row, added to its indices.
        idx_oob_fill_value, value_oob_fill_value: What follows a window shorter than `topk`.
        return_value: If false, `values` is None.
        abort_when_nan_found: If false, a row with NaN gets the first index 0x3F3F3F3F and the
            first value NaN. If true, NaN aborts the kernel, or on the host raises ValueError.
        largest: If false, select the smallest.
        nan_rank: "first" or "last": NaN is no error, and ranks ahead of or behind every number.
        page_table, page_size, page_rows: Map each index `p` to
            `page_table[t, p // page_size] * page_size + p % page_size`, where `t` is
            `page_rows[row]`, or the row.
        stream: The CUDA stream to run on. The default is the input library's current stream.

    Returns:
        `values` and `indices`, arrays of the input's library and device.
    """
    library, device = _arguments.locate("input", input)
    if device == HOST:
        if stream is not None:
            raise ValueError("stream was given, but input is on the host; it must be None")
        handle = None
    else:
        _cuda.require_cupy()
        handle = library.current_stream(device)
        if stream is not None and (wanted := _arguments.stream_handle(stream)) != handle:
            # Outputs must be allocated on the stream that writes them, so make it the current one.
            with library.on_stream(device, wanted):
                return _topk(
                    input, topk, sorted, begin, end, indices_type, sorted_index, hint, output_idx,
                    output_idx_offset, idx_oob_fill_value, value_oob_fill_value, return_value,
                    abort_when_nan_found, largest=largest, nan_rank=nan_rank, output_val=output_val,
                    page_table=page_table, page_size=page_size, page_rows=page_rows,
                )  # fmt: skip

    arrays = Arrays(library, device, handle)
    source = arrays.view_located("input", input, FLOATS, library)
    if not source.shape or source.shape[-1] > _INT32_MAX:
        raise ValueError(f"input has shape {source.shape}; it must be [..., n] with n < 2**31")
    k = integer("topk", topk, 0, _INT32_MAX)
    if sorted and sorted_index:
        raise ValueError("sorted and sorted_index are both true; choose one order")
    if hint is not None:
        raise ValueError(f"hint is a {type(hint).__name__}; it must be None")
    if nan_rank not in (None, "first", "last"):
        raise ValueError(f'nan_rank is {nan_rank!r}; it must be "first", "last" or None')
    if output_val is not None and not return_value:
        raise ValueError("output_val was given, but return_value is false; drop one of them")

    leading = source.shape[:-1]
    shape = (*leading, k)
    index_types = INTEGERS if indices_type is None else (_arguments.index_type(indices_type),)
    indices = values = None
    if output_idx is not None:
        indices = arrays.output("output_idx", output_idx, index_types, shape)
        index_type = indices.dtype
    else:
        index_type = library.default_index_type() if indices_type is None else index_types[0]
    if output_val is not None:
        values = arrays.output("output_val", output_val, (source.dtype,), shape)
    per_row = (
        arrays.per_row("begin", begin, leading),
        arrays.per_row("end", end, leading),
        arrays.per_row("output_idx_offset", output_idx_offset, leading),
        arrays.per_row("page_rows", page_rows, leading),
    )
    table, page_size = _page_table(arrays, page_table, page_size, page_rows)
    if indices or values:
        names = ("input", "output_idx", "output_val", "page_table", "begin", "end", "output_idx_offset", "page_rows")
        given = dict(zip(names, (source, indices, values, table, *per_row), strict=True))
        for name, output in (("output_idx", indices), ("output_val", values)):
            if output:
                _arguments.check_apart(name, output, given)
    most = _INDEX_MAX[index_type]
    options = Options(
        k,
        bool(largest),
        bool(sorted),
        nan_rank or ("abort" if abort_when_nan_found else "mark"),
        integer("idx_oob_fill_value", idx_oob_fill_value, -most - 1, most),
        _arguments.float_bits("value_oob_fill_value", value_oob_fill_value, source.dtype),
        table,
        page_size,
    )

    indices = indices or library.empty(shape, index_type, device)
    if return_value:
        values = values or library.empty(shape, source.dtype, device)
    if 0 in shape:
        pass
    elif handle is None:
        _host.select(Rows(source, indices, values, *per_row), options)
    else:
        if not source.has_contiguous_rows():
            source = library.contiguous(source)
        gpu = _cuda.gpu(device)
        _gpu.select(Rows(source, indices, values, *per_row), options, gpu, handle)
        if arrays.borrowed:
            gpu.hold(arrays.borrowed, handle)
    if values and output_val is None:
        output_val = library.result(values, input)
    return TopK(output_val, library.result(indices, input) if output_idx is None else output_idx)


_topk = topk  # inside the function, its own name is an argument


def _page_table(arrays: Arrays, table: Any, size: Any, rows: Any) -> tuple[View | None, int]:
    if table is None:
        if size is not None or rows is not None:
            raise ValueError(f"{'page_rows' if size is None else 'page_size'} needs a page_table")
        return None, 1
    view = arrays.view("page_table", table, ("int32",))
    if len(view.shape) != 2:
        raise ValueError(f"page_table has shape {view.shape}; it must be [tables, pages]")
    return view, integer("page_size", size, 1, _INT32_MAX)
