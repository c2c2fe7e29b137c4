"""Views a call's arrays: the first sets the library, device and stream for the rest."""

import contextlib
from typing import Any

from .._core.checks import stream_handle
from .._core.layout import HOST, View, device_name
from . import driver as _cuda
from .libraries import Library, library_of

Scope = contextlib.AbstractContextManager[None]


def first(name: str, array: Any, stream: Any) -> tuple[Library, int | None, View, Scope | None]:
    """The library, the stream's handle, the view, and a scope if that stream is not yet current.

    Outputs must be allocated in the scope: they belong to the stream that writes them.
    """
    library = library_of(name, array)
    try:
        device = library.device(array)
        if device == HOST:
            if stream is not None:
                raise ValueError(f"stream was given, but {name} is on the host; it must be None")
            return library, None, library.view(array, None), None
        _cuda.require_cupy()
        current = library.current_stream(device)
        handle = current if stream is None else stream_handle(stream)
        scope = None if handle == current else library.on_stream(device, handle)
        return library, handle, library.view(array, handle), scope
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be used: {error}") from error


def other(
    name: str, array: Any, library: Library, device: int, stream: int | None
) -> tuple[View, bool]:
    """A view on the first array's device, and whether its memory could be reused under a kernel."""
    own = library_of(name, array)
    try:
        if (found := own.device(array)) != device:
            where = f"{device_name(found)}, and the first argument on {device_name(device)}"
            raise BufferError(f"it is on {where}")
        foreign = stream is not None and own is not library and own.has_streams
        if foreign and own.current_stream(device) != stream:
            return own.export(array, stream), True
        return own.view(array, stream), not own.has_streams
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be used: {error}") from error
