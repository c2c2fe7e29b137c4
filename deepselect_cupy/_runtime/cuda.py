"""CuPy and the CUDA driver's bindings, which only GPU arrays need."""

import importlib
import importlib.util
import os
from typing import Any

from .cubins import cache_folder


def _import_cupy() -> Any:
    """CuPy raises at import if it cannot make its cache's folder. It then does without one."""
    if not importlib.util.find_spec("cupy") or _has_cache_folder():
        return importlib.import_module("cupy")
    given = os.environ.get("CUPY_CACHE_DIR")
    os.environ.update(CUPY_CACHE_DIR=os.sep, CUPY_CACHE_IN_MEMORY="1")
    try:
        return importlib.import_module("cupy")
    finally:
        del os.environ["CUPY_CACHE_DIR"]
        os.environ.update({} if given is None else {"CUPY_CACHE_DIR": given})


def _has_cache_folder() -> bool:
    try:
        cache_folder().mkdir(parents=True, exist_ok=True)
    except OSError:
        return False
    return True


_missing: ImportError | None = None
try:
    cupy = _import_cupy()
    from cuda.bindings import driver
except ImportError as error:
    _missing, cupy, driver = error, None, None

__all__ = ["checked", "cupy", "driver", "require_cupy", "why_no_gpu"]


def require_cupy() -> Any:
    if _missing:
        raise ImportError(
            "GPU arrays need CuPy and cuda-bindings: install deepselect_cupy with its extra, "
            f"[cu13] or [cu12], for your CUDA version ({_missing})"
        ) from _missing
    return cupy


def why_no_gpu() -> str | None:
    """None if there is a usable GPU."""
    try:
        runtime = require_cupy().cuda.runtime
        return None if runtime.getDeviceCount() else "CUDA sees no device"
    except (ImportError, RuntimeError) as error:
        return str(error)


def checked(result: tuple[Any, ...]) -> Any:
    """The last of what a driver call returned, unless the first is an error."""
    if result[0]:
        raise cupy.cuda.driver.CUDADriverError(int(result[0]))
    return result[-1]
