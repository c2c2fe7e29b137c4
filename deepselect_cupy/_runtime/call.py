"""The one path from a public function to its launches: view the arrays, and run their program."""

from typing import Any

from .._core.checks import stream_handle
from .._core.layout import HOST, View, device_name
from . import driver
from .libraries import Library, library_of
from .trace import Call, Operation, Program

_MOST_PROGRAMS = 64  # for the same operation on the same arguments' names
# By operation, library, GPU and the arrays' names. The last one used is first.
programs: dict[tuple[Any, ...], tuple[Program, ...]] = {}


def eager(
    operation: Operation, arrays: dict[str, Any], scalars: dict[str, Any], stream: Any
) -> Any:
    """Gives `operation(call, **scalars)`. Every call of an operation has the same scalars' names.

    The first array sets the library, device and stream. Any other is absent if it is None.
    """
    items = iter(arrays.items())
    name, array = next(items)
    library, gpu, handle, scope, view = first(name, array, stream)
    key, views, borrows = [operation, library, gpu, name], [view], not library.has_streams
    for name, array in items:
        if array is not None:
            other, borrowed = _other(name, array, library, view[1].device, handle)
            key.append(name)
            views.append(other)
            borrows |= borrowed
    if scope is None:
        result = _dispatch(tuple(key), arrays, views, scalars, handle)
    else:
        with scope:
            result = _dispatch(tuple(key), arrays, views, scalars, handle)
    if borrows and gpu:
        gpu.hold(views, handle)
    return result


def _dispatch(
    key: tuple[Any, ...], arrays: dict[str, Any], views: list[View], scalars: dict[str, Any],
    stream: int | None,
) -> Any:  # fmt: skip
    known = programs.get(key, ())
    for program in known:
        if (result := program(arrays, views, scalars, stream)) is not None:
            break
    else:
        operation, library, gpu = key[:3]
        program = Call(library, gpu, arrays, views, scalars, stream).program(operation)
        result = program(arrays, views, scalars, stream)
        assert result is not None, "a program must serve the call that it was traced on"
    if not known or program is not known[0]:
        programs[key] = (program, *(p for p in known if p is not program))[:_MOST_PROGRAMS]
    return result


def first(name: str, array: Any, stream: Any) -> tuple[Library, Any, int | None, Any, View]:
    """The library, the GPU, the stream's handle, a scope unless that is current, and the view.

    Outputs must be allocated in the scope: they belong to the stream that writes them.
    """
    library = library_of(name, array)
    try:
        view = library.view(array, None) if library.has_streams else None
        device = view[1].device if view else library.device(array)
        if device == HOST:
            if stream is not None:
                raise ValueError(f"stream was given, but {name} is on the host; it must be None")
            return library, None, None, None, view or library.view(array, None)
        gpu, current = driver.gpu(device), library.current_stream(device)
        handle = current if stream is None else stream_handle(stream)
        scope = None if handle == current else library.on_stream(device, handle)
        return library, gpu, handle, scope, view or library.view(array, handle)
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be used: {error}") from error


def _other(
    name: str, array: Any, library: Library, device: int, stream: int | None
) -> tuple[View, bool]:
    """A view on the first array's device, and whether its memory could be reused under a kernel."""
    own = library_of(name, array)
    try:
        if (
            own is library
            and own.has_streams
            and (view := own.view(array, None))[1].device == device
        ):
            return view, False
        if (found := own.device(array)) != device:
            where = f"{device_name(found)}, and the first argument on {device_name(device)}"
            raise BufferError(f"it is on {where}")
        foreign = stream is not None and own is not library and own.has_streams
        if foreign and own.current_stream(device) != stream:
            return own.export(array, stream), True
        return own.view(array, stream), not own.has_streams
    except (BufferError, RuntimeError) as error:
        raise ValueError(f"{name} cannot be used: {error}") from error
