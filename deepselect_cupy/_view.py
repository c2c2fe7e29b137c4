"""An array of any library, reduced to its address and layout."""

from types import SimpleNamespace
from typing import Any, NamedTuple

import ml_dtypes  # noqa: F401  (teaches NumPy the name "bfloat16")
import numpy as np

HOST = -1


class View(NamedTuple):
    address: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]  # bytes
    dtype: str
    item_size: int
    device: int  # a GPU's ordinal, or HOST
    writable: bool
    owner: Any  # keeps the memory alive

    def numpy(self) -> np.ndarray:
        """The same memory as a NumPy array. Only a host view's may be read."""
        if 0 in self.shape:
            return np.empty(self.shape, self.dtype)
        interface = {
            "version": 3,
            "data": (self.address, not self.writable),
            "shape": self.shape,
            "strides": self.strides,
            "typestr": f"V{self.item_size}",
        }
        holder = SimpleNamespace(__array_interface__=interface, owner=self.owner)
        return np.asarray(holder).view(self.dtype)

    def has_contiguous_rows(self) -> bool:
        return self.strides[-1] == self.item_size or self.shape[-1] == 1 or 0 in self.shape


def contiguous_strides(shape: tuple[int, ...], item_size: int) -> tuple[int, ...]:
    strides = []
    for size in reversed(shape):
        strides.append(item_size)
        item_size *= size
    return tuple(reversed(strides))


def device_name(device: int) -> str:
    return "the host" if device == HOST else f"GPU {device}"
