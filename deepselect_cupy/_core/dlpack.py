"""Reads a DLPack capsule, whatever its dtype, without copying or consuming it."""

import ctypes
import struct
from typing import Any

from .layout import HOST, Layout, View, contiguous_strides

_CPU, _CUDA, _CUDA_HOST, _CUDA_MANAGED = 1, 2, 3, 13
_TYPE_CODES = {0: "int", 1: "uint", 2: "float", 4: "bfloat", 5: "complex"}
_BYTE_TYPES = {(6, 8, 1): "bool", (10, 8, 1): "float8_e4m3fn", (14, 8, 1): "float8_e8m0fnu"}
_LEGACY_DEFAULT_STREAM = 1  # DLPack's name for CUDA's stream 0
UNORDERED = -1  # in place of a stream: the producer makes none wait
_READ_ONLY, _COPIED = 1, 2  # flags. What is written to a copy never reaches the caller.

# DLManagedTensorVersioned up to its tensor, and DLTensor.
_VERSIONED = struct.Struct("IIPPQ")
_TENSOR = struct.Struct("PiiiBBHPPQ")

_capsule_name = ctypes.PYFUNCTYPE(ctypes.c_char_p, ctypes.py_object)(
    ("PyCapsule_GetName", ctypes.pythonapi)
)
_capsule_pointer = ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.py_object, ctypes.c_char_p)(
    ("PyCapsule_GetPointer", ctypes.pythonapi)
)


def _device(kind: int, ordinal: int) -> int:
    if kind in (_CPU, _CUDA_HOST):
        return HOST
    if kind in (_CUDA, _CUDA_MANAGED):
        return ordinal
    raise BufferError(f"it is on DLPack device type {int(kind)}, not the host or an NVIDIA GPU")


def device_of(array: Any) -> int:
    if hasattr(array, "__dlpack_device__"):
        return _device(*array.__dlpack_device__())
    return view(array, None)[1].device


def view(array: Any, stream: int | None) -> View:
    """A view of `array`. On a GPU, its producer makes `stream` wait for the data."""
    order = {} if stream is None else {"stream": stream or _LEGACY_DEFAULT_STREAM}
    try:
        capsule = array.__dlpack__(**order, max_version=(1, 0))
    except TypeError:  # a producer from before DLPack 1.0
        capsule = array.__dlpack__(**order)
    name = _capsule_name(capsule)
    at, flags = _capsule_pointer(capsule, name), 0
    if name == b"dltensor_versioned":
        major, minor, _, _, flags = _VERSIONED.unpack(ctypes.string_at(at, _VERSIONED.size))
        if major != 1:  # another major version may lay out the rest differently
            raise BufferError(f"it exports DLPack {major}.{minor}, and version 1 is needed")
        at += _VERSIONED.size
    data, kind, ordinal, ndim, code, bits, lanes, shape_at, strides_at, offset = _TENSOR.unpack(
        ctypes.string_at(at, _TENSOR.size)
    )
    integers, item_size = ctypes.c_int64 * ndim, bits // 8
    shape = tuple(integers.from_address(shape_at)) if ndim else ()
    if ndim and strides_at:
        strides = tuple(s * item_size for s in integers.from_address(strides_at))
    else:
        strides = contiguous_strides(shape, item_size)
    known = code in _TYPE_CODES and lanes == 1
    dtype = f"{_TYPE_CODES[code]}{bits}" if known else f"DLPack type {code} ({lanes} x {bits} bits)"
    if kind != _CPU and known and (data + offset) % max(item_size, 1):
        raise BufferError("its elements are not aligned")
    dtype = _BYTE_TYPES.get((code, bits, lanes), dtype)
    device, writable = _device(kind, ordinal), not flags & (_READ_ONLY | _COPIED)
    return data + offset, Layout(shape, strides, dtype, item_size, device, writable), capsule
