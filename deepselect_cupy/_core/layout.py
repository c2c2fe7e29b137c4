"""An array of any library, reduced to its address and layout."""

from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

HOST = -1
Shape = tuple[int, ...]


class Layout(NamedTuple):
    """All of an array but its address."""

    shape: Shape
    strides: Shape  # bytes
    dtype: str
    item_size: int
    device: int  # a GPU's ordinal, or HOST
    writable: bool = True

    @classmethod
    def contiguous(cls, shape: Shape, dtype: str, device: int) -> "Layout":
        item_size = np.dtype(dtype).itemsize
        return cls(shape, contiguous_strides(shape, item_size), dtype, item_size, device)

    def has_contiguous_rows(self) -> bool:
        return bool(self.strides[-1] == self.item_size or self.shape[-1] == 1 or 0 in self.shape)

    def merged(self, axes: int) -> "Layout | None":
        """The layout with its first `axes` axes as one, or None if no stride spans them all."""
        first, *others = merged_axes(zip(self.shape[:axes], self.strides, strict=False)) or [(1, 0)]
        shape, strides = (first[0], *self.shape[axes:]), (first[1], *self.strides[axes:])
        return None if others else self._replace(shape=shape, strides=strides)

    def overlaps_itself(self) -> bool:
        span = self.item_size
        for stride, size in sorted(zip(map(abs, self.strides), self.shape, strict=True)):
            if size > 1 and stride < span:
                return 0 not in self.shape
            span += stride * (size - 1)
        return False

    def numpy(self, address: int) -> np.ndarray:
        """The memory at `address` as a NumPy array, which may be read only if it is the host's."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        interface = {
            "version": 3,
            "data": (address, not self.writable),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"V{self.item_size}",
        }
        return np.asarray(SimpleNamespace(__array_interface__=interface)).view(self.dtype)


class Tensor(NamedTuple):
    """An array in memory. Kernels take it as a `Strided` of cuda_src/common/array.cuh."""

    address: int
    layout: Layout

    @property
    def shape(self) -> Shape:
        return self.layout.shape

    @property
    def strides(self) -> Shape:
        return self.layout.strides

    @property
    def dtype(self) -> str:
        return self.layout.dtype

    @property
    def item_size(self) -> int:
        return self.layout.item_size

    def viewed(self, shape: Iterable[int], strides: Iterable[int], offset: int = 0) -> "Tensor":
        layout = Layout(tuple(shape), tuple(strides), *self.layout[2:])
        return Tensor(self.address + offset, layout)

    def rows(self, first: int, count: int, axis: int, step: int = 1) -> "Tensor":
        shape, strides = list(self.shape), list(self.strides)
        shape[axis], strides[axis] = count, strides[axis] * step
        return self.viewed(shape, strides, first * self.strides[axis])

    def split(self, leading: Shape, axis: int = 0) -> "Tensor":
        """A view in which one axis becomes two."""
        shape, strides = list(self.shape), list(self.strides)
        shape[axis : axis + 1] = leading
        strides.insert(axis, leading[1] * strides[axis])
        return self.viewed(shape, strides)

    def swapped(self, axis: int) -> "Tensor":
        """A view in which `axis` and the last axis change places."""
        shape, strides = list(self.shape), list(self.strides)
        for sizes in (shape, strides):
            sizes[axis], sizes[-1] = sizes[-1], sizes[axis]
        return self.viewed(shape, strides)

    def column(self, index: int) -> "Tensor":
        """A view of one index along the last axis."""
        return self.viewed(self.shape[:-1], self.strides[:-1], index * self.strides[-1])

    def span(self) -> tuple[int, int]:
        """The address of the first byte, and of the one past the last."""
        start, stop = self.address, self.address + self.item_size
        for stride, size in zip(self.strides, self.shape, strict=True):
            if stride < 0:
                start += stride * (size - 1)
            else:
                stop += stride * (size - 1)
        return start, stop

    def numpy(self) -> np.ndarray:
        return self.layout.numpy(self.address)


# An address, its layout, and whatever keeps the memory alive.
View = tuple[int, Layout, Any]


def contiguous_strides(shape: Shape, item_size: int) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(item_size)
        item_size *= size
    return tuple(reversed(strides))


def merged_axes(axes: Iterable[Shape]) -> list[Shape]:
    """Joins neighbouring axes wherever one stride can step through both, in each of some arrays.

    An axis is its size, and then its stride in each array. The outermost comes first.
    """
    merged: list[Shape] = []
    for size, *strides in axes:
        if merged and size == 1:
            continue
        if merged and (merged[-1][0] == 1 or merged[-1][1:] == tuple(size * s for s in strides)):
            size *= merged.pop()[0]
        merged.append((size, *strides))
    return merged


def device_name(device: int) -> str:
    return "the host" if device == HOST else f"GPU {device}"
