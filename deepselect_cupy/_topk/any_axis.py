"""Top-k along any axis of any real dtype, as NumPy, torch and JAX define theirs."""

from typing import Any

from .._core import checks as check
from .._core.layout import Tensor
from .._runtime.call import run
from .._runtime.trace import Call
from . import TopK
from .checks import Role, checked
from .options import SCALARS
from .select import select_given


def _along_axis(call: Call, k: Any, axis: Any, axis_name: str, **options: Any) -> TopK:
    name, (address, layout) = next(iter(call.arrays.items()))
    axis = check.axis_with(k, axis, layout.shape, (name, axis_name))
    arrays = call.arrays | {name: Tensor(address, layout.swapped(axis))}
    options = SCALARS | options | {"value_oob_fill_value": 0}
    request = checked(call, Role(name, "k", check.REALS), arrays, k, options)
    result = select_given(call, request, input=name)
    if axis == len(layout.shape) - 1:
        return result
    return TopK._make(call.do(call.library.swapped, each, axis) for each in result)


def select(
    arrays: dict[str, Any], k: Any, axis: Any, axis_name: str, largest: Any, sorted: Any,
    nan_rank: str, stream: Any = None,
) -> TopK:  # fmt: skip
    """`arrays` has the input, under the caller's name for it, and then any outputs."""
    scalars = {
        "k": k, "axis": axis, "axis_name": axis_name,
        "largest": largest, "sorted": sorted, "nan_rank": nan_rank,
    }  # fmt: skip
    result: TopK = run(_along_axis, arrays, scalars, stream)
    return result
