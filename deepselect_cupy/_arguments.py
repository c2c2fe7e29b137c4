"""Checks of single arguments. Each error names the argument, what it was and what is needed."""

import functools
import math
import numbers
import operator
from typing import Any

import numpy as np

from . import _dlpack
from ._libraries import CUPY, Library, library_of
from ._view import HOST, View, contiguous_strides, device_name

FLOATS = ("bfloat16", "float16", "float32")
INTEGERS = ("int32", "int64")


def _either(names: tuple[str, ...]) -> str:
    return " or ".join(filter(None, (", ".join(names[:-1]), names[-1])))


def integer(name: str, value: Any, least: int, most: int) -> int:
    if type(value) is not int:
        if isinstance(value, bool) or not isinstance(value, numbers.Integral):
            raise TypeError(f"{name} must be an integer, not {type(value).__name__}")
        value = operator.index(value)
    if not least <= value <= most:
        raise ValueError(f"{name} is {value}; it must be from {least} to {most}")
    return int(value)


def index_type(dtype: Any) -> str:
    try:
        name = _index_type_name(dtype)
    except TypeError:
        name = repr(dtype)
    if name not in INTEGERS:
        raise TypeError(f"indices_type is {name}; it must be {_either(INTEGERS)}")
    return name


@functools.cache
def _index_type_name(dtype: Any) -> str:
    text = str(dtype)
    return text.removeprefix("torch.") if text.startswith("torch.") else str(np.dtype(dtype))


def float_bits(name: str, value: Any, dtype: str) -> int:
    """The bits of the number `value`, rounded to `dtype`."""
    if type(value) is not float and not isinstance(value, numbers.Real | np.generic):
        raise TypeError(f"{name} must be a number, not {type(value).__name__}")
    return _bits(float(value).hex(), dtype)  # as a key, the text tells -0.0 from 0.0


@functools.lru_cache(maxsize=256)
def _bits(value: str, dtype: str) -> int:
    with np.errstate(over="ignore"):
        rounded = np.array(float.fromhex(value)).astype(dtype)
    return int(rounded.view(f"u{rounded.itemsize}"))


def stream_handle(stream: Any) -> int:
    if hasattr(stream, "__cuda_stream__"):
        return int(stream.__cuda_stream__()[1])
    if isinstance(stream, int) and not isinstance(stream, bool) and stream >= 0:
        return stream
    if hasattr(stream, "cuda_stream"):  # torch before it had the protocol
        return int(stream.cuda_stream)
    raise TypeError(f"stream is {stream!r}; it must be a CuPy or torch stream, or a CUDA handle")


def locate(name: str, array: Any) -> tuple[Library, int]:
    """An array's library and device."""
    library = library_of(type(array))  # type: ignore[arg-type]
    if library is None:
        raise TypeError(
            f"{name} must be a CuPy, torch, JAX or NumPy array, or have __dlpack__; "
            f"it is a {type(array).__name__}"
        )
    try:
        return library, library.device(array)
    except BufferError as error:
        raise ValueError(f"{name} cannot be used: {error}") from error


class Arrays:
    """Views one call's arrays, holding each to the first one's device and the call's stream."""

    __slots__ = ("borrowed", "device", "library", "stream")

    def __init__(self, library: Library, device: int, stream: int | None) -> None:
        self.library, self.device, self.stream = library, device, stream
        self.borrowed: list[View] = []  # memory that its library might free under the kernel

    def view(self, name: str, array: Any, dtypes: tuple[str, ...]) -> View:
        library, device = locate(name, array)
        if device != self.device:
            raise ValueError(
                f"{name} is on {device_name(device)}; it must be on {device_name(self.device)}, "
                "where input is"
            )
        return self.view_located(name, array, dtypes, library)

    def view_located(self, name: str, array: Any, dtypes: tuple[str, ...], library: Library) -> View:
        foreign = library is not self.library and library.orders_frees and self.device != HOST
        try:
            if foreign and library.current_stream(self.device) != self.stream:
                source = array if library is CUPY else array.detach()
                view = _dlpack.view(source, self.stream)
            else:
                view, foreign = library.view(array, self.device, self.stream), False
        except (BufferError, RuntimeError) as error:
            raise ValueError(f"{name} cannot be used: {error}") from error
        if view.dtype not in dtypes:
            raise TypeError(f"{name} has dtype {view.dtype}; it must be {_either(dtypes)}")
        if self.device != HOST:
            if math.gcd(view.address, *view.strides) % view.item_size:
                raise ValueError(f"{name}'s address and strides must be multiples of {view.item_size}")
            if foreign or not library.orders_frees:
                self.borrowed.append(view)
        return view

    def per_row(self, name: str, array: Any, leading: tuple[int, ...]) -> View | None:
        """Integers shaped like the input's leading axes, or flat."""
        if array is None:
            return None
        view = self.view(name, array, INTEGERS)
        if view.shape == leading:
            return view
        if view.shape == (math.prod(leading),):
            return view._replace(shape=leading, strides=contiguous_strides(leading, view.strides[0]))
        raise ValueError(f"{name} has shape {view.shape}; it needs one entry a row, {leading}")

    def output(self, name: str, array: Any, dtypes: tuple[str, ...], shape: tuple[int, ...]) -> View:
        view = self.view(name, array, dtypes)
        if not view.writable:
            raise ValueError(f"{name} is read-only, as every JAX array is; it must be writable")
        if view.shape != shape:
            raise ValueError(f"{name} has shape {view.shape}; it must be {shape}")
        if not view.has_contiguous_rows():
            raise ValueError(f"{name} has strides {view.strides}; its last axis must be contiguous")
        if _overlaps_itself(view.shape, view.strides, view.item_size):
            raise ValueError(f"{name} has strides {view.strides}; its rows must not overlap")
        return view


@functools.lru_cache(maxsize=1024)
def _overlaps_itself(shape: tuple[int, ...], strides: tuple[int, ...], item_size: int) -> bool:
    span = item_size
    for stride, size in sorted(zip(map(abs, strides), shape, strict=True)):
        if size > 1 and stride < span:
            return 0 not in shape
        span += stride * (size - 1)
    return False


@functools.lru_cache(maxsize=1024)
def _reach(shape: tuple[int, ...], strides: tuple[int, ...], item_size: int) -> tuple[int, int]:
    """The bytes that an array spans, relative to its address."""
    steps = [stride * (size - 1) for stride, size in zip(strides, shape, strict=True)]
    return sum(s for s in steps if s < 0), sum(s for s in steps if s > 0) + item_size


def check_apart(name: str, output: View, others: dict[str, View | None]) -> None:
    """An output may interleave with the call's other arrays, but share no byte with them."""
    low, high = _reach(output.shape, output.strides, output.item_size)
    for other_name, other in others.items():
        if other is None or other_name == name:
            continue
        other_low, other_high = _reach(other.shape, other.strides, other.item_size)
        distance = other.address - output.address
        near = low < distance + other_high and distance + other_low < high
        if near and np.shares_memory(output.numpy(), other.numpy()):
            raise ValueError(f"{name} overlaps {other_name}; it must have memory of its own")
