"""`deepselect info`."""

import argparse
import contextlib
import importlib.metadata
import platform

from .. import __version__
from .._core.sizes import size_class
from .._runtime import cuda, driver
from .._runtime.launch import H100, Limits
from .._topk import planner, tiny
from .._topk.plan import MAX_K, SelectProblem

_PACKAGES = ("numpy", "ml_dtypes", "cupy-cuda12x", "cupy-cuda13x", "cuda-bindings", "torch", "jax")


def versions() -> dict[str, str]:
    found = {"deepselect_cupy": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _describe(problem: SelectProblem, limits: Limits) -> str:
    if problem.need > MAX_K:
        return f"general_rows: the general path, since k is above {MAX_K}"
    if tiny.serves(problem.dtype, problem.columns, problem.k):
        launch, shift = tiny.plan(limits, *problem[:4], problem.nan_last)
        return (
            f"tiny_rows: {launch.blocks} blocks of {launch.threads} threads, {1 << shift} to a row"
        )
    plan = planner.plan(limits, *problem._replace(columns=size_class(problem.columns)))
    cluster = plan.geometry.cluster.value
    return (
        f"{plan.kernel.method}: {problem.rows * cluster} blocks of {plan.threads} threads, "
        f"{cluster} to a row, {plan.kernel.vectors} vectors a thread, "
        f"{plan.shared_bytes} bytes of shared memory"
    )


def run(arguments: argparse.Namespace) -> int:
    lines = versions()
    if reason := cuda.why_no_gpu():
        limits = H100
        lines["GPU"] = f"none ({reason}); the plan is for an H100"
    else:
        gpu = driver.current_gpu()
        limits = gpu.limits
        lines["NVRTC"] = "{}.{}".format(*cuda.cupy.cuda.nvrtc.getVersion())
        lines["GPU"] = (
            f"{gpu.name}: sm_{limits.capability}, {limits.multiprocessors} multiprocessors, "
            f"{limits.shared_bytes // 1024} KiB of shared memory a block"
        )
    shape = arguments.dtype, arguments.batch, arguments.length, arguments.k
    lines["shape"] = "{} {} x {}, k={}".format(*shape) + ", sorted" * arguments.sorted
    lines["plan"] = _describe(SelectProblem(*shape, arguments.sorted), limits)
    for name, text in lines.items():
        print(f"{name:17}{text}")
    return 0
