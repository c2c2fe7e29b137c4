"""What differs between NumPy, CuPy, torch, JAX and other DLPack producers.

A library is looked up only once one of its arrays has been passed, so none is ever imported for
the caller. A stream is a CUDA handle, and None on the host.
"""

import contextlib
import functools
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from . import _cuda, _dlpack
from ._view import HOST, View, contiguous_strides

Shape = tuple[int, ...]


@functools.cache
def _dtype_name(dtype: Any) -> str:
    return str(dtype).removeprefix("torch.")


class Library:
    """Any DLPack producer. Its outputs are CuPy's arrays, or NumPy's on the host."""

    # Whether the library knows to keep its memory until the work on the call's stream is done.
    orders_frees = False

    def device(self, array: Any) -> int:
        device = _dlpack.device_of(array)
        return _dlpack.view(array, None).device if device is None else device

    def current_stream(self, device: int) -> int:
        return int(_cuda.require_cupy().cuda.get_current_stream(device).ptr)

    def view(self, array: Any, device: int, stream: int | None) -> View:
        return _dlpack.view(array, stream)

    def default_index_type(self) -> str:
        return "int64"

    def empty(self, shape: Shape, dtype: str, device: int) -> View:
        """A new contiguous array, for use on the current stream."""
        if device == HOST:
            return NUMPY.view(np.empty(shape, dtype), device, None)
        cupy = _cuda.require_cupy()
        if cupy.cuda.runtime.getDevice() == device:
            return CUPY.view(cupy.ndarray(shape, _numpy_dtype(dtype)), device, None)
        with cupy.cuda.Device(device):
            return self.empty(shape, dtype, device)

    def contiguous(self, view: View) -> View:
        """A contiguous copy of a GPU array, made on the current stream."""
        cupy = _cuda.require_cupy()
        with cupy.cuda.Device(view.device):
            memory = cupy.cuda.UnownedMemory(view.address, 0, view.owner, view.device)
            pointer = cupy.cuda.MemoryPointer(memory, 0)
            bits = cupy.ndarray(view.shape, f"u{view.item_size}", pointer, view.strides).copy()
        return CUPY.view(bits, view.device, None)._replace(dtype=view.dtype)

    def result(self, made: View, like: Any) -> Any:
        """What the caller gets for an array from `empty`."""
        return made.owner

    @contextlib.contextmanager
    def on_stream(self, device: int, stream: int) -> Iterator[None]:
        cuda = _cuda.require_cupy().cuda
        with cuda.Device(device), cuda.Stream.from_external(_cuda.StreamHandle(stream)):
            yield


_numpy_dtype = functools.cache(np.dtype)


class _NumPy(Library):
    def device(self, array: Any) -> int:
        return HOST

    def view(self, array: Any, device: int, stream: int | None) -> View:
        address, read_only = array.__array_interface__["data"]
        layout = array.shape, array.strides, _dtype_name(array.dtype), array.itemsize
        return View(address, *layout, HOST, not read_only, array)


class _CuPy(Library):
    orders_frees = True

    def device(self, array: Any) -> int:
        return int(array.data.device_id)

    def view(self, array: Any, device: int, stream: int | None) -> View:
        layout = array.shape, array.strides, _dtype_name(array.dtype), array.itemsize
        return View(array.data.ptr, *layout, device, True, array)


@functools.lru_cache(maxsize=1024)
def _in_bytes(strides: Shape, item_size: int) -> Shape:
    return tuple(s * item_size for s in strides)


class _Torch(Library):
    """Reads the fields that DLPack would export: that is faster, and allows `requires_grad`."""

    orders_frees = True

    def __init__(self) -> None:
        self._torch = sys.modules["torch"]

    def device(self, array: Any) -> int:
        if array.is_cuda:
            return int(array.get_device())
        if array.is_cpu:
            return HOST
        raise BufferError(f"it is on {array.device}, not the host or an NVIDIA GPU")

    def current_stream(self, device: int) -> int:
        # What torch.cuda.current_stream wraps, in a tenth of its time.
        return int(self._torch._C._cuda_getCurrentRawStream(device))

    def view(self, array: Any, device: int, stream: int | None) -> View:
        if array.is_neg():
            raise BufferError("its negation is pending; pass resolve_neg() of it")
        dtype = array.dtype
        layout = tuple(array.shape), _in_bytes(array.stride(), dtype.itemsize), _dtype_name(dtype)
        return View(array.data_ptr(), *layout, dtype.itemsize, device, True, array)

    def empty(self, shape: Shape, dtype: str, device: int) -> View:
        torch_dtype, where, strides, item_size = self._describe(shape, dtype, device)
        array = self._torch.empty(*shape, dtype=torch_dtype, device=where)
        return View(array.data_ptr(), shape, strides, dtype, item_size, device, True, array)

    @functools.lru_cache(maxsize=1024)  # noqa: B019  (the one instance lives as long as torch)
    def _describe(self, shape: Shape, dtype: str, device: int) -> tuple[Any, Any, Shape, int]:
        kind = getattr(self._torch, dtype)
        where = self._torch.device("cpu" if device == HOST else f"cuda:{device}")
        return kind, where, contiguous_strides(shape, kind.itemsize), kind.itemsize

    def contiguous(self, view: View) -> View:
        return self.view(view.owner.detach().contiguous(), view.device, None)

    @contextlib.contextmanager
    def on_stream(self, device: int, stream: int) -> Iterator[None]:
        cuda = self._torch.cuda
        with cuda.stream(cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)):
            yield


class _Jax(Library):
    """JAX has no current stream and no writable arrays, so CuPy's stand in until the end."""

    def __init__(self) -> None:
        self._jax = sys.modules["jax"]

    def device(self, array: Any) -> int:
        if isinstance(array, self._jax.core.Tracer):
            raise BufferError("it is being traced by JAX; call topk outside jit, vmap and grad")
        return super().device(array)

    def view(self, array: Any, device: int, stream: int | None) -> View:
        return _dlpack.view(array, stream)._replace(writable=False)

    def default_index_type(self) -> str:
        return "int64" if self._jax.config.jax_enable_x64 else "int32"

    def empty(self, shape: Shape, dtype: str, device: int) -> View:
        if dtype == "int64" and not self._jax.config.jax_enable_x64:
            raise ValueError("indices_type is int64, which JAX holds only with jax_enable_x64 set")
        return super().empty(shape, dtype, device)

    def result(self, made: View, like: Any) -> Any:
        (device,) = like.devices()
        if made.device == HOST or 0 in made.shape:
            host = made.numpy()
            return self._jax.device_put(host, device)
        with _cuda.require_cupy().cuda.Device(made.device):
            return self._jax.dlpack.from_dlpack(made.owner)


ANY, NUMPY, CUPY = Library(), _NumPy(), _CuPy()
_torch, _jax = functools.cache(_Torch), functools.cache(_Jax)


@functools.cache
def library_of(kind: type) -> Library | None:
    """The library whose arrays have this type, or None if they are no arrays."""
    packages = {base.__module__.partition(".")[0] for base in kind.__mro__}
    if not hasattr(kind, "__dlpack__"):
        return None
    if issubclass(kind, np.ndarray):
        return NUMPY
    if "cupy" in packages:
        return CUPY
    if "torch" in packages:
        return _torch()
    if packages & {"jax", "jaxlib"}:
        return _jax()
    return ANY
