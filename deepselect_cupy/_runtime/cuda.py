"""CuPy and the CUDA driver's bindings, which only GPU arrays need."""

from typing import Any

_missing: ImportError | None = None
try:
    import cupy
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
