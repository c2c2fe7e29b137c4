"""`deepselect warmup`: fills CuPy's disk cache."""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor

from .._catalog import KERNELS
from .._runtime import cuda, driver, sources
from .._runtime.launch import Limits
from .._topk.general import GeneralKernel
from .._topk.plan import ITEM_SIZES, SelectKernel
from .progress import progress


def _is_wanted(kernel: sources.Kernel, arguments: argparse.Namespace, limits: Limits) -> bool:
    if isinstance(kernel, GeneralKernel):
        return kernel.element_bytes not in {2, 4} - {ITEM_SIZES[name] for name in arguments.dtype}
    if isinstance(kernel, SelectKernel):
        return (
            kernel.dtype in arguments.dtype
            and (arguments.nan_last or not kernel.nan_last)
            and (limits.max_cluster > 1 or not kernel.clustered)
        )
    runs = limits.capability == 90 or not sources.needs_hopper(kernel)
    return runs and "float32" in arguments.dtype  # that of a scorer's scores


def run(arguments: argparse.Namespace) -> int:
    if reason := cuda.why_no_gpu():
        raise ValueError(f"there is no GPU to compile for ({reason})")
    gpu, start = driver.current_gpu(), time.perf_counter()
    kernels = [k for k in KERNELS if _is_wanted(k, arguments, gpu.limits)]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(progress(pool.map(gpu.function, kernels), len(kernels), "compiling"))
    seconds = time.perf_counter() - start
    print(f"{len(kernels)} kernels are ready for the {gpu.name}, after {seconds:.1f} s")
    return 0
