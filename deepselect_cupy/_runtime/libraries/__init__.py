"""What differs between NumPy, CuPy, torch, JAX and other DLPack producers.

A library is looked up only once one of its arrays has been passed, so none is ever imported for
the caller. A stream is a CUDA handle, and None on the host. An unusable array is a BufferError.
"""

import functools
from collections.abc import Callable
from typing import Any

from .base import ANY, Allocator, Library
from .cupy import CuPy
from .jax import Jax
from .numpy import NumPy
from .raw import RawArray, RawArrays
from .torch import Torch

__all__ = ["Allocator", "Library", "RawArray", "TracedError", "library_of"]

_LIBRARIES: dict[str, Callable[[], Library]] = {
    "numpy": functools.cache(NumPy),
    "cupy": functools.cache(CuPy),
    "torch": functools.cache(Torch),
    "jax": (_jax := functools.cache(Jax)),
    "jaxlib": _jax,
}


class TracedError(TypeError):
    """An array is a tracer, or a wrapper of others."""

    def __init__(self, message: str, library: Library) -> None:
        super().__init__(message)
        self.by_jax = isinstance(library, Jax)


_by_type: dict[type, Library] = {RawArray: RawArrays()}


def library_of(name: str, array: Any) -> Library:
    if library := _by_type.get(kind := type(array)):
        return library
    if not hasattr(kind, "__dlpack__"):
        raise TypeError(
            f"{name} is a {kind.__name__}; it must be a CuPy, torch, JAX or NumPy array, "
            "or have __dlpack__"
        )
    packages = (base.__module__.partition(".")[0] for base in kind.__mro__)
    library = next((_LIBRARIES[name]() for name in packages if name in _LIBRARIES), ANY)
    if library.is_traced(kind):
        raise TracedError(f"{name} is a {kind.__name__}; it must have memory of its own", library)
    return _by_type.setdefault(kind, library)
