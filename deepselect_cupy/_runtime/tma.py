"""Describes arrays to Hopper's tensor memory accelerator."""

import functools
import operator
from typing import Any

from .._core.layout import Tensor
from .launch import VECTOR_BYTES
from .trace import Call


def _steps(tensor: Tensor) -> tuple[int, ...]:
    """The strides, with a harmless one for an axis that is never stepped along."""
    *outer, inner = tensor.strides
    return *(
        s if size > 1 else 1 << 20 for size, s in zip(tensor.shape, outer, strict=False)
    ), inner


def can_read(tensor: Tensor) -> bool:
    *outer, inner = _steps(tensor)
    aligned = functools.reduce(operator.or_, outer, tensor.address) % VECTOR_BYTES == 0
    return bool(
        aligned and inner == tensor.item_size and all(n > 0 for n in (*outer, *tensor.shape))
    )


def tensor_map(call: Call, vectors: Tensor, rows: int, ahead: bool = True) -> dict[str, Any]:
    """A tensor map of `[page, vector, dimension]`, in boxes of 128 bytes of so many vectors."""
    (pages, count, dimension), (page_step, step, size) = vectors.shape, _steps(vectors)
    sizes, steps = (dimension * size, count, pages), (step, page_step if pages > 1 else step)
    shape = sizes, steps, (128, rows, 1), ahead
    return {"bytes": call.do(call.gpu.tensor_map, vectors.address, *shape, stand_in=b"")}
