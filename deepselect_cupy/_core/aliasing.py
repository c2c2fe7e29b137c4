"""An output may interleave with a call's other arrays, but share no byte with them."""

from collections.abc import Collection, Iterator

import numpy as np

from .layout import Tensor

Named = tuple[str, Tensor]


def suspects(arrays: dict[str, Tensor], outputs: Collection[str]) -> Iterator[tuple[Named, Named]]:
    """The outputs and the other arrays whose spans meet."""
    for output in filter(outputs.__contains__, arrays):
        start, stop = arrays[output].span()
        for other, tensor in arrays.items():
            low, high = tensor.span()
            # One guard, and not one for each order in which the two may lie in memory.
            if other != output and (start < high) & (low < stop):
                yield (output, arrays[output]), (other, tensor)


def coincide(a: Tensor, b: Tensor) -> bool:
    """Whether two arrays of one shape are the same elements."""
    axes = zip(a.shape, a.strides, b.strides, strict=True)
    return (
        a.dtype == b.dtype and a.address == b.address and all(n == 1 or s == t for n, s, t in axes)
    )


def check(output: Named, other: Named) -> None:
    if np.shares_memory(output[1].numpy(), other[1].numpy()):
        raise ValueError(f"{output[0]} overlaps {other[0]}; it must have memory of its own")
