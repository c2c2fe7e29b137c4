"""Lets a computation of JAX call Python by XLA's foreign function interface, with no compiler.

JAX's own callbacks take its slow dispatch path, which adds about 200 us to a call. A handler made
with ctypes does not; NVIDIA Warp showed the way. The structs follow xla/ffi/api/c_api.h.
"""

import atexit
import contextlib
import ctypes
import functools
import re
from collections.abc import Callable
from ctypes import CFUNCTYPE, POINTER, c_char_p, c_int, c_int64, c_size_t, c_void_p
from pathlib import Path
from typing import Any

import jax
from jax._src import xla_bridge

from .libraries.base import require_version

require_version(jax, "0.5", "tracing and GPU arrays need")

# Takes the call's one attribute, its operands' and results' addresses, and a GPU's stream or None.
Handler = Callable[[bytes, list[int], int | None], None]

_METADATA, _EXECUTE, _INVALID_ARGUMENT = 1, 3, 3
_PROBE = "deepselect_cupy_probe"
_handlers: list[Any] = []  # XLA keeps only their addresses


def _struct(**fields: Any) -> Any:
    """Each starts with its size and a list of extensions."""
    members = {"struct_size": c_size_t, "extension": c_void_p} | fields
    return type("Struct", (ctypes.Structure,), {"_fields_": list(members.items())})


class _Span(ctypes.Structure):
    _fields_ = (("start", c_void_p), ("length", c_size_t))


_Version = _struct(major=c_int, minor=c_int)


class _Metadata(ctypes.Structure):
    _fields_ = (("struct_size", c_size_t), ("version", _Version), ("traits", ctypes.c_uint32))


class _Extension(ctypes.Structure):
    _fields_ = (
        ("struct_size", c_size_t),
        ("type", c_int),
        ("next", c_void_p),
        ("metadata", POINTER(_Metadata)),
    )


_Error, _Stream = _struct(message=c_char_p, code=c_int), _struct(context=c_void_p, stream=c_void_p)
_Api = _struct(
    version=_Version,
    internal=c_void_p,
    create_error=CFUNCTYPE(c_void_p, POINTER(_Error)),
    unused=c_void_p * 3,
    get_stream=ctypes.PYFUNCTYPE(c_void_p, POINTER(_Stream)),
)
_Buffer = _struct(dtype=c_int, data=c_size_t)
_Buffers = _struct(count=c_int64, types=c_void_p, items=POINTER(POINTER(_Buffer)))
_Attributes = _struct(count=c_int64, types=c_void_p, names=c_void_p, items=POINTER(POINTER(_Span)))
_Frame = _struct(
    api=POINTER(_Api),
    context=c_void_p,
    stage=c_int,
    operands=_Buffers,
    results=_Buffers,
    attributes=_Attributes,
)


@functools.cache
def _minor_version() -> int:
    """That of the installed XLA. Within a major version, its structs only grow."""
    header = Path(jax.ffi.include_dir(), "xla/ffi/api/c_api.h").read_text("utf-8")
    major, minor = map(int, re.findall(r"#define XLA_FFI_API_M[AI][JN]OR (\d+)", header))
    if major:
        raise ImportError(f"JAX has version {major}.{minor} of XLA's FFI, and 0.x is needed")
    return minor


def _handle(handler: Handler, on_gpu: bool, address: int) -> Any:
    """Gives XLA's error, or None."""
    frame = _Frame.from_address(address)
    if frame.extension and (asked := _Extension.from_address(frame.extension)).type == _METADATA:
        metadata = asked.metadata[0]
        metadata.version = _Version(ctypes.sizeof(_Version), None, 0, _minor_version())
        metadata.traits = 0  # so XLA leaves it out of its own CUDA graphs
        return None
    if frame.stage != _EXECUTE:
        return None
    try:
        stream = None
        if on_gpu:
            wanted = _Stream(ctypes.sizeof(_Stream), None, frame.context)
            if error := frame.api[0].get_stream(wanted):
                return error
            stream = wanted.stream or 0
        lists, text = (frame.operands, frame.results), frame.attributes.items[0][0]
        addresses = [item[0].data for each in lists for item in each.items[: each.count]]
        handler(ctypes.string_at(text.start, text.length), addresses, stream)
    except BaseException as error:  # ctypes would print it, and report success
        message = f"{type(error).__name__}: {error}".encode()
        return frame.api[0].create_error(
            _Error(ctypes.sizeof(_Error), None, message, _INVALID_ARGUMENT)
        )
    return None


def register(name: str, handler: Handler) -> None:
    """Registers a handler for `jax.ffi.ffi_call(name, ...)`, with one string attribute."""
    _minor_version()
    for platform in ("cpu", "CUDA"):
        callback = functools.partial(_handle, handler, platform == "CUDA")
        _handlers.append(CFUNCTYPE(c_void_p, c_void_p)(callback))
        jax.ffi.register_ffi_target(name, jax.ffi.pycapsule(_handlers[-1]), platform=platform)


_streams: dict[bytes, Any] = {}
register(_PROBE, lambda key, _, stream: _streams.update({key: stream}))


def _probe(device: Any) -> int:
    """Runs a handler behind all that is queued on a device, and gives its stream."""
    key, call = str(device), jax.ffi.ffi_call(_PROBE, jax.ShapeDtypeStruct((1,), "int32"))
    placed = jax.jit(lambda: call(key=key), out_shardings=jax.sharding.SingleDeviceSharding(device))
    with jax.core.eval_context(), contextlib.ExitStack() as stack:
        # The caller's mesh would have it run on all of its devices. shard_map's does not.
        mesh = jax.sharding.get_abstract_mesh() if hasattr(jax, "set_mesh") else None
        if mesh is not None and not mesh.empty and not mesh.manual_axes:
            stack.enter_context(jax.set_mesh(jax.sharding.Mesh([device], "probe")))
        placed().block_until_ready()
    stream: int = _streams[key.encode()]
    return stream


# Where XLA runs a GPU's computations. It tells only a handler.
compute_stream = functools.cache(_probe)


@atexit.register
def _finish() -> None:
    """A computation that is still queued must not call into an interpreter that is gone."""
    for backend in (None, "cpu") if xla_bridge.backends_are_initialized() else ():
        with contextlib.suppress(RuntimeError):  # it is switched off, or its GPU was lost
            for device in jax.local_devices(backend=backend):
                _probe(device)
