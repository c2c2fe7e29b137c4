"""NumPy's arrays."""

from typing import Any

from ..._core.layout import HOST, View
from .base import Library, numpy_layout


class NumPy(Library):
    def device(self, array: Any) -> int:
        return HOST

    def view(self, array: Any, stream: int | None) -> View:
        layout = numpy_layout(array.shape, array.strides, array.dtype, HOST, array.flags.writeable)
        return array.ctypes.data, layout, array
