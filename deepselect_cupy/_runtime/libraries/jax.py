"""JAX's arrays."""

import sys
from typing import Any

import numpy as np

from ..._core import dlpack
from ..._core.layout import View
from .base import Library


class Jax(Library):
    """JAX has no current stream and no writable arrays, so CuPy's stand in until the end."""

    converts_results = True

    def __init__(self) -> None:
        self._jax = sys.modules["jax"]

    def device(self, array: Any) -> int:
        if isinstance(array, self._jax.core.Tracer):
            raise BufferError(
                "JAX is tracing it; inside jit, vmap and grad, use deepselect_cupy.jax"
            )
        return super().device(array)

    def view(self, array: Any, stream: int | None) -> View:
        address, layout, owner = dlpack.view(array, stream)
        return address, layout._replace(writable=False), owner

    def has_int64(self) -> bool:
        return bool(self._jax.config.jax_enable_x64)

    def result(self, made: Any, like: Any) -> Any:
        (device,) = like.devices()
        if isinstance(made, np.ndarray):
            return self._jax.device_put(made, device)
        if made.size == 0:
            return self._jax.numpy.empty(made.shape, made.dtype, device=device)
        with made.device:
            return self._jax.dlpack.from_dlpack(made)
