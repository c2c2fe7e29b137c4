"""Turns the sources into functions of the current context.

A kernel that was compiled ahead of time comes from its file: see cubins.py. Any other comes from
its `RawModule`, and so from CuPy's cache. NVRTC is called directly for what CuPy cannot do: to
compile with no GPU, with an unusable cache, or for sm_90a, which `wgmma` needs.
"""

import contextlib
import os
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from . import cubins, sources
from .cuda import cupy
from .sources import Kernel

_CUPYS_OPTIONS = "-ftz=true", "--device-as-default-execution-space"
_modules: dict[Kernel, Any] = {}


def load(kernels: Iterable[Kernel]) -> None:
    """Each compiles on first use. This creates no context."""
    for kernel in kernels if cupy else ():
        if not sources.needs_hopper(kernel):
            code = sources.whole(kernel.source)
            _modules[kernel] = cupy.RawModule(code=code, options=sources.options(kernel))


def _options(kernel: Kernel, capability: int) -> tuple[str, ...]:
    arch = f"-arch=sm_{capability}" + "a" * sources.needs_hopper(kernel)
    return *sources.options(kernel), *_CUPYS_OPTIONS, arch


def _file_name(kernel: Kernel, capability: int) -> str:
    version = cupy.cuda.nvrtc.getVersion()
    return cubins.name_for(sources.whole(kernel.source), _options(kernel, capability), version)


def compiled(kernel: Kernel, capability: int, *more_options: str) -> tuple[bytes, str]:
    """The cubin, and NVRTC's log."""
    nvrtc = cupy.cuda.nvrtc
    if capability not in nvrtc.getSupportedArchs():
        raise ValueError(
            "NVRTC {}.{} cannot compile for sm_{}; ".format(*nvrtc.getVersion(), capability)
            + f"install a later CUDA. It knows {', '.join(map(str, nvrtc.getSupportedArchs()))}"
        )
    program = nvrtc.createProgram(sources.whole(kernel.source), kernel.source, [], [])
    try:
        nvrtc.compileProgram(program, [*_options(kernel, capability), *more_options])
        return nvrtc.getCUBIN(program), nvrtc.getProgramLog(program)
    except nvrtc.NVRTCError as error:
        log = nvrtc.getProgramLog(program)
        raise RuntimeError(f"{kernel.source} does not compile: {log}") from error
    finally:
        nvrtc.destroyProgram(program)


def ship(kernel: Kernel, capability: int, folder: Path) -> None:
    """Makes sure that the folder has the kernel. It needs no GPU."""
    if not cubins.read(folder, name := _file_name(kernel, capability)):
        cubins.write(folder, name, cubins.find(name) or compiled(kernel, capability)[0])


def function(kernel: Kernel, capability: int) -> Any:
    """CuPy's `Function`, which keeps its module loaded. Racing threads may each compile."""
    cubin = cubins.find(name := _file_name(kernel, capability))
    if not cubin and kernel in _modules:
        with contextlib.suppress(OSError, cupy.cuda.compiler.CompileException):
            return _modules[kernel].get_function(sources.entry(kernel)).kernel
    if not cubin:
        cubin = compiled(kernel, capability)[0]
        if os.environ.get("CUPY_CACHE_IN_MEMORY", "0") in ("", "0"):
            with contextlib.suppress(OSError):
                cubins.write(cubins.cache_folder(), name, cubin)
    (module := cupy.cuda.Module()).load(cubin)
    return module.get_function(sources.entry(kernel))
