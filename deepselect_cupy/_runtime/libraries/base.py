"""Any DLPack producer, and what the libraries with support of their own replace of it."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from ..._core import dlpack
from ..._core.layout import HOST, Layout, Shape, View, contiguous_strides
from .. import cuda, driver

# Makes an array of a shape and of strides in elements, on the current stream: address, array.
Allocator = Callable[[Shape, Shape], tuple[int, Any]]


@functools.lru_cache(maxsize=4096)
def numpy_layout(
    shape: Shape, strides: Shape, dtype: np.dtype, device: int, writable: bool
) -> Layout:
    return Layout(shape, strides, str(dtype), dtype.itemsize, device, writable)


def require_version(module: Any, least: str, use: str) -> None:
    def numbers(version: str) -> list[int]:
        return [int(number) for number in re.findall(r"\d+", version)[:3]]

    if numbers(module.__version__) < numbers(least):
        name = module.__name__
        raise ImportError(f"{name} is {module.__version__}; {use} {name} {least} or later")


class Library:
    """Any DLPack producer. Its outputs are CuPy's arrays, or NumPy's on the host."""

    # Whether it has a current stream, and reuses freed memory only in that stream's order.
    # Its `view` then ignores the stream.
    has_streams = False
    converts_results = False  # whether `result` does anything

    def is_traced(self, kind: type) -> bool:
        """Whether arrays of this type have no memory of their own, so that an operator must act."""
        return False

    def device(self, array: Any) -> int:
        return dlpack.device_of(array)

    def current_stream(self, device: int) -> int:
        return int(cuda.require_cupy().cuda.get_current_stream(device).ptr)

    def view(self, array: Any, stream: int | None) -> View:
        return dlpack.view(array, stream)

    def lend(self, array: Any, gpu: driver.Gpu, stream: int) -> View:
        """A view that is ready on `stream`, and stays valid there until `give_back`."""
        return dlpack.view(array, stream)

    def give_back(self, view: View, gpu: driver.Gpu, stream: Any) -> None:
        gpu.hold(view, stream)

    def note_write(self, array: Any) -> None:
        """Tells the library that one of its arrays is overwritten."""

    def keeps_memory_for(self, capture_id: int, device: int) -> bool:
        """Whether what it allocates and frees now stays reserved for the graph being captured."""
        return False

    def has_int64(self) -> bool:
        return True

    def allocator(self, dtype_name: str, device: int) -> Allocator:
        dtype = np.dtype(dtype_name)

        def on_host(shape: Shape, _: Shape) -> tuple[int, Any]:
            array = np.empty(shape, dtype)
            return array.ctypes.data, array

        if device == HOST:
            return on_host
        cupy = cuda.require_cupy()
        current_device, current_stream = cupy.cuda.runtime.getDevice, cupy.cuda.get_current_stream

        def on_gpu(shape: Shape, strides: Shape) -> tuple[int, Any]:
            if current_device() != device:
                with cupy.cuda.Device(device):
                    return on_gpu(shape, strides)
            if current_stream(device).ptr:  # it may be capturing
                with driver.allocating():
                    array = cupy.ndarray(shape, dtype)
            else:
                array = cupy.ndarray(shape, dtype)
            return array.data.ptr, array

        return on_gpu

    def result(self, made: Any, like: Any) -> Any:
        """What the caller gets for an array from `allocator`."""
        return made

    def version(self, array: Any) -> int | None:
        """A number that changes whenever the array is written, if the library keeps one."""
        return None

    def download(self, array: Any) -> np.ndarray:
        """The array's elements on the host. They may share its memory."""
        if self.device(array) == HOST:
            return np.from_dlpack(array)
        return np.asarray(cuda.require_cupy().from_dlpack(array).get())

    def upload(self, target: Any, array: np.ndarray) -> None:
        """Fills a contiguous array from `allocator`, or some rows of one."""
        if isinstance(target, np.ndarray):
            target[...] = array
        else:
            with target.device:
                target.set(np.ascontiguousarray(array))
                target.device.synchronize()

    def placed(self, array: np.ndarray, like: Any) -> Any:
        """A copy of a NumPy array, in the library and on the device of `like`."""
        allocate = self.allocator(array.dtype.name, self.device(like))
        _, made = allocate(array.shape, contiguous_strides(array.shape, 1))
        self.upload(made, array)
        return self.result(made, like)

    def move_rows(self, buffer: Any, first: int, rows: Any) -> None:
        """Moves these rows to the places from `first` on. Both arrays are from `allocator`."""
        bits = buffer.view(f"u{buffer.itemsize}")
        with contextlib.nullcontext() if isinstance(bits, np.ndarray) else bits.device:
            bits[first : first + len(rows)] = bits[rows]

    @contextlib.contextmanager
    def on_stream(self, device: int, stream: int) -> Iterator[None]:
        runtime = cuda.require_cupy().cuda
        with runtime.Device(device), runtime.Stream.from_external(driver.StreamHandle(stream)):
            yield


ANY = Library()
