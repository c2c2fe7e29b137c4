"""Runs the unchanged kernels on the CPU, behind the real planner and the real params struct."""

import ctypes
import functools
import hashlib
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

from deepselect_cupy import _gpu_scores, _kernels, _params
from deepselect_cupy._plan import Plan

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
def library(source, flags):
    """Compiled once for each state of the sources, and shared between test processes."""
    texts = [
        path.read_bytes()
        for folder in (HERE, source.parent)
        for path in sorted(folder.glob("*.[ch]*"))
    ]
    built = (
        BUILD / f"{hashlib.sha256(repr((source.name, flags, texts)).encode()).hexdigest()[:20]}.so"
    )
    if not built.exists():
        BUILD.mkdir(parents=True, exist_ok=True)
        part = built.with_suffix(f".{os.getpid()}")
        includes = (f"-I{HERE}", f"-I{source.parent}")
        subprocess.run(
            [COMPILER, *FLAGS, *flags, *includes, "-xc++", source, "-o", part], check=True
        )
        part.rename(built)
    return ctypes.CDLL(
        str(built), ctypes.RTLD_GLOBAL if source.parent == HERE else ctypes.RTLD_LOCAL
    )


def selection_regions(params):
    fields = _params.ADDRESSES.unpack_from(params) + _params._REST.unpack_from(
        params, _params.ADDRESSES.size
    )
    *operands, (table, table_stride, _) = zip(fields[0:8], fields[8:16], fields[16:24], strict=True)
    (tables, width, step), (rows, columns, k) = fields[24:27], fields[32:35]
    widths = (columns, k, k, 1, 1, 1, 1)
    found = [
        (at, rows, stride, n * size, i in (1, 2))
        for i, ((at, stride, size), n) in enumerate(zip(operands, widths, strict=True))
    ]
    found += [(table + t * table_stride, width, step, 4, False) for t in range(tables)]
    return found


def scoring_regions(params):
    """A region for each run along the longest axis of each operand, its last axis if contiguous."""
    _, *fields, sequences, queries, heads, dimensions, columns, pages, _, _ = (
        _gpu_scores.PARAMS.unpack(params)
    )
    rows, keys = (sequences, queries), 64 if fields[30] else columns
    shapes = [(*rows, columns), (*rows, heads, dimensions), (*rows, heads), rows, rows]
    shapes += [(sequences, columns // 64), (pages, keys, dimensions), (pages, keys)]
    found = []
    for i, shape in enumerate(shapes):
        at, size, *strides = fields[6 * i : 6 * i + 6]
        axes = list(zip(shape, strides, strict=False))
        if axes[-1][1] == size:
            size *= axes.pop()[0]
        *outer, (count, step) = sorted(axes)
        for index in itertools.product(*(range(n) for n, _ in outer)):
            start = at + sum(j * stride for j, (_, stride) in zip(index, outer, strict=True))
            found.append((at and start, count, step, size, i == 0))
    return found


def regions(plan, params):
    """The bytes that a launch may touch, as `Region`s of machine.cpp."""
    found = (selection_regions if isinstance(plan, Plan) else scoring_regions)(params)
    return [
        (at + min(0, (n - 1) * stride), n, abs(stride), size, writable)
        for at, n, stride, size, writable in found
        if at and n
    ]


class Device:
    """Takes the place of a GPU with the given limits."""

    def __init__(self, limits, sources=_kernels.SOURCES):
        self.limits, self.sources = limits, sources
        self.seed = (
            0  # of the thread order and the noise in shared memory; each launch takes the next
        )
        self.bytes_read = 0

    def launch(self, plan, params, stream):
        assert plan.shared_bytes <= self.limits.shared_bytes
        assert plan.cluster <= self.limits.max_cluster
        machine = library(HERE / "machine.cpp", ("-O2",))
        kernel = library(
            self.sources / f"{plan.kernel.family}.cu", KERNEL_FLAGS + _kernels.defines(plan.kernel)
        )
        allowed = regions(plan, params)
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
