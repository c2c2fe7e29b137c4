"""An array of any library, reduced to its address and layout."""

import itertools
import math
from types import SimpleNamespace
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

HOST = -1
Shape = tuple[int, ...]


class Layout(NamedTuple):
    """All of an array but its address. Calls with equal layouts share their checks and plans."""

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
        return self.strides[-1] == self.item_size or self.shape[-1] == 1 or 0 in self.shape

    def swapped(self, axis: int) -> "Layout":
        """With `axis` and the last exchanged."""
        shape, strides = list(self.shape), list(self.strides)
        for sizes in (shape, strides):
            sizes[axis], sizes[-1] = sizes[-1], sizes[axis]
        return self._replace(shape=tuple(shape), strides=tuple(strides))

    def merged(self, axes: int) -> "Layout | None":
        """With its first `axes` axes as one, if a single stride can step through them."""
        long = [pair for pair in zip(self.shape[:axes], self.strides, strict=False) if pair[0] > 1]
        if any(outer != size * inner for (_, outer), (size, inner) in itertools.pairwise(long)):
            return None
        shape = math.prod(self.shape[:axes]), *self.shape[axes:]
        return self._replace(
            shape=shape, strides=(long[-1][1] if long else 0, *self.strides[axes:])
        )

    def reach(self) -> tuple[int, int]:
        """The first byte and the one past the last, relative to the address."""
        steps = [stride * (size - 1) for stride, size in zip(self.strides, self.shape, strict=True)]
        return sum(s for s in steps if s < 0), sum(s for s in steps if s > 0) + self.item_size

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


# An address, its layout, and whatever keeps the memory alive.
View = tuple[int, Layout, Any]


def contiguous_strides(shape: Shape, item_size: int) -> Shape:
    strides = []
    for size in reversed(shape):
        strides.append(item_size)
        item_size *= size
    return tuple(reversed(strides))


def device_name(device: int) -> str:
    return "the host" if device == HOST else f"GPU {device}"
