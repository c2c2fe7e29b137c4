"""`deepselect warmup`: fills CuPy's disk cache."""

import argparse
import time

from .._catalog import KERNELS
from .._runtime import cuda, driver, sources
from .._runtime.copies import CopyKernel
from .._runtime.launch import Limits
from .._runtime.warmup import compiled
from .._sample.plan import RowKernel
from .._topk.general import GeneralKernel
from .._topk.plan import ITEM_SIZES, SelectKernel
from .._topk.tiny import TinyKernel
from .progress import progress


def _is_wanted(kernel: sources.Kernel, arguments: argparse.Namespace, limits: Limits) -> bool:
    if isinstance(kernel, GeneralKernel):
        return kernel.element_bytes not in {2, 4} - {ITEM_SIZES[name] for name in arguments.dtype}
    if isinstance(kernel, SelectKernel | RowKernel):
        return kernel.dtype in arguments.dtype and (limits.max_cluster > 1 or not kernel.clustered)
    if isinstance(kernel, TinyKernel):
        return kernel.dtype in arguments.dtype
    if isinstance(kernel, CopyKernel):
        return True
    runs = limits.capability == 90 or not sources.needs_hopper(kernel)
    return runs and "float32" in arguments.dtype  # that of a scorer's scores


def run(arguments: argparse.Namespace) -> int:
    if reason := cuda.why_no_gpu():
        raise ValueError(f"there is no GPU to compile for ({reason})")
    gpu, start = driver.current_gpu(), time.perf_counter()
    kernels = [k for k in KERNELS if _is_wanted(k, arguments, gpu.limits)]
    list(progress(compiled((gpu, kernel) for kernel in kernels), len(kernels), "compiling"))
    seconds = time.perf_counter() - start
    print(f"{len(kernels)} kernels are ready for the {gpu.name}, after {seconds:.1f} s")
    return 0
