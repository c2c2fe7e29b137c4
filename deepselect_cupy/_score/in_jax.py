"""The indexer's functions with gradients, which `deepselect_cupy.jax` offers."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from .._topk import TopK
from . import autodiff, indexer

Options = dict[str, Any]


@functools.partial(jax.custom_jvp, nondiff_argnums=(0,))
def _constant(name: str, scale: Any) -> Any:
    return scale


def _refuse(name: str, *_: Any) -> Any:
    raise autodiff.no_derivative(name)


_constant.defjvp(_refuse)


def _differentiable(
    compute: Callable[[Any, Options], Any], columns: Callable[[Any, Any, Options], Any],
    operands: tuple[Any, Any, Any], options: Options,
) -> Any:  # fmt: skip
    """`columns(result, operands, options)` gives the keys of the scores that `compute` gives."""
    arrays = {name: jnp.asarray(x) for name, x in options.items() if hasattr(x, "__dlpack__")}
    arrays |= {name: _constant(name, arrays[name]) for name in autodiff.SCALES if name in arrays}
    scalars = {name: x for name, x in options.items() if name not in arrays}

    def forward(operands: Any, arrays: Options) -> tuple[Any, Any]:
        autodiff.check(operands[0], scalars)
        result = compute(operands, arrays | scalars)
        saved = arrays | {"indices": columns(result, operands, arrays | scalars)}
        return result, (operands, {name: saved.get(name) for name in autodiff.SAVED})

    def backward(residuals: Any, grad: Any) -> tuple[Any, None]:
        operands, saved = residuals
        grads = autodiff.pull_back(
            grad.values if isinstance(grad, TopK) else grad, operands, saved,
            scalars.get("candidate_block_size", 8), scalars.get("workspace_bytes"),
            jnp.take_along_axis, jnp.arange,
        )  # fmt: skip
        return tuple(grads), None

    function = jax.custom_vjp(lambda operands, arrays: compute(operands, arrays | scalars))
    function.defvjp(forward, backward)
    return function(jax.tree.map(jnp.asarray, operands), arrays)


def indexer_scores(q: Any, k: Any, weights: Any, **options: Any) -> Any:
    """`deepselect_cupy.indexer_scores`, which `jax.grad` and `jax.vjp` can differentiate.

    It takes the same arguments, and has derivatives with respect to `q`, `k` and `weights`.

    Example:
        >>> import jax
        >>> from deepselect_cupy.jax import indexer_scores
        >>> q, k = jax.numpy.full((1, 1, 1), 2, "float16"), jax.numpy.float16([[3], [-5]])
        >>> jax.grad(lambda k: indexer_scores(q, k, None).sum())(k).tolist()
        [[2.0], [0.0]]
    """
    return _differentiable(
        lambda operands, given: indexer.indexer_scores(*operands, **given),
        lambda _result, _operands, given: given.get("indices"),
        (q, k, weights),
        options,
    )


def indexer_topk(q: Any, k: Any, weights: Any, topk: int, **options: Any) -> TopK:
    """`deepselect_cupy.indexer_topk`, whose `values` `jax.grad` and `jax.vjp` can differentiate.

    It takes the same arguments, and has derivatives with respect to `q`, `k` and `weights`.

    Example:
        >>> import jax
        >>> from deepselect_cupy.jax import indexer_topk
        >>> q, k = jax.numpy.full((1, 1, 1), 2, "float16"), jax.numpy.float16([[3], [5]])
        >>> jax.grad(lambda k: indexer_topk(q, k, None, 1).values.sum())(k).tolist()
        [[0.0], [2.0]]
    """

    def compute(operands: tuple[Any, Any, Any], given: Options) -> TopK:
        return indexer.indexer_topk(*operands, topk, **given)

    if not options.get("return_value", True):
        return compute(jax.tree.map(jnp.asarray, (q, k, weights)), options)
    found: TopK = _differentiable(
        compute,
        lambda top, operands, given: autodiff.columns_of(top.indices, operands, topk, given),
        (q, k, weights),
        options,
    )
    return found
