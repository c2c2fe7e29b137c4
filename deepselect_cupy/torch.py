"""`torch.topk` and the indexer, in the forms that autograd and `torch.compile` understand."""

from typing import Any

import torch
from torch.autograd import forward_ad

from ._core.checks import axis_with, flag
from ._core.layout import contiguous_strides
from ._runtime.call import eager as _eager
from ._runtime.operators import torch as _operators  # noqa: F401  (a saved program needs them)
from ._score.in_torch import check_tensor as _check_tensor
from ._score.in_torch import indexer_scores, indexer_topk
from ._topk import any_axis as _any_axis

__all__ = ["indexer_scores", "indexer_topk", "topk"]
_NAMES = ("input", "dim")
indexer_scores.__module__ = indexer_topk.__module__ = __name__  # for pickles


def _select(input: Any, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Any, Any]:
    nan_rank = "first" if largest else "last"
    scalars = {"k": k, "axis": dim, "largest": largest, "sorted": sorted, "nan_rank": nan_rank}
    values, indices = _eager(_any_axis.TORCH.operation, {"input": input}, scalars, None)
    return values, indices


def _fake(input: Any, k: int, dim: int, largest: bool, sorted: bool) -> tuple[Any, Any]:
    shape = list(input.shape)
    torch._check(k >= 0, lambda: f"k is {k}; it must not be negative")
    torch._check(k <= shape[dim], lambda: f"k is {k}; it must be at most {input.shape[dim]}")
    shape[dim] = k
    return input.new_empty(shape), input.new_empty(shape, dtype=torch.int64)


def _save(ctx: Any, inputs: tuple[Any, ...], output: tuple[Any, Any]) -> None:
    ctx.shape, ctx.dim = inputs[0].shape, inputs[2]
    ctx.save_for_backward(output[1])


def _backward(ctx: Any, values: Any, _indices: Any) -> tuple[Any, ...]:
    (indices,) = ctx.saved_tensors
    return values.new_zeros(ctx.shape).scatter(ctx.dim, indices, values), None, None, None, None


def _batched(_info: Any, dims: tuple[Any, ...], input: Any, k: int, dim: int, *order: bool) -> Any:
    return _operator(input.movedim(dims[0], 0), k, dim + (dim >= 0), *order), (0, 0)


_operator = torch.library.custom_op(
    "deepselect_cupy::topk",
    _select,
    mutates_args=(),
    schema="(Tensor input, SymInt k, int dim, bool largest, bool sorted) -> (Tensor, Tensor)",
)
_operator.register_fake(_fake)
_operator.register_autograd(_backward, setup_context=_save)
_operator.register_vmap(_batched)


def _with_traced_k(
    input: torch.Tensor, k: torch.Tensor, dim: int, largest: bool, sorted: bool
) -> tuple[torch.Tensor, torch.Tensor]:
    """torch.jit.trace would record the operator's k as a constant, but it keeps a script's."""
    values, indices = torch.ops.deepselect_cupy.topk(input, int(k), dim, largest, sorted)
    return values, indices


def _is_unobserved(input: Any) -> bool:
    """Whether nothing in torch would act on the operator, whose dispatch outlasts the call."""
    return (
        not torch.compiler.is_compiling()
        and type(input) is torch.Tensor
        and (input.is_cuda or input.is_cpu)
        and not (input.requires_grad and torch.is_grad_enabled())
        and not input.is_neg()
        and forward_ad._current_level < 0
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._len_torch_dispatch_stack()
        and not torch._C._len_torch_function_stack()
        and not torch._C._is_tracing()
    )


def _of_dtensor(input: Any, k: Any, dim: int, largest: bool, sorted: bool) -> Any:
    """Gathers the axis to select along and keeps any other sharding, as torch does."""
    from torch.distributed.tensor import DTensor, Replicate

    mesh, shape = input.device_mesh, list(input.shape)
    placements = [
        placement
        if placement.is_shard() and not placement.is_shard(dim % len(shape))
        else Replicate()
        for placement in input.placements
    ]
    found = topk(input.redistribute(mesh, placements).to_local(), k, dim, largest, sorted)
    if shape:
        shape[dim] = k
    layout = {"shape": torch.Size(shape), "stride": contiguous_strides(tuple(shape), 1)}
    return torch.return_types.topk(
        [DTensor.from_local(part, mesh, placements, **layout) for part in found]
    )


def topk(
    input: Any, k: Any, dim: int = -1, largest: bool = True, sorted: bool = True, *, out: Any = None
) -> Any:
    """`torch.topk`, with equal values ranked by lowest index. NaN is the largest value.

    Returns:
        A `torch.return_types.topk` of `values` and int64 `indices`.

    Example:
        >>> import torch
        >>> from deepselect_cupy.torch import topk
        >>> topk(torch.tensor([5, 1, 7]), 2).indices
        tensor([2, 0])
    """
    if type(k) is not int and isinstance(k, torch.Tensor) and not torch.jit.is_tracing():
        k = k.item()
    if out is not None:
        return _into(out, topk(input, k, dim, largest, sorted))
    if _is_unobserved(input) and input.dim():
        return torch.return_types.topk(_select(input, k, dim, flag("largest", largest), sorted))
    _check_tensor("input", input)
    source = input if input.dim() else input[None]
    # Where sizes are symbols, `_fake` checks them.
    if not torch.compiler.is_compiling() and not any(
        isinstance(size, torch.SymInt | torch.Tensor) for size in (k, *source.shape)
    ):
        axis_with(k, dim, tuple(source.shape), _NAMES)
        largest, sorted = flag("largest", largest), flag("sorted", sorted)
    if hasattr(type(input), "to_local"):
        return _of_dtensor(input, k, dim, largest, sorted)
    if (
        torch._C._are_functorch_transforms_active()
        or forward_ad.unpack_dual(source).tangent is not None
    ):
        # A custom operator has no derivative for torch.func or in forward mode, but gather has.
        indices = _operator(source.detach(), k, dim, largest, sorted)[1]
        values = source.gather(dim, indices)
    elif isinstance(k, torch.Tensor):
        values, indices = torch.jit.script(_with_traced_k)(source, k, dim, largest, sorted)
    else:
        values, indices = _operator(source, k, dim, largest, sorted)
    if not input.dim() and k:
        values, indices = values[0], indices[0]
    return torch.return_types.topk((values, indices))


def _into(out: Any, found: Any) -> Any:
    dtypes = [getattr(buffer, "dtype", type(buffer).__name__) for buffer in out]
    if dtypes != [found.values.dtype, torch.int64]:
        raise TypeError(f"out holds {dtypes}; it must hold {[found.values.dtype, torch.int64]}")
    return torch.return_types.topk(
        [buffer.resize_(part.shape).copy_(part) for buffer, part in zip(out, found, strict=True)]
    )
