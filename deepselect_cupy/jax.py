"""`jax.lax.top_k` and the indexer, for use inside `jit`, `vmap`, `grad` and `shard_map`."""

import functools
import operator
from typing import Any

import jax

from ._core.checks import REALS, array, axis_with
from ._core.layout import HOST, Layout
from ._runtime.operators import jax as _operators
from ._score.in_jax import indexer_scores, indexer_topk
from ._topk import any_axis as _any_axis

__all__ = ["indexer_scores", "indexer_topk", "top_k"]
_NAMES = ("operand", "axis")
indexer_scores.__module__ = indexer_topk.__module__ = __name__  # for pickles


@functools.partial(jax.custom_jvp, nondiff_argnums=(1, 2))
def _select(operand: Any, k: int, axis: int) -> tuple[Any, Any]:
    scalars = {"k": k, "axis": axis, "largest": True, "sorted": True, "nan_rank": "first"}
    values, indices = _operators.run(_any_axis.JAX, {"operand": operand}, scalars, None)
    return values, indices.astype("int32")


def _select_jvp(k: int, axis: int, primals: tuple[Any], tangents: tuple[Any]) -> tuple[Any, Any]:
    values, indices = _select(*primals, k, axis)
    moved = jax.numpy.take_along_axis(*tangents, indices, axis)
    return (values, indices), (moved, jax.custom_derivatives.zero_from_primal(indices))


_select.defjvp(_select_jvp)


@functools.partial(jax.jit, static_argnums=(1, 2))
def _compiled(operand: Any, k: int, axis: int) -> Any:
    """On an explicit mesh, it gathers the axis to select along, and keeps any other sharding."""
    sharding = jax.typeof(operand).sharding if hasattr(jax.sharding, "reshard") else None
    if sharding is None or not any(parts := list(sharding.spec)):
        return _select(operand, k, axis)
    parts[axis] = None
    spec = jax.sharding.PartitionSpec(*parts)
    select = jax.shard_map(
        lambda shard: _select(shard, k, axis), mesh=sharding.mesh, out_specs=spec
    )
    return select(jax.sharding.reshard(operand, sharding.update(spec=spec)))


def top_k(operand: Any, k: int, *, axis: int = -1) -> tuple[Any, Any]:
    """The `k` largest along an axis, best first, and their int32 indices.

    Equal values rank by lowest index. Every NaN is the largest value, and -0 equals +0.

    Example:
        >>> import jax
        >>> from deepselect_cupy.jax import top_k
        >>> jax.jit(lambda x: top_k(x, 2)[1])(jax.numpy.array([5, 1, 7])).tolist()
        [2, 0]
    """
    operand = jax.numpy.asarray(operand)
    array("operand", Layout.contiguous((), operand.dtype.name, HOST), REALS)
    k = operator.index(k) if hasattr(k, "__dlpack__") else k
    axis = axis_with(k, axis, operand.shape, _NAMES)
    values, indices = _compiled(operand, int(k), axis - operand.ndim)
    return values, indices
