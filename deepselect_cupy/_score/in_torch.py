"""The indexer's functions with gradients, which `deepselect_cupy.torch` offers."""

import functools
from typing import Any

import torch

from .._runtime.libraries.torch import records_gradient
from .._topk import TopK
from . import autodiff, indexer

# The arguments that autograd saves or returns, and that no other library's array can therefore be.
_IN_AUTOGRAD = ("k", "weights", *autodiff.SAVED, "out", "output_val", "output_idx")


def _take(array: Any, indices: Any, axis: int) -> Any:
    return torch.take_along_dim(array, indices.long(), axis)


class _Gradient(torch.autograd.Function):  # type: ignore[misc]
    """Gives scores that are already computed their gradient."""

    @staticmethod
    def forward(ctx: Any, scores: Any, block_size: int, workspace_bytes: Any, *saved: Any) -> Any:
        ctx.block_size, ctx.workspace_bytes = block_size, workspace_bytes
        ctx.save_for_backward(*saved)
        return scores.detach()

    @staticmethod
    def backward(ctx: Any, grad: Any) -> tuple[Any, ...]:
        q, k, weights, *rest = ctx.saved_tensors
        if torch.is_grad_enabled() and not torch.compiler.is_compiling():
            raise RuntimeError("create_graph is true, but the indexer has no second derivative")
        grads = autodiff.pull_back(
            grad, (q, k, weights), dict(zip(autodiff.SAVED, rest, strict=True)), ctx.block_size,
            ctx.workspace_bytes, _take, functools.partial(torch.arange, device=q.device),
        )  # fmt: skip
        return None, None, None, *grads, *[None] * len(rest)


def check_tensor(name: str, array: Any) -> None:
    if not isinstance(array, torch.Tensor):
        raise TypeError(f"{name} is a {type(array).__name__}; it must be a torch tensor")


def _operands(q: Any, k: Any, weights: Any) -> tuple[Any, Any, Any]:
    """Under autocast, `q` and `k` are cast as those of a matrix product are."""
    check_tensor("q", q)
    if torch.is_autocast_enabled(q.device.type) and q.dtype.itemsize > 1:
        check_tensor("k", k)
        dtype = torch.get_autocast_dtype(q.device.type)
        return q.to(dtype), k.to(dtype), weights
    return q, k, weights


def _is_wanted(operands: tuple[Any, Any, Any], options: dict[str, Any]) -> bool:
    """Whether a gradient is asked for. It raises if there is none to give."""
    for name in autodiff.SCALES:
        if records_gradient([options.get(name)]):
            raise autodiff.no_derivative(name)
    if wanted := records_gradient(operands):
        autodiff.check(operands[0], options)
        arrays = options | {"k": operands[1], "weights": operands[2]}
        for name in _IN_AUTOGRAD:
            if arrays.get(name) is not None:
                check_tensor(name, arrays[name])
    return wanted


def _with_gradient(scores: Any, operands: tuple[Any, Any, Any], options: dict[str, Any]) -> Any:
    settings = options.get("candidate_block_size", 8), options.get("workspace_bytes")
    return _Gradient.apply(scores, *settings, *operands, *[options.get(n) for n in autodiff.SAVED])


def indexer_scores(q: Any, k: Any, weights: Any, **options: Any) -> Any:
    """`deepselect_cupy.indexer_scores`, with gradients for `q`, `k` and `weights`.

    It takes the same arguments. Under autocast, `q` and `k` are cast to its dtype.

    Example:
        >>> import torch
        >>> from deepselect_cupy.torch import indexer_scores
        >>> q, k = torch.tensor([[[2.0]]]), torch.tensor([[3.0], [-5.0]], requires_grad=True)
        >>> indexer_scores(q, k, None).sum().backward()
        >>> k.grad.tolist()
        [[2.0], [0.0]]
    """
    operands = _operands(q, k, weights)
    is_wanted = _is_wanted(operands, options)
    with torch.no_grad():
        scores = indexer.indexer_scores(*operands, **options)
    return _with_gradient(scores, operands, options) if is_wanted else scores


def indexer_topk(q: Any, k: Any, weights: Any, topk: int, **options: Any) -> TopK:
    """`deepselect_cupy.indexer_topk`, whose `values` carry gradients to `q`, `k` and `weights`.

    It takes the same arguments. Under autocast, `q` and `k` are cast to its dtype.

    Example:
        >>> import torch
        >>> from deepselect_cupy.torch import indexer_topk
        >>> q, k = torch.tensor([[[2.0]]]), torch.tensor([[3.0], [5.0]], requires_grad=True)
        >>> indexer_topk(q, k, None, 1).values.sum().backward()
        >>> k.grad.tolist()
        [[0.0], [2.0]]
    """
    operands = _operands(q, k, weights)
    is_wanted = options.get("return_value", True) and _is_wanted(operands, options)
    found = indexer.indexer_topk(*operands, topk, **options)
    if not is_wanted:
        return found
    columns = autodiff.columns_of(found.indices, operands, topk, options)
    values = _with_gradient(found.values, operands, options | {"indices": columns})
    return TopK(values, found.indices)
