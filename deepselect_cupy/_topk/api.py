"""The public `topk`: checks a call, makes its outputs, and hands it to the host or the GPU."""

from typing import Any, Literal

from .._core.layout import Layout, View
from .._runtime import driver as _cuda
from .._runtime import views as _views
from .._runtime.libraries import Library
from . import TopK
from . import gpu as _gpu
from . import host as _host
from .checks import INT32_MAX, NAMES, NO_VALUE, checked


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
    value_oob_fill_value: float = NO_VALUE,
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
    library, handle, source, scope = _views.first("input", input, stream)
    arrays = (output_idx, output_val, begin, end, output_idx_offset, page_rows, None, page_table)
    options = (
        topk, sorted, sorted_index, indices_type, idx_oob_fill_value, value_oob_fill_value,
        return_value, abort_when_nan_found, largest, nan_rank, page_size, None,
    )  # fmt: skip
    if scope is None:
        return run(library, handle, input, source, arrays, options)
    with scope:
        return run(library, handle, input, source, arrays, options)


def run(
    library: Library,
    stream: int | None,
    input: Any,
    source: View,
    arrays: tuple[Any, ...],
    options: tuple[Any, ...],
) -> TopK:
    """`arrays` are the rest of NAMES, and `options` are SCALARS. The stream must be current."""
    address, layout, _ = source
    addresses: list[int] = [address, 0, 0, 0, 0, 0, 0, 0, 0]
    layouts: list[Layout | None] = [layout, None, None, None, None, None, None, None, None]
    views, borrows = {0: source}, not library.has_streams
    for place, array in enumerate(arrays, 1):
        if array is not None:
            view, borrowed = _views.other(NAMES[place], array, library, layout.device, stream)
            addresses[place], layouts[place], _ = view
            views[place] = view
            borrows |= borrowed
    call = checked(library, tuple(layouts), options)
    if call.aliasing.pairs:
        call.aliasing.check(addresses)

    indices, values = arrays[0], arrays[1]
    if call.make_indices:
        addresses[1], indices = call.make_indices()
    if call.make_values:
        addresses[2], values = call.make_values()
    if stream is None:
        _host.select(call.request, addresses)
    else:
        for place in call.copied:
            addresses[place], copy = library.contiguous(views[place])
            views[-1 - place] = copy
        gpu = _cuda.gpu(layout.device)
        _gpu.select(call.request, addresses, library, gpu, stream)
        if borrows:
            gpu.hold(views, stream)
    if not library.has_streams:
        values = library.result(values, input) if call.make_values else values
        indices = library.result(indices, input) if call.make_indices else indices
    return tuple.__new__(TopK, (values, indices))
