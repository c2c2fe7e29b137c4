"""`deepselect bench`: checks each result, then times it."""

import argparse
import functools
import itertools
import json
import sys
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .._bench import decode_step, report, scores, timing, training, workloads
from .._bench.workloads import Job, Shape
from .._core.checks import FLOATS
from .._runtime import cuda, driver
from . import info
from .progress import progress

_FLOAT8 = "float8_e4m3fn"


class _Workload(NamedTuple):
    dtypes: tuple[str, ...]  # the first is the default
    k: int
    shapes: tuple[tuple[int, ...], tuple[int, ...]]  # batches and lengths
    host_shapes: tuple[tuple[int, ...], tuple[int, ...]]
    make: Callable[[Any, Shape], Job] | None = None  # None for `topk` of scores that are given


_BATCHES = (1, 8, 64, 512)
WORKLOADS = {
    "indexer": _Workload(
        FLOATS, 512, (_BATCHES, (1 << 14, 1 << 17, 1 << 20)), ((1, 8), (1 << 12, 1 << 14))
    ),
    "sampling": _Workload(FLOATS[::-1], 512, (_BATCHES, (129280,)), ((1, 8), (32000,))),
    "prefill": _Workload(
        (_FLOAT8, "bfloat16"),
        2048,
        ((4096,), (1 << 15, 1 << 17, 1 << 20)),
        ((8,), (1 << 12,)),
        workloads.prefill,
    ),
    "decode": _Workload(
        (_FLOAT8,), 2048, ((1, 16), (1 << 17,)), ((2,), (1 << 12,)), workloads.decode
    ),
    "training": _Workload(
        ("bfloat16", "float16"),
        2048,
        ((8192,), (1 << 13, 1 << 17)),
        ((4,), (1 << 12,)),
        training.job,
    ),
    "knn": _Workload(
        ("float16", "bfloat16", "float32"),
        10,
        ((1, 64, 1024), (1 << 20,)),
        ((8,), (1 << 14,)),
        workloads.search,
    ),
    "sampler": _Workload(
        FLOATS[::-1], 50, ((1, 64, 256), (129280,)), ((8,), (32000,)), workloads.sampler
    ),
    "step": _Workload(
        ("bfloat16",), 2048, ((1, 16, 64), (1 << 15,)), ((2,), (1 << 12,)), decode_step.job
    ),
}


class _Case(NamedTuple):
    workload: str
    shape: Shape
    given: np.ndarray | None  # the user's own scores


def _names(arguments: argparse.Namespace, dtype: str | None) -> list[str]:
    if arguments.workload:
        return list(WORKLOADS if "all" in arguments.workload else dict.fromkeys(arguments.workload))
    return ["sampling" if dtype == "float32" else "indexer"] if dtype else ["indexer", "sampling"]


def _cases(arguments: argparse.Namespace, on_gpu: bool) -> Iterator[_Case]:
    given, dtype = None, arguments.dtype
    if arguments.scores:
        for flag in ("batch", "length", "distribution"):
            if getattr(arguments, flag):
                raise ValueError(f"--scores sets the shape and the values; drop --{flag}")
        given = scores.read(arguments.scores, dtype)
        dtype = given.dtype.name

    for name in _names(arguments, dtype):
        workload = WORKLOADS[name]
        for flag in ("scores", "distribution"):
            if workload.make and getattr(arguments, flag):
                raise ValueError(f"the {name} workload makes its own inputs; drop --{flag}")
        if dtype not in (None, *workload.dtypes):
            raise ValueError(f"the {name} workload does not take {dtype}; drop --dtype")
        batches, lengths = workload.shapes if on_gpu else workload.host_shapes
        made = itertools.product(arguments.batch or batches, arguments.length or lengths)
        shapes = made if given is None else [given.shape]
        for (rows, columns), k in itertools.product(shapes, arguments.k or [workload.k]):
            if k > columns:
                raise ValueError(f"k is {k}, but a row has only {columns} scores; lower -k")
            sizes = rows, columns, k, arguments.heads, arguments.dimension
            yield _Case(name, Shape(dtype or workload.dtypes[0], *sizes), given)


def _job(case: _Case, xp: Any, distribution: str) -> Job:
    name, shape, first_rows = case
    if make := WORKLOADS[name].make:
        return make(xp, shape)
    if first_rows is None:
        first_rows = scores.make(distribution, shape.rows, shape.length, shape.dtype)
    return workloads.selection(xp, shape, first_rows, by_rank=name == "sampling")


def _measure(case: _Case, on_gpu: bool, distribution: str) -> dict[str, Any]:
    job, shape = _job(case, cuda.require_cupy() if on_gpu else np, distribution), case.shape
    peak = timing.peak_bytes(job.calls[0], on_gpu)
    right, ours = job.is_right(), timing.microseconds(job.calls, on_gpu, job.write)
    reads = [
        functools.partial(timing.read_all, x) if on_gpu else x.view("uint8").max for x in job.inputs
    ]
    others = job.others()
    return {
        "workload": case.workload,
        "dtype": shape.dtype,
        "batch": shape.rows,
        "length": shape.length,
        "k": shape.k,
        "right": right,
        "microseconds": ours,
        "gigabytes_per_second": job.inputs[0].nbytes / ours / 1e3,
        "floor_microseconds": timing.microseconds(reads, on_gpu, job.write),
        "peak_bytes": peak,
        "rival_microseconds": {name: t and t.theirs for name, t in others.items()},
        "clock_microseconds": {name: t.ours for name, t in others.items() if t and t.ours},
    }


def _check_destinations(arguments: argparse.Namespace) -> None:
    """Checks the output paths before the work, so that none is lost to a mistyped name."""
    taken = {arguments.scores.resolve(): "--scores"} if arguments.scores else {}
    for flag, name in (("--json", arguments.json), ("--plot", arguments.plot)):
        if name in (None, "-"):
            continue
        path = Path(name).resolve()
        if path.is_dir() or not path.parent.is_dir():
            raise ValueError(f"{flag} {name} must be a file in a folder that exists")
        if taken.setdefault(path, flag) != flag:
            raise ValueError(f"{flag} {name} would overwrite the file of {taken[path]}")
    if arguments.plot:
        report.check_plot(arguments.plot)


def run(arguments: argparse.Namespace) -> int:
    _check_destinations(arguments)
    reason = cuda.why_no_gpu()
    cases = list(_cases(arguments, not reason))
    if reason:
        print(
            f"No GPU, so this times the host path, by default on small shapes. ({reason})",
            file=sys.stderr,
        )
    device = "host" if reason else driver.current_gpu().name
    results = []
    for case in progress(cases, len(cases), "timing"):
        results.append(_measure(case, not reason, arguments.distribution or "normal"))
        if not reason:
            cuda.require_cupy().get_default_memory_pool().free_all_blocks()

    source = str(arguments.scores or arguments.distribution or "normal")
    figures = json.dumps(
        {"device": device, "scores": source, "versions": info.versions(), "results": results},
        indent=1,
    )
    print(
        figures if arguments.json == "-" else f"{device}, scores: {source}\n{report.table(results)}"
    )
    if arguments.json not in (None, "-"):
        Path(arguments.json).write_text(figures + "\n")
    if arguments.plot:
        report.plot(results, device, arguments.plot)
    return 0 if all(result["right"] for result in results) else 1
