"""NumPy's arrays."""

from typing import Any

import numpy as np

from ..._core.layout import HOST, View
from .base import Library, numpy_layout


class NumPy(Library):
    def device(self, array: Any) -> int:
        return HOST

    def download(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def view(self, array: Any, stream: int | None) -> View:
        if np.ma.is_masked(array):
            raise BufferError("it has masked elements; replace them first, with its `filled`")
        layout = numpy_layout(array.shape, array.strides, array.dtype, HOST, array.flags.writeable)
        return array.ctypes.data, layout, array
