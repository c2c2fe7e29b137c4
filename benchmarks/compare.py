"""Times the library beside its peers and the read floor, in one run, after checking each result.

    python -m benchmarks.compare [SUITE ...] [--json FILE]

A cell's ratio is the fastest peer's time over ours. See deepselect_cupy/_bench/timing.py for the
method, and bundle.py for the peers.
"""

import argparse
import functools
import importlib
import itertools
import json
import statistics
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import cupy
import numpy as np
import torch

import deepselect_cupy as ds
from deepselect_cupy._bench import scores, timing, workloads
from deepselect_cupy._cli import info
from deepselect_cupy._runtime import driver
from deepselect_cupy._topk import planner

from . import adversary, bundle, operations
from .report import FIGURES
from .suites import OPERATION_SUITES, SCALES, SOLO_SUITES, SUITES, Cell

_MOST_RESERVED = 24 << 30
_KEPT, _BLOCK = 64, 8


def _scores(cell: Cell) -> Any:
    dtype = getattr(torch, cell.dtype)
    if cell.kind in ("normal", "one full"):
        columns = cell.length + (cell.option == "unaligned")
        return torch.randn(cell.batch, columns, device="cuda", dtype=dtype)
    if cell.kind in SCALES:
        return _scores(cell._replace(kind="normal")) * SCALES[cell.kind]
    if cell.kind in scores.DISTRIBUTIONS:
        x = scores.make(cell.kind, cell.batch, cell.length, cell.dtype)
    else:
        plan = planner.plan(driver.current_gpu().limits, *cell[:4])
        x = scores.make(
            "ascending" if "ascending" in cell.kind else "normal", 2, cell.length, cell.dtype
        )
        x = adversary.mislead(x, plan, "high" if "high" in cell.kind else "low")
    rows = torch.from_numpy(x.view(f"i{x.itemsize}")).cuda().view(dtype)
    return rows[torch.arange(cell.batch, device="cuda") % len(rows)]


def _lengths(cell: Cell) -> Any:
    end = workloads.ragged_lengths(cell.batch, cell.live)
    if cell.kind == "one full":
        end[cell.batch // 2] = cell.length
    return torch.from_numpy(end).cuda()


def _is_right(x: Any, indices: Any, end: Any, option: str) -> bool:
    """Some 16 rows, against a stable sort."""
    for row in range(0, len(x), max(1, len(x) // 16)):
        own = x[row, : None if end is None else end[row]].float() + 0.0
        if option == "keep":
            own[:_KEPT] = own[-_KEPT:] = np.inf
        elif option == "block_size":
            own = own.view(-1, _BLOCK).amax(1)
        want = own.sort(descending=True, stable=True).indices[: indices.shape[1]]
        got = indices[row, : len(want)].long()
        if option != "sorted":
            got, want = got.sort().values, want.sort().values
        if not got.equal(want):
            return False
    return True


def _options(cell: Cell) -> dict[str, Any]:
    integers = {"dtype": torch.int32, "device": "cuda"}
    pages = torch.arange(cell.length // 64, **integers).repeat(
        cell.batch if cell.option == "page_table" else 0, 1
    )
    options: dict[str, dict[str, Any]] = {
        "sorted": {"sorted": True, "return_value": True, "indices_type": torch.int64},
        "sorted_index": {"sorted_index": True},
        "page_table": {"page_table": pages, "page_size": 64},
        "begin": {"begin": torch.zeros(cell.batch, **integers)},
        "values": {"return_value": True},
        "output_raw_idx": {"output_raw_idx": torch.empty(cell.batch, cell.k, **integers)},
        "skip": {"nan_rank": "skip"},
        "keep": {"keep_first": _KEPT, "keep_last": _KEPT},
        "block_size": {"block_size": _BLOCK},
    }
    return {"return_value": False, "indices_type": torch.int32} | options.get(cell.option, {})


def _measure(cell: Cell, with_peers: bool) -> dict[str, Any]:
    whole, end = _scores(cell), _lengths(cell) if cell.live else None
    x, raw = whole[:, : cell.length], cupy.from_dlpack(whole.view(torch.uint8))
    live = None if end is None else cupy.from_dlpack(end) * x.element_size()
    write = timing.writer(raw, live)
    steps = timing.steps_for(raw.nbytes if live is None else int(live.sum()))

    def timed(function: Callable[..., object], *arguments: Any) -> float:
        return timing.step_microseconds(
            [functools.partial(function, *arguments)] * steps, write, torch=True
        )

    ours = functools.partial(ds.topk, x, cell.k, end=end, **_options(cell))
    by_rank, times = cell.option == "sorted", dict[str, float]()
    peers = importlib.import_module("benchmarks.peers").SELECTORS if with_peers else {}
    for name, make in peers.items():
        if select := make(x, cell.k, by_rank, by_rank, end):
            peer = name.partition(".")[0]
            times[peer] = min(times.get(peer, np.inf), timed(select, x))
    return cell._asdict() | {
        "right": _is_right(x, ours().indices, end, cell.option),
        "ours": timed(ours),
        "floor": timed(timing.read_all, raw) if end is None else None,
        "peers": times,
    }


def _enqueue_microseconds(call: Callable[[], object]) -> float:
    spans = []
    for _ in range(15):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(200):
            call()
        spans.append((time.perf_counter() - start) / 200 * 1e6)
    return min(spans)


def _host() -> list[dict[str, Any]]:
    """CPU time to enqueue one eager call, outputs allocated, beside `torch.topk`'s."""
    cell = Cell("bfloat16", 6, 32768, 512)
    x, shorter = _scores(cell), itertools.count(cell.length, -1).__next__
    on_cupy, replacement = cupy.from_dlpack(x), importlib.import_module("deepselect_cupy.torch")
    calls: dict[str, Callable[[], Any]] = {
        "torch array": lambda: ds.topk(x, cell.k),
        "cupy array": lambda: ds.topk(on_cupy, cell.k),
        "replacement": lambda: replacement.topk(x, cell.k, sorted=False),
        "new length": lambda: ds.topk(x[:, : shorter()], cell.k),
    }
    narrow = x[:, :1024].contiguous()  # one launch of torch's, so that the GPU keeps up
    theirs = _enqueue_microseconds(functools.partial(torch.topk, narrow, cell.k, sorted=False))
    return [
        cell._replace(option=name)._asdict()
        | {
            "right": _is_right(x, torch.from_dlpack(call().indices), None, ""),
            "ours": _enqueue_microseconds(call),
            "floor": None,
            "peers": {"torch": theirs},
        }
        for name, call in calls.items()
    ]


def _run(suite: str) -> list[dict[str, Any]]:
    if suite == "host":
        return _host()
    torch.manual_seed(0)
    results = []
    for cell in (SUITES | OPERATION_SUITES | SOLO_SUITES)[suite]:
        selects = suite not in OPERATION_SUITES
        results.append(
            _measure(cell, suite in SUITES) if selects else operations.measure(suite, cell)
        )
        freed = torch.cuda.memory_reserved()
        cupy.get_default_memory_pool().free_all_blocks()
        if freed > _MOST_RESERVED:
            torch.cuda.empty_cache()
            time.sleep(0.5)  # right after gigabytes are freed, a cell runs a fifth slower
    return results


def _show(suite: str, results: list[dict[str, Any]]) -> None:
    ratios = []
    for r in results:
        line = " ".join(str(r[field]) for field in Cell._fields).ljust(52)
        line += f"{r['ours']:8.1f} us, floor {r['floor'] or np.nan:7.1f}"
        if r["peers"]:
            peer = min(r["peers"], key=r["peers"].get)
            ratios.append(r["peers"][peer] / r["ours"])
            line += f", {ratios[-1]:.2f}x {peer}"
        print(line if r["right"] else f"{line}  WRONG")
    if ratios:
        mean = statistics.geometric_mean(ratios)
        print(f"{suite}: geometric mean {mean:.2f}, worst {min(ratios):.2f}\n")


def _save(path: Path, suite: str, results: list[dict[str, Any]]) -> None:
    """A line for each cell. The file's other suites stay."""
    figures = json.loads(path.read_text()) if path.exists() else {"cells": []}
    cells = [r for r in figures["cells"] if r["suite"] != suite]
    cells += ({"suite": suite} | r for r in results)
    rounded = json.loads(json.dumps(cells), parse_float=lambda text: round(float(text), 2))
    head = {"gpu": torch.cuda.get_device_name(), "versions": info.versions() | bundle.WHEELS}
    lines = ",\n".join(map(json.dumps, rounded))
    path.write_text(f'{json.dumps(head)[:-1]}, "cells": [\n{lines}\n]}}\n')


def main() -> int:
    names = [*SUITES, *OPERATION_SUITES, "host", *SOLO_SUITES]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"default: {' '.join(names)}")
    parser.add_argument(
        "--json", type=Path, default=FIGURES, help="whose figures to update; default: the docs'"
    )
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(names):
        parser.error(f"no such suite: {', '.join(unknown)}")
    if not bundle.ARCHIVE.exists() and set(arguments.suites or names) - {
        "host",
        "general",
        *SOLO_SUITES,
    }:
        parser.error(f"{bundle.ARCHIVE} is missing: run python -m benchmarks.bundle")
    right = True
    for suite in arguments.suites or names:
        results = _run(suite)
        _show(suite, results)
        _save(arguments.json, suite, results)
        right &= all(r["right"] for r in results)
    return 0 if right else 1


if __name__ == "__main__":
    raise SystemExit(main())
