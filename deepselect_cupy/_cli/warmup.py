"""`deepselect warmup`: fills CuPy's disk cache."""

import argparse
import os
import time
from concurrent.futures import ThreadPoolExecutor

from .. import _cuda, _kernels
from .._plan import Kernel, ScoreKernel
from .progress import progress


def run(arguments: argparse.Namespace) -> int:
    if reason := _cuda.why_no_gpu():
        raise ValueError(f"there is no GPU to compile for ({reason})")
    gpu, start = _cuda.current_gpu(), time.perf_counter()
    kernels: list[Kernel | ScoreKernel] = [
        kernel
        for kernel in _kernels.specialisations()
        if kernel.dtype in arguments.dtype
        and (arguments.nan_last or not kernel.nan_last)
        and (gpu.limits.max_cluster > 1 or not kernel.clustered)
    ]
    if "float32" in arguments.dtype:  # which is what the indexer's scores are
        hopper = gpu.limits.capability == 90
        kernels += [kernel for kernel in _kernels.scorers() if hopper or not kernel.heads]
    with ThreadPoolExecutor(os.cpu_count()) as pool:
        list(progress(pool.map(gpu.function, kernels), len(kernels), "compiling"))
    seconds = time.perf_counter() - start
    print(f"{len(kernels)} kernels are ready for the {gpu.name}, after {seconds:.1f} s")
    return 0
