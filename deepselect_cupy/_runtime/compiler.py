"""Turns the sources into functions of the current context, by way of CuPy's disk cache.

CuPy always names the architecture itself. The kernels with `wgmma` need sm_90a, and NVRTC 12.8
refuses a second name. So those go to NVRTC directly, and their `RawModule` takes the cubin.
"""

import hashlib
import os
import tempfile
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import sources
from .cuda import cupy
from .sources import Kernel

HOPPER_OPTIONS = ("-ftz=true", "--device-as-default-execution-space", "-arch=sm_90a")
_modules: dict[Kernel, Any] = {}


def load(kernels: Iterable[Kernel]) -> None:
    """Each compiles on first use. This creates no context."""
    for kernel in kernels if cupy else ():
        if not sources.needs_hopper(kernel):
            code = sources.TEXTS[kernel.source]
            _modules[kernel] = cupy.RawModule(code=code, options=sources.options(kernel))


def function(kernel: Kernel) -> Any:
    """CuPy's, which keeps its module loaded. Racing threads may each compile."""
    if not sources.needs_hopper(kernel):
        return _modules[kernel].get_function(sources.entry(kernel))
    if os.environ.get("CUPY_CACHE_IN_MEMORY", "0") not in ("", "0"):
        with tempfile.TemporaryDirectory() as folder:
            return _for_hopper(kernel, folder)
    return _for_hopper(kernel, os.environ.get("CUPY_CACHE_DIR", "~/.cupy/kernel_cache"))


def _for_hopper(kernel: Kernel, folder: str) -> Any:
    options = *sources.options(kernel), *HOPPER_OPTIONS
    key = hashlib.sha256(repr((options, cupy.cuda.nvrtc.getVersion())).encode()).hexdigest()
    path = Path(folder).expanduser() / f"deepselect_{key[:32]}.cubin"
    if not path.exists():
        cubin = compiled(kernel.source, options)[0]
        path.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.NamedTemporaryFile(dir=path.parent, delete=False) as part:
            part.write(cubin)
        os.replace(part.name, path)
    return cupy.RawModule(path=str(path)).get_function(sources.entry(kernel))


def compiled(source: str, options: Iterable[str]) -> tuple[bytes, str]:
    """The cubin, and NVRTC's log."""
    nvrtc = cupy.cuda.nvrtc
    program = nvrtc.createProgram(sources.TEXTS[source], source, [], [])
    try:
        nvrtc.compileProgram(program, list(options))
        return nvrtc.getCUBIN(program), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        raise RuntimeError(f"{source} does not compile: {nvrtc.getProgramLog(program)}") from error
    finally:
        nvrtc.destroyProgram(program)
