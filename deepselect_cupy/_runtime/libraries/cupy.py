"""CuPy's arrays."""

from typing import Any

import numpy as np

from ..._core.layout import View
from .base import Library, numpy_layout


class CuPy(Library):
    has_streams = True

    def device(self, array: Any) -> int:
        return int(array.data.device_id)

    def download(self, array: Any) -> np.ndarray:
        return np.asarray(array.get())

    def view(self, array: Any, stream: int | None) -> View:
        data = array.data
        if data.ptr % array.itemsize:
            raise BufferError("its elements are not aligned")
        return (
            data.ptr,
            numpy_layout(array.shape, array.strides, array.dtype, data.device_id, True),
            array,
        )
