"""A `Function` inside a computation of JAX: one custom call, whose attribute describes the rest.

The attribute is JSON, so that a computation means the same in any process that loads it.
"""

import contextlib
import functools
import json
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from ..._core.layout import HOST, Layout
from ..._core.symbols import Trace
from .. import driver, xla
from ..function import FUNCTIONS, Function
from ..libraries.jax import Jax
from ..libraries.raw import RawArray, RawArrays, RawArraysOnStream
from ..programs import replay
from ..trace import Call, trace_call
from . import traceable

_TARGET = "deepselect_cupy"
_NO_SCOPE = contextlib.nullcontext()
Arrays = dict[str, Any]


@functools.cache
def _library(stream: int | None) -> RawArrays:
    return RawArrays() if stream is None else RawArraysOnStream(stream)


@functools.lru_cache(maxsize=4096)
def _parsed(text: bytes, stream: int | None) -> tuple[Any, Arrays, list[Layout], dict[str, Any]]:
    name, arrays, scalars = json.loads(text)
    device = HOST if stream is None else driver.device_of(stream)
    layouts = [Layout.contiguous(tuple(shape), dtype, device) for _, shape, dtype in arrays]
    # XLA's buffers have no objects, so any RawArray stands for each.
    named = {
        each[0]: RawArray(0, layout, None) for each, layout in zip(arrays, layouts, strict=True)
    }
    return FUNCTIONS[name].operation, named, layouts, scalars


def _execute(text: bytes, addresses: list[int], stream: int | None) -> None:
    operation, arrays, layouts, scalars = _parsed(text, stream)
    views = [(address, layout, None) for address, layout in zip(addresses, layouts, strict=True)]
    gpu, context = (None, None) if stream is None else driver.place(layouts[0].device, stream)
    with context or _NO_SCOPE:
        key = operation, _library(stream), gpu, *arrays
        replay(trace_call, key, stream, arrays, views, scalars)


xla.register(_TARGET, _execute)


def _check(function: Function, arrays: Arrays, scalars: dict[str, Any]) -> None:
    """Raises what an eager call would. It takes none of the steps."""
    layouts = (Layout.contiguous(a.shape, a.dtype.name, HOST) for a in arrays.values())
    views = [
        (i << 48, layout._replace(writable=False), None) for i, layout in enumerate(layouts, 1)
    ]
    Call(Trace(), Jax(), None, HOST, None).run(function.operation, arrays, views, scalars)


def _custom_call(function: Function, scalars: dict[str, Any], arrays: Arrays) -> Arrays:
    operands = {name: arrays[name] for name in function.arrays if name in arrays}
    first_dtype = operands[function.arrays[0]].dtype
    results = {
        name: jax.ShapeDtypeStruct(shape, jax.dtypes.canonicalize_dtype(dtype or first_dtype))
        for name, (shape, dtype) in function.results(operands, scalars).items()
    }
    described = [(name, a.shape, a.dtype.name) for name, a in (operands | results).items()]
    text = json.dumps([function.name, described, scalars], default=lambda number: number.item())
    made = jax.ffi.ffi_call(_TARGET, list(results.values()))(*operands.values(), call=text)
    # In shard_map, this gives the results the operands' varying axes. XLA compiles it to nothing.
    varying = jnp.stack([jnp.any(a.ravel()[:0].astype(bool)) for a in operands.values()]).any()
    made = (jnp.where(True, a, varying.astype(a.dtype)) for a in made)
    return dict(zip(results, made, strict=True))


def _batched(
    function: Function, scalars: dict[str, Any], size: int, mapped: list[Arrays], arrays: Arrays
) -> tuple[Arrays, dict[str, bool]]:
    """One call on all the rows if they are independent, and otherwise a loop."""
    (has_axis,) = mapped
    each = {
        name: jax.ShapeDtypeStruct(a.shape[1:] if has_axis[name] else a.shape, a.dtype)
        for name, a in arrays.items()
    }
    results = function.results(each, scalars)
    can_batch = function.can_batch(each, scalars) and all(
        name in function.by_row or (name in function.shared and not has_axis[name])
        for name in arrays
    )
    if not can_batch:
        moving = {name: a for name, a in arrays.items() if has_axis[name]}
        made = jax.lax.map(lambda operands: _mappable(function, scalars, arrays | operands), moving)
        return made, dict.fromkeys(made, True)

    leading = each[function.arrays[0]].shape[:-1]

    def joined(name: str, a: Any) -> Any:
        a = a if has_axis[name] else jnp.broadcast_to(a, (size, *a.shape))
        if a.ndim == 1:  # one setting for all of a call's rows
            return jnp.repeat(a, math.prod(leading))
        if not leading and name not in ("indices", function.arrays[0]):
            return a.reshape(size)
        return jax.lax.collapse(a, 0, 2) if leading else a

    rows = {name: joined(name, a) if name in function.by_row else a for name, a in arrays.items()}
    made = _mappable(function, scalars, rows)
    made = {name: a.reshape(size, *results[name][0]) for name, a in made.items()}
    return made, dict.fromkeys(made, True)


def _mappable(function: Function, scalars: dict[str, Any], arrays: Arrays) -> Arrays:
    call = jax.custom_batching.custom_vmap(
        lambda operands: _custom_call(function, scalars, operands)
    )
    call.def_vmap(functools.partial(_batched, function, scalars))
    made: Arrays = call(arrays)
    return made


def run(function: Function, arrays: Arrays, scalars: dict[str, Any], stream: Any) -> Any:
    scalars = traceable(scalars, stream)
    given = {name: jnp.asarray(a) for name, a in arrays.items() if a is not None}
    _check(function, given, scalars)
    if function.draws_entropy(given, scalars):
        raise ValueError("seed is None; a computation of JAX is pure, so it needs seed or uniform")
    call = jax.custom_jvp(lambda operands: _mappable(function, scalars, operands))

    def derivative(primals: tuple[Arrays], _: Any) -> tuple[Arrays, Arrays]:
        made = call(*primals)
        if any(jnp.issubdtype(a.dtype, jnp.floating) for a in made.values()):
            raise TypeError(
                f"{function.name} has no derivative; pass its operands through "
                "jax.lax.stop_gradient, or use a function of deepselect_cupy.jax"
            )
        return made, {name: np.zeros(a.shape, jax.dtypes.float0) for name, a in made.items()}

    call.defjvp(derivative)
    return function.returned(call(given))
