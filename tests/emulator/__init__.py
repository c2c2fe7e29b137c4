"""Runs the unchanged kernels on the CPU, behind the real planner and the real params struct."""

import ctypes
import functools
import hashlib
import itertools
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

from deepselect_cupy._catalog import KERNELS
from deepselect_cupy._runtime import sources as _sources

HERE = Path(__file__).resolve().parent
BUILD = HERE.parents[1] / "build" / "emulator"
COMPILER = shutil.which("g++") if sys.platform == "linux" else None
# Fortified longjmp and shadow stacks would both refuse a jump to another fiber's stack.
FLAGS = (
    "-std=c++17",
    "-shared",
    "-fPIC",
    "-U_FORTIFY_SOURCE",
    "-fcf-protection=none",
    "-fno-strict-aliasing",
)
KERNEL_FLAGS = (
    "-O1",
    "-fvisibility=hidden",
    "-fsanitize=bounds,shift,builtin",
    "-fsanitize-undefined-trap-on-error",
)


class KernelError(Exception):
    """The kernel aborted, hung, or touched memory that it may not."""


class Launch(ctypes.Structure):
    _fields_ = (
        ("kernel", ctypes.c_void_p),
        ("params", ctypes.c_char_p),
        ("regions", ctypes.POINTER(ctypes.c_int64)),
        *(
            (name, ctypes.c_int64)
            for name in (
                "region_count",
                "blocks",
                "threads",
                "cluster",
                "shared_bytes",
                "seed",
                "bytes_read",
            )
        ),
        ("error", ctypes.c_char * 256),
    )


@functools.cache
def library(root, source, flags):
    """Compiled once for each state of what it includes, and shared between test processes."""
    names, texts = [source], [path.read_text("utf-8") for path in sorted(HERE.rglob("*.[ch]*"))]
    for name in names:
        if (root / name).exists():
            texts.append((root / name).read_text("utf-8"))
            names += (n for n in re.findall(r'#include "(.+)"', texts[-1]) if n not in names)
    built = (
        BUILD / f"{hashlib.sha256(repr((str(source), flags, texts)).encode()).hexdigest()[:20]}.so"
    )
    if not built.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        part = built.with_suffix(f".{os.getpid()}")
        includes = (f"-I{HERE}", f"-I{root}")
        subprocess.run(
            [COMPILER, *FLAGS, *flags, *includes, "-xc++", root / source, "-o", part], check=True
        )
        part.rename(built)
    return ctypes.CDLL(str(built), ctypes.RTLD_GLOBAL if root == HERE else ctypes.RTLD_LOCAL)


def regions(array, writable):
    """An array's bytes as `Region`s of machine.cpp: one for each run along its longest axis."""
    axes, size = [(1, 0), *zip(array.shape, array.strides, strict=True)], array.itemsize
    while len(axes) > 1 and (axes[-1][1] == size or axes[-1][0] == 1):
        size *= axes.pop()[0]
    *outer, (count, step) = sorted(axes)
    for index in itertools.product(*(range(n) for n, _ in outer)) if array.size else ():
        start = array.ctypes.data + sum(i * s for i, (_, s) in zip(index, outer, strict=True))
        yield start + min(0, (count - 1) * step), count, abs(step), size, writable


class Device:
    """Takes the place of a GPU with the given limits."""

    def __init__(self, limits, sources=_sources.FOLDER):
        # A capability above 90 keeps the plans, but not Hopper's tensor cores.
        self.limits = limits._replace(capability=100) if limits.capability == 90 else limits
        self.sources = sources
        self.seed = 0  # of the thread order and shared memory's noise; each launch takes the next
        self.bytes_read = 0
        self.allowed = []  # the regions that a launch may touch

    def is_capturing(self, stream):
        return False

    def compile(self, kernels):
        assert set(kernels) <= set(KERNELS)

    def launch(self, plan, params, stream):
        assert plan.shared_bytes <= self.limits.shared_bytes
        assert plan.cluster <= self.limits.max_cluster
        assert plan.kernel in KERNELS
        machine = library(HERE, "machine.cpp", ("-O2",))
        kernel = library(
            self.sources,
            plan.kernel.source,
            KERNEL_FLAGS + _sources.defines(plan.kernel),
        )
        allowed = self.allowed
        flat = (ctypes.c_int64 * (5 * len(allowed)))(
            *(field for region in allowed for field in region)
        )
        self.seed += 1
        sizes = len(allowed), plan.blocks, plan.threads, plan.cluster, plan.shared_bytes
        launch = Launch(
            ctypes.cast(kernel.kernel, ctypes.c_void_p), params, flat, *sizes, self.seed
        )
        machine.emulate(ctypes.byref(launch))
        self.bytes_read += launch.bytes_read
        if launch.error:
            raise KernelError(launch.error.decode())
