"""`deepselect bench`: checks each result, then times it."""

import argparse
import functools
import itertools
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from .. import _cuda, topk
from . import info, report, rivals, scores, timing
from .progress import progress


class _Workload(NamedTuple):
    dtype: str
    by_rank: bool  # sorted, with values and int64 indices; otherwise int32 indices alone
    lengths: tuple[int, ...]
    host_lengths: tuple[int, ...]


WORKLOADS = {
    "indexer": _Workload("bfloat16", False, (1 << 14, 1 << 17, 1 << 20), (1 << 12, 1 << 14)),
    "sampling": _Workload("float32", True, (129280,), (32000,)),
}
_BATCHES, _HOST_BATCHES = (1, 8, 64, 512), (1, 8)


class _Case(NamedTuple):
    workload: str
    rows: int
    k: int
    first_rows: Callable[[], np.ndarray]  # the batch repeats them


def _cases(arguments: argparse.Namespace, on_gpu: bool) -> list[_Case]:
    given, dtype = None, arguments.dtype
    if arguments.scores:
        for flag in ("batch", "length", "distribution"):
            if getattr(arguments, flag):
                raise ValueError(f"--scores sets the shape and the values; drop --{flag}")
        given = scores.read(arguments.scores, dtype)
        dtype = given.dtype.name
    names = list(WORKLOADS)
    if arguments.workload or dtype:
        names = [arguments.workload or ("sampling" if dtype == "float32" else "indexer")]

    cases = []
    for name in names:
        workload = WORKLOADS[name]
        batches = arguments.batch or (_BATCHES if on_gpu else _HOST_BATCHES)
        lengths = arguments.length or (workload.lengths if on_gpu else workload.host_lengths)
        shapes = itertools.product(batches, lengths) if given is None else [given.shape]
        for (rows, columns), k in itertools.product(shapes, arguments.k):
            if k > columns:
                raise ValueError(f"k is {k}, but a row has only {columns} scores; lower -k")
            made = functools.partial(
                scores.make,
                arguments.distribution or "normal",
                rows,
                columns,
                dtype or workload.dtype,
            )
            cases.append(_Case(name, rows, k, made if given is None else given.view))
    return cases


def _is_right(first_rows: np.ndarray, values: np.ndarray | None, indices: np.ndarray) -> bool:
    """Every row against a stable sort. With values, the order counts too."""
    k = indices.shape[1]
    for i, row in enumerate(first_rows):
        cost = -row.astype(np.float64)
        reaching = np.flatnonzero(cost <= np.partition(cost, k - 1)[k - 1])
        want = reaching[np.argsort(cost[reaching], kind="stable")][:k]
        copies = slice(i, None, len(first_rows))
        if values is None:
            right = (np.sort(indices[copies]) == np.sort(want)).all()
        else:
            right = (indices[copies] == want).all() and (values[copies] == row[want]).all()
        if not right:
            return False
    return True


def _measure(case: _Case, on_gpu: bool) -> dict[str, Any]:
    xp, by_rank = _cuda.require_cupy() if on_gpu else np, WORKLOADS[case.workload].by_rank
    first_rows = case.first_rows()
    x = xp.empty((case.rows, first_rows.shape[1]), first_rows.dtype)
    pattern = xp.asarray(first_rows)
    for at in range(0, case.rows, len(pattern)):
        x[at : at + len(pattern)] = pattern[: case.rows - at]

    indices = xp.empty((case.rows, case.k), "int64" if by_rank else "int32")
    values = xp.empty(indices.shape, x.dtype) if by_rank else None
    options = {"output_idx": indices, "output_val": values, "return_value": by_rank}
    inputs = timing.rotation(x) if on_gpu else [x]
    calls = [functools.partial(topk, each, case.k, by_rank, **options) for each in inputs]
    calls[0]()
    fetch = xp.asnumpy if on_gpu else np.asarray
    right = _is_right(first_rows, fetch(values) if by_rank else None, fetch(indices))

    if on_gpu:
        ours = timing.graph_microseconds(calls)
        floor = timing.graph_microseconds(
            [functools.partial(timing.read_all, each) for each in inputs]
        )
    else:
        ours = timing.clock_microseconds(calls)
        floor = timing.clock_microseconds([x.view("uint8").max])
    return {
        "workload": case.workload,
        "dtype": x.dtype.name,
        "batch": case.rows,
        "length": x.shape[1],
        "k": case.k,
        "right": right,
        "microseconds": ours,
        "gigabytes_per_second": x.nbytes / ours / 1e3,
        "floor_microseconds": floor,
        "rival_microseconds": {
            name: time(inputs, case.k, by_rank) for name, time in rivals.installed().items()
        },
    }


def _check_destinations(arguments: argparse.Namespace) -> None:
    """Before the work, so that none is lost to a mistyped name."""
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
    reason = _cuda.why_no_gpu()
    cases = _cases(arguments, not reason)
    if reason:
        print(
            f"No GPU, so this times the host path, by default on small shapes. ({reason})",
            file=sys.stderr,
        )
    device = "host" if reason else _cuda.current_gpu().name
    results = []
    for case in progress(cases, len(cases), "timing"):
        results.append(_measure(case, not reason))
        if not reason:
            _cuda.require_cupy().get_default_memory_pool().free_all_blocks()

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
