"""`jax.lax.top_k`, for use inside `jit`, `vmap`, `grad` and `shard_map`."""

import functools
from typing import Any

import jax
from jax.experimental.buffer_callback import buffer_callback

from ._core import dlpack as _dlpack
from ._core.checks import REALS, array, axis_with
from ._core.layout import HOST, Layout
from ._runtime.libraries import Part
from ._topk import any_axis as _any_axis

__all__ = ["top_k"]
_NAMES = ("operand", "axis")


def _callback(context: Any, outputs: Any, operand: Any) -> None:
    # XLA orders the callback on its stream, so the buffers need no stream of their own.
    source, values, indices = (Part(*_dlpack.view(a, None)) for a in (operand, *outputs))
    arrays = {"operand": source, "output_val": values, "output_idx": indices}
    stream = None if source.layout.device == HOST else context.stream
    _any_axis.select(arrays, values.layout.shape[-1], -1, "axis", True, True, "first", stream)


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def _select(operand: Any, k: int) -> tuple[Any, Any]:
    shape = (*operand.shape[:-1], k)
    results = jax.ShapeDtypeStruct(shape, operand.dtype), jax.ShapeDtypeStruct(shape, "int32")
    made = buffer_callback(_callback, results, vmap_method="expand_dims")(operand)
    # In shard_map, this gives the results the operand's varying axes. XLA compiles it to nothing.
    like = operand[..., :k]
    values, indices = (jax.numpy.where(True, a, like.astype(a.dtype)) for a in made)
    return values, indices


def _select_jvp(k: int, primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    values, indices = _select(*primals, k)
    moved = jax.numpy.take_along_axis(*tangents, indices, -1)
    return (values, indices), (moved, jax.custom_derivatives.zero_from_primal(indices))


_select.defjvp(_select_jvp)
_compiled = jax.jit(_select, static_argnums=1)


def top_k(operand: Any, k: int) -> tuple[Any, Any]:
    """The `k` largest along the last axis, best first, and their int32 indices.

    Equal values rank by lowest index. Every NaN is the largest value, and -0 equals +0.
    """
    operand = jax.numpy.asarray(operand)
    array("operand", Layout.contiguous((), operand.dtype.name, HOST), REALS)
    axis_with(k, -1, operand.shape, _NAMES)
    if k == 0 or operand.size == 0:
        return operand[..., :k], jax.numpy.zeros_like(operand[..., :k], "int32")
    values, indices = _compiled(operand, int(k))
    return values, indices
