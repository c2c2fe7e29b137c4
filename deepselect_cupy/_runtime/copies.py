"""Copies between any two layouts, into memory that a graph or a tracer knows of."""

import math

import numpy as np

from .._core.layout import Layout, Tensor, merged_axes
from .._core.sizes import divide_up
from .._core.symbols import apply
from . import params
from .launch import Launch
from .sources import copy_kernel
from .trace import Call

_THREADS = params.constant("common/copy.cu", "kThreads")
_TILE_SHIFT = params.constant("common/copy.cu", "kTileShift")
_TILE = 1 << _TILE_SHIFT
KERNELS = tuple(copy_kernel(element_bytes=size) for size in (1, 2, 4, 8))


def _on_host(source: Tensor, target: Tensor) -> None:
    np.copyto(target.numpy(), source.numpy())


def _width_shift(width: int, height: int, transposes: bool) -> int:
    """A tile is square if it transposes and else flat, as far as the array fills it."""
    wanted = (
        max(_TILE_SHIFT // 2, _TILE_SHIFT - (height - 1).bit_length())
        if transposes
        else _TILE_SHIFT
    )
    return min(wanted, (width - 1).bit_length())


def _tiles(width: int, height: int, shift: int) -> int:
    return divide_up(width, 1 << shift) * divide_up(height, _TILE >> shift)


def copy(call: Call, source: Tensor, target: Tensor) -> None:
    assert source.dtype == target.dtype, "a copy converts nothing"
    if 0 in source.shape:
        return
    if not call.gpu:
        call.do(_on_host, source, target)
        return
    # Each is a size and both strides, from the target's innermost axis outwards.
    long = (a for a in zip(source.shape, source.strides, target.strides, strict=True) if a[0] > 1)
    axes = merged_axes(sorted(long, key=lambda axis: -axis[2]))[::-1]
    axes += [(1, 0, 0)] * (2 - len(axes))
    inner = min(range(len(axes)), key=lambda i: abs(axes[i][1]) or math.inf)
    if inner:
        axes.insert(1, axes.pop(inner))
    sizes, source_strides, target_strides = zip(*axes, strict=True)
    shift = apply(_width_shift, sizes[0], sizes[1], bool(inner))
    fields = {
        "source": source.address, "target": target.address, "sizes": sizes, "axes": len(axes),
        "source_strides": source_strides, "target_strides": target_strides,
        "width_shift": shift, "transposes": bool(inner),
    }  # fmt: skip
    kernel = copy_kernel(element_bytes=source.item_size)
    blocks = apply(_tiles, sizes[0], sizes[1], shift) * math.prod(sizes[2:])
    launch = Launch(kernel, blocks, _THREADS, (_TILE + _TILE // 64) * source.item_size)
    call.launch(launch, params.of(kernel.source).pack(fields))


def scratch(call: Call, layout: Layout) -> Tensor:
    """A contiguous array of that shape and dtype, in the workspace."""
    packed = Layout.contiguous(layout.shape, layout.dtype, call.device)
    return Tensor(call.workspace.take(math.prod(packed.shape) * packed.item_size), packed)


def contiguous(call: Call, source: Tensor) -> Tensor:
    copy(call, source, target := scratch(call, source.layout))
    return target
