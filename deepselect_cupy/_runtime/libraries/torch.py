"""torch's tensors."""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

from ..._core import dlpack
from ..._core.layout import HOST, Layout, Shape, View
from .base import Allocator, Library


@functools.lru_cache(maxsize=4096)
def _torch_layout(shape: Shape, strides: Shape, dtype: Any, device: int) -> Layout:
    size, name = dtype.itemsize, str(dtype).removeprefix("torch.")
    return Layout(tuple(shape), tuple(s * size for s in strides), name, size, device)


class Torch(Library):
    """Reads the fields that DLPack would export: that is faster, and allows `requires_grad`."""

    has_streams = knows_graphs = True

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]

    def device(self, array: Any) -> int:
        if array.is_cuda or array.is_cpu:
            return int(array.get_device())
        raise BufferError(f"it is on {array.device}, not the host or an NVIDIA GPU")

    def current_stream(self, device: int) -> int:
        # What torch.cuda.current_stream wraps, without building a Stream.
        return int(self._torch._C._cuda_getCurrentRawStream(device))

    def view(self, array: Any, stream: int | None) -> View:
        device = array.get_device() if array.is_cuda else self.device(array)
        if array.is_neg():
            raise BufferError("its negation is pending; pass its resolve_neg()")
        layout = _torch_layout(array.shape, array.stride(), array.dtype, device)
        return array.data_ptr(), layout, array

    def export(self, array: Any, stream: int | None) -> View:
        return dlpack.view(array.detach(), stream)

    def allocator(self, dtype_name: str, device: int) -> Allocator:
        empty, dtype = self._torch.empty_strided, getattr(self._torch, dtype_name)
        place = self._torch.device("cpu" if device == HOST else f"cuda:{device}")

        def allocate(shape: Shape, strides: Shape) -> tuple[int, Any]:
            array = empty(shape, strides, dtype=dtype, device=place)
            return array.data_ptr(), array

        return allocate

    @contextlib.contextmanager
    def on_stream(self, device: int, stream: int) -> Iterator[None]:
        cuda = self._torch.cuda
        with cuda.stream(
            cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)
        ):
            yield
