"""`deepselect info`."""

import argparse
import contextlib
import importlib.metadata
import platform

from .. import __version__
from .._runtime import driver as _cuda
from .._topk import plan as _plan
from .._topk import tuning as _planner

_PACKAGES = ("numpy", "ml_dtypes", "cupy-cuda12x", "cupy-cuda13x", "cuda-bindings", "torch", "jax")


def versions() -> dict[str, str]:
    found = {"deepselect_cupy": __version__, "python": platform.python_version()}
    for name in _PACKAGES:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            found[name] = importlib.metadata.version(name)
    return found


def _describe(problem: _plan.Problem, limits: _plan.Limits) -> str:
    if problem.need > _plan.MAX_K:
        return f"general_rows: the general path, since k is above {_plan.MAX_K}"
    plan = _planner.plan(problem, limits)
    return (
        f"{plan.kernel.family}: {plan.blocks} blocks of {plan.threads} threads, "
        f"{plan.cluster} to a row, {plan.kernel.vectors} vectors a thread, "
        f"{plan.shared_bytes} bytes of shared memory"
    )


def run(arguments: argparse.Namespace) -> int:
    lines = versions()
    if reason := _cuda.why_no_gpu():
        limits = _plan.H100
        lines["GPU"] = f"none ({reason}); the plan is for an H100"
    else:
        gpu, cuda = _cuda.current_gpu(), _cuda.require_cupy().cuda
        limits = gpu.limits
        lines["NVRTC"] = "{}.{}".format(*cuda.nvrtc.getVersion())
        lines["GPU"] = (
            f"{gpu.name}: sm_{limits.capability}, {limits.multiprocessors} multiprocessors, "
            f"{limits.shared_bytes // 1024} KiB of shared memory a block"
        )
    shape = arguments.dtype, arguments.batch, arguments.length, arguments.k
    lines["shape"] = "{} {} x {}, k={}".format(*shape) + ", sorted" * arguments.sorted
    lines["plan"] = _describe(_plan.Problem(*shape, arguments.sorted), limits)
    for name, text in lines.items():
        print(f"{name:17}{text}")
    return 0
