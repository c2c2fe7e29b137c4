"""Top-k along any axis of any real dtype, as NumPy, torch and JAX define theirs."""

import functools
from typing import Any

from .._core import checks as check
from .._core.layout import Layout, Tensor
from .._runtime import copies
from .._runtime.function import Function, Results
from .._runtime.trace import Call
from . import TopK
from .api import SCALARS
from .checks import Role, checked
from .select import select_given, with_outputs


def _flat(call: Call, source: Tensor) -> Tensor:
    axes = len(source.shape)
    if not source.layout.merged(axes):
        source = copies.contiguous(call, source)
    return Tensor(source.address, source.layout.merged(axes) or source.layout)


def _along_axis(axis_name: str, call: Call, k: Any, axis: Any, **options: Any) -> TopK:
    name, source = next(iter(call.arrays.items()))
    check.array(name, source.layout, check.REALS)
    if axis is None and axis_name == "axis":
        source, axis = _flat(call, source), 0
    axis = check.axis_with(k, axis, source.shape, (name, axis_name))
    is_last = axis == len(source.shape) - 1
    arrays = (call.arrays if is_last else {}) | {name: source.swapped(axis)}
    options = SCALARS | options | {"value_oob_fill_value": 0}
    if given := call.arrays.get("output_idx"):  # by an operator
        options["indices_type"] = given.dtype
    request = checked(call, Role(name, "k", check.REALS), arrays, k, options)
    select = functools.partial(select_given, spreads=True)
    if is_last:
        return with_outputs(call, request, select)

    names = "output_val", "output_idx"
    rows = {n: copies.scratch(call, getattr(request.operands, n).layout) for n in names}
    select(call, request.on(**rows))
    for each, tensor in rows.items():
        found = tensor.swapped(axis)
        wanted = Layout.contiguous(found.shape, found.dtype, call.device)
        copies.copy(call, found, call.output(each, wanted))
    return TopK._make(map(call.result, names))


def _results(arrays: dict[str, Any], scalars: dict[str, Any]) -> Results:
    (array,), axis = arrays.values(), scalars["axis"]
    shape = [0] if axis is None else list(array.shape)
    shape[axis or 0] = scalars["k"]
    return {"output_val": (tuple(shape), None), "output_idx": (tuple(shape), "int64")}


def _can_batch(arrays: dict[str, Any], scalars: dict[str, Any]) -> bool:
    (array,), axis = arrays.values(), scalars["axis"]
    return axis is not None and (axis == -1 or axis % len(array.shape) > 0)


def _described(name: str, array: str, axis_name: str) -> Function:
    """`array` and `axis_name` are what the function calls these arguments."""
    return Function(
        name=name,
        operation=functools.partial(_along_axis, axis_name),
        results=_results,
        by_row=(array,),
        outputs=("output_val", "output_idx"),
        returns=TopK,
        numbers=("k", "axis", "largest", "sorted"),
        strings=("nan_rank",),
        can_batch=_can_batch,
    )


ARRAY_API = _described("top_k", "a", "axis")
JAX, TORCH = _described("jax_top_k", "operand", "axis"), _described("torch_topk", "input", "dim")
