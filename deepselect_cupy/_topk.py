"""The public `topk`: checks a call, makes its outputs, and hands it to the host or the GPU."""

import math
from typing import Any, Literal, NamedTuple

from . import _cuda, _gpu, _host
from ._arguments import stream_handle
from ._call import INT32_MAX, NAMES, checked
from ._layout import HOST, Layout, View, device_name
from ._libraries import Library, library_of

_NO_VALUE = -math.inf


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
    idx_oob_fill_value: int = INT32_MAX,
    value_oob_fill_value: float = _NO_VALUE,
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
    if hint is not None:
        raise ValueError(f"hint is a {type(hint).__name__}; it must be None")
    library = library_of("input", input)
    arrays = (output_idx, output_val, begin, end, output_idx_offset, page_rows, page_table)
    options = (
        topk, sorted, sorted_index, indices_type, idx_oob_fill_value, value_oob_fill_value,
        return_value, abort_when_nan_found, largest, nan_rank, page_size,
        None if value_oob_fill_value is _NO_VALUE else repr(value_oob_fill_value),
    )  # fmt: skip
    try:
        device = library.device(input)
        if device == HOST:
            if stream is not None:
                raise ValueError("stream was given, but input is on the host; it must be None")
            current = handle = None
        else:
            _cuda.require_cupy()
            current = library.current_stream(device)
            handle = current if stream is None else stream_handle(stream)
        source = library.view(input, handle)
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"input cannot be used: {error}") from error
    if handle is None or handle == current:
        return _run(library, handle, input, source, arrays, options)
    with library.on_stream(device, handle):  # outputs belong to the stream that writes them
        return _run(library, handle, input, source, arrays, options)


def _view(
    name: str, array: Any, library: Library, device: int, stream: int | None
) -> tuple[View, bool]:
    """A view on the input's device, and whether its memory could be reused under the kernel."""
    own = library_of(name, array)
    try:
        if (found := own.device(array)) != device:
            raise BufferError(f"it is on {device_name(found)}, and input on {device_name(device)}")
        if (
            stream is None
            or own is library
            or not own.has_streams
            or own.current_stream(device) == stream
        ):
            return own.view(array, stream), not own.has_streams
        return own.export(array, stream), True
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be used: {error}") from error


def _run(
    library: Library,
    stream: int | None,
    input: Any,
    source: View,
    arrays: tuple[Any, ...],
    options: tuple[Any, ...],
) -> TopK:
    address, layout, _ = source
    addresses: list[int] = [address, 0, 0, 0, 0, 0, 0, 0]
    layouts: list[Layout | None] = [layout, None, None, None, None, None, None, None]
    views, borrows = [source], not library.has_streams
    for place, array in enumerate(arrays, 1):
        if array is not None:
            view, borrowed = _view(NAMES[place], array, library, layout.device, stream)
            addresses[place], layouts[place], _ = view
            views.append(view)
            borrows |= borrowed
    call = checked(library, tuple(layouts), options)
    if call.neighbours:
        call.check_apart(layouts, addresses)

    indices, values = arrays[0], arrays[1]
    if call.make_indices:
        addresses[1], indices = call.make_indices()
    if call.make_values:
        addresses[2], values = call.make_values()
    if stream is None:
        _host.select(call.request, addresses)
    else:
        if call.copies_input:
            addresses[0], _copy = library.contiguous(source)
        gpu = _cuda.gpu(layout.device)
        _gpu.select(call.request, addresses, gpu, stream)
        if borrows:
            gpu.hold(views, stream)
    if not library.has_streams:
        values = library.result(values, input) if call.make_values else values
        indices = library.result(indices, input) if call.make_indices else indices
    return tuple.__new__(TopK, (values, indices))
