"""Top-k along any axis of any real dtype, as NumPy, torch and JAX define theirs."""

from typing import Any

from .._core import checks as check
from .._core.layout import Layout, Tensor
from .._runtime import copies
from .._runtime.call import eager
from .._runtime.trace import Call
from . import TopK
from .checks import Role, checked
from .options import SCALARS
from .select import select_given, with_outputs


def _flat(call: Call, source: Tensor) -> Tensor:
    axes = len(source.shape)
    if not source.layout.merged(axes):
        source = copies.contiguous(call, source)
    return Tensor(source.address, source.layout.merged(axes) or source.layout)


def _along_axis(call: Call, k: Any, axis: Any, axis_name: str, **options: Any) -> TopK:
    name, source = next(iter(call.arrays.items()))
    check.array(name, source.layout, check.REALS)
    if axis is None and axis_name == "axis":
        source, axis = _flat(call, source), 0
    axis = check.axis_with(k, axis, source.shape, (name, axis_name))
    is_last = axis == len(source.shape) - 1
    arrays = (call.arrays if is_last else {}) | {name: source.swapped(axis)}
    options = SCALARS | options | {"value_oob_fill_value": 0}
    request = checked(call, Role(name, "k", check.REALS), arrays, k, options)
    if is_last:
        return with_outputs(call, request, select_given)

    names = "output_val", "output_idx"
    rows = {n: copies.scratch(call, getattr(request.operands, n).layout) for n in names}
    select_given(call, request.on(**rows))
    for each, tensor in rows.items():
        found = tensor.swapped(axis)
        wanted = Layout.contiguous(found.shape, found.dtype, call.device)
        copies.copy(call, found, call.output(each, wanted))
    return TopK._make(map(call.result, names))


def select(
    arrays: dict[str, Any], k: Any, axis: Any, axis_name: str, largest: Any, sorted: Any,
    nan_rank: str, stream: Any = None,
) -> TopK:  # fmt: skip
    """`arrays` has the input, under the caller's name for it, and then any outputs."""
    scalars = {
        "k": k, "axis": axis, "axis_name": axis_name,
        "largest": largest, "sorted": sorted, "nan_rank": nan_rank,
    }  # fmt: skip
    result: TopK = eager(_along_axis, arrays, scalars, stream)
    return result
