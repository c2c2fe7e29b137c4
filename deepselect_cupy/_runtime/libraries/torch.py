"""torch's tensors."""

import contextlib
import functools
import sys
import warnings
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from ..._core.layout import HOST, Layout, Shape, View
from .. import driver
from .base import Allocator, Library, require_version

_PER_THREAD_STREAM = 2


@functools.lru_cache(maxsize=4096)
def _torch_layout(shape: Shape, strides: Shape, dtype: Any, device: int) -> Layout:
    size, name = dtype.itemsize, str(dtype).removeprefix("torch.")
    return Layout(tuple(shape), tuple(s * size for s in strides), name, size, device)


def records_gradient(arrays: Iterable[Any]) -> bool:
    """Whether torch's autograd follows any of the arrays now. Dynamo traces this."""
    torch = sys.modules.get("torch")
    if torch is None or not torch.is_grad_enabled():
        return False
    # Most are None, for which torch's own `isinstance` is slow.
    return any(isinstance(a, torch.Tensor) and a.requires_grad for a in arrays if a is not None)


def warn_of_gradient(name: str) -> None:
    warnings.warn(
        f"{name} returns no gradient, though an input requires one. deepselect_cupy.torch has the "
        "functions that do. If none is wanted, detach the inputs or use torch.no_grad().",
        stacklevel=4,
    )


class Torch(Library):
    """Reads the fields that DLPack would export: that is faster, and allows `requires_grad`."""

    has_streams = True

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]
        require_version(self._torch, "2.3", "its tensors need")
        self._own_captures = functools.lru_cache(maxsize=16)(self._is_own_capture)

    def is_traced(self, kind: Any) -> bool:
        return kind.__torch_dispatch__ is not self._torch.Tensor.__torch_dispatch__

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
        if not (address := array.data_ptr()) and 0 not in layout.shape:
            raise BufferError("it has no memory of its own, as under torch.func.functionalize")
        return address, layout, array

    def lend(self, array: Any, gpu: driver.Gpu, stream: int) -> View:
        view = self.view(array, None)
        gpu.order(self.current_stream(view[1].device), stream)
        return view

    def note_write(self, array: Any) -> None:
        self._torch.autograd.graph.increment_version(array)

    def _is_own_capture(self, capture_id: int, device: int) -> bool:
        """torch has no query for it, but serves its own captures from pools of their own."""
        cuda, probe = self._torch.cuda, self._torch.empty(1, device=f"cuda:{device}")
        return cuda.get_allocator_backend() != "native" or any(
            0 <= probe.data_ptr() - segment["address"] < segment["total_size"]
            for segment in cuda.memory_snapshot()
            if any(segment["segment_pool_id"])
        )

    def keeps_memory_for(self, capture_id: int, device: int) -> bool:
        return self._own_captures(capture_id, device)

    def allocator(self, dtype_name: str, device: int) -> Allocator:
        """Allocates as Inductor's code does, which takes half the time of `torch.empty_strided`."""
        torch, dtype = self._torch, getattr(self._torch, dtype_name)
        empty = getattr(
            torch._C._dynamo.guards, f"_empty_strided_{'cpu' if device == HOST else 'cuda'}"
        )

        def allocate(shape: Shape, strides: Shape) -> tuple[int, Any]:
            if device != HOST and torch._C._cuda_getDevice() != device:
                with torch.cuda.device(device):
                    return allocate(shape, strides)
            array = empty(shape, strides, dtype)
            return array.data_ptr(), array

        return allocate

    def version(self, array: Any) -> int | None:
        return None if array.is_inference() else int(array._version)

    def download(self, array: Any) -> np.ndarray:
        """NumPy's bfloat16 is unknown to torch, so it goes as bits."""
        if array.dtype != self._torch.bfloat16:
            return np.asarray(array.numpy(force=True))
        return self.download(array.detach().view(self._torch.int16)).view("bfloat16")

    def upload(self, target: Any, array: np.ndarray) -> None:
        bits = self._torch.from_numpy(
            np.require(array, None, ["C", "W"]).view(f"i{array.itemsize}")
        )
        with self._torch.inference_mode():  # in which the target may have been made
            target.view(bits.dtype).copy_(bits)

    def move_rows(self, buffer: Any, first: int, rows: Any) -> None:
        with self._torch.inference_mode():
            buffer[first : first + len(rows)] = buffer[rows]

    @contextlib.contextmanager
    def on_stream(self, device: int, stream: int) -> Iterator[None]:
        cuda = self._torch.cuda
        if stream == _PER_THREAD_STREAM:
            raise ValueError("stream is 2, the per-thread default; torch cannot allocate on that")
        with cuda.stream(
            cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)
        ):
            yield
