"""Memory that the package already has a view of."""

from typing import Any, NamedTuple

from ..._core.layout import Layout, Shape, View
from .. import driver
from .base import Allocator, Library


class RawArray(NamedTuple):
    """Memory of the package's own, passed where an array is expected."""

    address: int
    layout: Layout
    owner: Any


class RawArrays(Library):
    def device(self, array: RawArray) -> int:
        return array.layout.device

    def view(self, array: RawArray, stream: int | None) -> View:
        return array

    def lend(self, array: RawArray, gpu: driver.Gpu, stream: int) -> View:
        return array

    def give_back(self, view: View, gpu: driver.Gpu, stream: Any) -> None:
        """Whoever made the RawArray keeps its memory in the order of the call's stream."""


class RawArraysOnStream(RawArrays):
    """Serves calls on one stream. Making it CuPy's current one is slow, so only allocation does."""

    def __init__(self, stream: int) -> None:
        self._stream = stream

    def allocator(self, dtype_name: str, device: int) -> Allocator:
        on_current = super().allocator(dtype_name, device)

        def allocate(shape: Shape, strides: Shape) -> tuple[int, Any]:
            with self.on_stream(device, self._stream):
                return on_current(shape, strides)

        return allocate
