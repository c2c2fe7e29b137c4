"""What differs between NumPy, CuPy, torch, JAX and other DLPack producers.

A library is looked up only once one of its arrays has been passed, so none is ever imported for
the caller. A stream is a CUDA handle, and None on the host. An unusable array is a BufferError.
"""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import numpy as np

from .._core import dlpack as _dlpack
from .._core.layout import HOST, Layout, Shape, View, contiguous_strides
from . import driver as _cuda

Allocator = Callable[[], tuple[int, Any]]  # makes an array on the current stream: address, array


@functools.lru_cache(maxsize=4096)
def _layout(shape: Shape, strides: Shape, dtype: np.dtype, device: int, writable: bool) -> Layout:
    return Layout(shape, strides, str(dtype), dtype.itemsize, device, writable)


class Library:
    """Any DLPack producer. Its outputs are CuPy's arrays, or NumPy's on the host."""

    # Whether it has a current stream, and reuses freed memory only in that stream's order.
    has_streams = False
    knows_graphs = False  # whether its allocator keeps a captured graph's memory for that graph

    def device(self, array: Any) -> int:
        return _dlpack.device_of(array)

    def current_stream(self, device: int) -> int:
        return int(_cuda.require_cupy().cuda.get_current_stream(device).ptr)

    def view(self, array: Any, stream: int | None) -> View:
        return _dlpack.view(array, stream)

    def export(self, array: Any, stream: int | None) -> View:
        """A view for use on a stream other than the current one."""
        return _dlpack.view(array, stream)

    def has_int64(self) -> bool:
        return True

    def allocator(self, layout: Layout) -> Allocator:
        shape, dtype, device = layout.shape, np.dtype(layout.dtype), layout.device

        def on_host() -> tuple[int, Any]:
            array = np.empty(shape, dtype)
            return array.ctypes.data, array

        if device == HOST:
            return on_host
        cupy = _cuda.require_cupy()
        current_device = cupy.cuda.runtime.getDevice

        def on_gpu() -> tuple[int, Any]:
            if current_device() != device:
                with cupy.cuda.Device(device):
                    return on_gpu()
            array = cupy.ndarray(shape, dtype)
            return array.data.ptr, array

        return on_gpu

    def contiguous(self, view: View) -> tuple[int, Any]:
        """A contiguous copy of a GPU array, made on the current stream."""
        cupy, (address, layout, owner) = _cuda.require_cupy(), view
        with cupy.cuda.Device(layout.device):
            memory = cupy.cuda.UnownedMemory(address, 0, owner, layout.device)
            pointer = cupy.cuda.MemoryPointer(memory, 0)
            bits = cupy.ndarray(
                layout.shape, f"u{layout.item_size}", pointer, layout.strides
            ).copy()
        return bits.data.ptr, bits

    def swapped(self, result: Any, axis: int) -> Any:
        """A contiguous copy of a result, with `axis` and the last exchanged."""
        bits = result.view(f"u{result.itemsize}").swapaxes(axis, -1)
        with contextlib.nullcontext() if isinstance(bits, np.ndarray) else bits.device:
            return bits.copy().view(result.dtype)

    @contextlib.contextmanager
    def scratch(self, size: int, device: int, stream: int | None) -> Iterator[int]:
        """The address of memory for the work that the block enqueues on the current stream."""
        if stream is not None and not self.knows_graphs and _cuda.gpu(device).is_capturing(stream):
            with _cuda.gpu(device).graph_memory(max(size, 1), stream) as address:
                yield address
        else:
            address, _memory = _scratch_allocator(self, size, device)()
            yield address

    def result(self, made: Any, like: Any) -> Any:
        """What the caller gets for an array from `allocator`."""
        return made

    @contextlib.contextmanager
    def on_stream(self, device: int, stream: int) -> Iterator[None]:
        cuda = _cuda.require_cupy().cuda
        with cuda.Device(device), cuda.Stream.from_external(_cuda.StreamHandle(stream)):
            yield


@functools.lru_cache(maxsize=256)
def _scratch_allocator(library: Library, size: int, device: int) -> Allocator:
    return library.allocator(Layout.contiguous((size,), "uint8", device))


class _NumPy(Library):
    def device(self, array: Any) -> int:
        return HOST

    def view(self, array: Any, stream: int | None) -> View:
        layout = _layout(array.shape, array.strides, array.dtype, HOST, array.flags.writeable)
        return array.ctypes.data, layout, array


class _CuPy(Library):
    has_streams = True

    def device(self, array: Any) -> int:
        return int(array.data.device_id)

    def view(self, array: Any, stream: int | None) -> View:
        data = array.data
        if data.ptr % array.itemsize:
            raise BufferError("its elements are not aligned")
        return (
            data.ptr,
            _layout(array.shape, array.strides, array.dtype, data.device_id, True),
            array,
        )


@functools.lru_cache(maxsize=4096)
def _torch_layout(shape: Shape, strides: Shape, dtype: Any, device: int) -> Layout:
    size, name = dtype.itemsize, str(dtype).removeprefix("torch.")
    return Layout(tuple(shape), tuple(s * size for s in strides), name, size, device)


class _Torch(Library):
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
        if array.is_neg():
            raise BufferError("its negation is pending; pass its resolve_neg()")
        layout = _torch_layout(array.shape, array.stride(), array.dtype, array.get_device())
        return array.data_ptr(), layout, array

    def export(self, array: Any, stream: int | None) -> View:
        return _dlpack.view(array.detach(), stream)

    def allocator(self, layout: Layout) -> Allocator:
        empty, shape, dtype = (
            self._torch.empty_strided,
            layout.shape,
            getattr(self._torch, layout.dtype),
        )
        strides = contiguous_strides(shape, 1)
        device = self._torch.device("cpu" if layout.device == HOST else f"cuda:{layout.device}")

        def allocate() -> tuple[int, Any]:
            array = empty(shape, strides, dtype=dtype, device=device)
            return array.data_ptr(), array

        return allocate

    def contiguous(self, view: View) -> tuple[int, Any]:
        _, layout, tensor = view
        if not isinstance(tensor, self._torch.Tensor):  # another library's, beside a first tensor
            with _ANY.on_stream(layout.device, self.current_stream(layout.device)):
                return _ANY.contiguous(view)
        strides = [stride // layout.item_size for stride in layout.strides]
        copy = tensor.detach().as_strided(layout.shape, strides).contiguous()
        return copy.data_ptr(), copy

    def swapped(self, result: Any, axis: int) -> Any:
        return result.swapaxes(axis, -1).contiguous()

    @contextlib.contextmanager
    def on_stream(self, device: int, stream: int) -> Iterator[None]:
        cuda = self._torch.cuda
        with cuda.stream(
            cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)
        ):
            yield


class _Jax(Library):
    """JAX has no current stream and no writable arrays, so CuPy's stand in until the end."""

    def __init__(self) -> None:
        self._jax = sys.modules["jax"]

    def device(self, array: Any) -> int:
        if isinstance(array, self._jax.core.Tracer):
            raise BufferError(
                "JAX is tracing it; inside jit, vmap and grad, use deepselect_cupy.jax"
            )
        return super().device(array)

    def view(self, array: Any, stream: int | None) -> View:
        address, layout, owner = _dlpack.view(array, stream)
        return address, layout._replace(writable=False), owner

    def swapped(self, result: Any, axis: int) -> Any:
        return result.swapaxes(axis, -1)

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


class Part(NamedTuple):
    """Memory of the package's own, passed where an array is expected."""

    address: int
    layout: Layout
    owner: Any


class _Part(Library):
    def device(self, array: Part) -> int:
        return array.layout.device

    def view(self, array: Part, stream: int | None) -> View:
        return array


_LIBRARIES: dict[str, Callable[[], Library]] = {
    "numpy": functools.cache(_NumPy),
    "cupy": functools.cache(_CuPy),
    "torch": functools.cache(_Torch),
    "jax": (_jax := functools.cache(_Jax)),
    "jaxlib": _jax,
}
_ANY = Library()


@functools.lru_cache(maxsize=256)
def _library_of(kind: type) -> Library | None:
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    if not hasattr(kind, "__dlpack__"):
        return _Part() if kind is Part else None
    return next((_LIBRARIES[name]() for name in packages if name in _LIBRARIES), _ANY)


def library_of(name: str, array: Any) -> Library:
    library = _library_of(type(array))  # type: ignore[arg-type]
    if library is None:
        raise TypeError(
            f"{name} is a {type(array).__name__}; it must be a CuPy, torch, JAX or NumPy array, "
            "or have __dlpack__"
        )
    return library
