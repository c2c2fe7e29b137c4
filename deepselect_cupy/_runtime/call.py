"""The one path from a public function to its launches: view the arrays, and run their program."""

from typing import Any

from .._core.checks import stream_handle
from .._core.dlpack import UNORDERED
from .._core.layout import HOST, View, device_name
from . import driver
from .libraries import Library, library_of
from .programs import replay
from .trace import Operation, trace_call


def eager(
    operation: Operation, arrays: dict[str, Any], scalars: dict[str, Any], stream: Any
) -> Any:
    """Gives `operation(call, **scalars)`. Every call of an operation has the same scalars' names.

    The first array sets the library, device and stream. Any other is absent if it is None.
    """
    items = iter(arrays.items())
    name, array = next(items)
    library, gpu, handle, context, scope, view = first(name, array, stream)
    if context:
        with context:
            return eager(operation, arrays, scalars, stream)
    loans: list[tuple[Library, View]] = []
    view = view or _borrowed(name, array, library, gpu, handle, loans)
    key, views = [operation, library, gpu, name], [view]
    for name, array in items:
        if array is not None:
            key.append(name)
            views.append(_other(name, array, library, view[1].device, gpu, handle, loans))
    if scope is None:
        result = replay(trace_call, tuple(key), handle, arrays, views, scalars)
    else:
        with scope:
            result = replay(trace_call, tuple(key), handle, arrays, views, scalars)
    for lender, view in loans:
        lender.give_back(view, gpu, handle)
    return result


def _unusable(name: str, error: Exception) -> ValueError:
    return ValueError(f"{name} cannot be used: {error}")


def first(
    name: str, array: Any, stream: Any
) -> tuple[Library, Any, int | None, Any, Any, View | None]:
    """The library, the GPU, the stream's handle, two scopes, and the view unless it is borrowed.

    The scopes make the context and the stream current, and are None if those are. Outputs must be
    allocated in them: they belong to the stream that writes them.
    """
    library = library_of(name, array)
    try:
        view = library.view(array, None) if library.has_streams else None
        device = view[1].device if view else library.device(array)
        if device == HOST:
            if stream is not None:
                raise ValueError(f"stream was given, but {name} is on the host; it must be None")
            return library, None, None, None, None, view or library.view(array, None)
    except (BufferError, RuntimeError) as error:
        raise _unusable(name, error) from error
    current = library.current_stream(device)
    handle = current if stream is None else stream_handle(stream)
    gpu, context = driver.place(device, handle)
    scope = None if handle == current else library.on_stream(device, handle)
    return library, gpu, handle, context, scope, view


def _borrowed(
    name: str, array: Any, lender: Library, gpu: Any, stream: Any, loans: list[Any]
) -> View:
    """A view that is ready on `stream`. A graph's arrays must be ready, and outlive it, anyway."""
    try:
        if not gpu.is_capturing(stream):
            loans.append((lender, view := lender.lend(array, gpu, stream)))
            return view
        # Waiting for a stream outside the capture would break it.
        inside = lender.has_streams and gpu.is_capturing(
            lender.current_stream(lender.device(array))
        )
        return lender.lend(array, gpu, stream) if inside else lender.view(array, UNORDERED)
    except (BufferError, RuntimeError) as error:
        raise _unusable(name, error) from error


def _other(
    name: str, array: Any, library: Library, device: int, gpu: Any, stream: int | None,
    loans: list[Any],
) -> View:  # fmt: skip
    """A view on the first array's device."""
    lender = library_of(name, array)
    try:
        if (
            lender is library
            and lender.has_streams
            and (view := lender.view(array, None))[1].device == device
        ):
            return view
        if (found := lender.device(array)) != device:
            where = f"{device_name(found)}, and the first argument on {device_name(device)}"
            raise BufferError(f"it is on {where}")
        if device == HOST or (lender.has_streams and lender.current_stream(device) == stream):
            return lender.view(array, None)
    except (BufferError, RuntimeError) as error:
        raise _unusable(name, error) from error
    return _borrowed(name, array, lender, gpu, stream, loans)
