"""JAX's arrays."""

import sys
from typing import Any

import numpy as np

from ..._core import dlpack
from ..._core.layout import View
from .. import driver
from .base import Library


class Jax(Library):
    """JAX has no current stream and no writable arrays, so CuPy's stand in until the end."""

    converts_results = True

    def __init__(self) -> None:
        self._jax = sys.modules["jax"]

    def is_traced(self, kind: type) -> bool:
        return issubclass(kind, self._jax.core.Tracer)

    def view(self, array: Any, stream: int | None) -> View:
        # Without a stream, JAX waits on the host until the array is ready.
        address, layout, owner = dlpack.view(array, None if stream == dlpack.UNORDERED else stream)
        return address, layout._replace(writable=False), owner

    def lend(self, array: Any, gpu: driver.Gpu, stream: int) -> View:
        """XLA may still be reading an earlier result, whose memory is back in CuPy's pool."""
        from ..xla import compute_stream

        address, layout, _ = self.view(array, stream)  # a capsule that is held forbids donation
        gpu.order(theirs := compute_stream(*array.devices()), stream)
        return address, layout, theirs

    def give_back(self, view: View, gpu: driver.Gpu, stream: Any) -> None:
        """XLA reuses and donates memory in its stream's order."""
        gpu.order(stream, view[2])

    def download(self, array: Any) -> np.ndarray:
        return np.asarray(array)

    def placed(self, array: np.ndarray, like: Any) -> Any:
        return self.result(np.array(array), like)  # JAX may share the memory that it is given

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
