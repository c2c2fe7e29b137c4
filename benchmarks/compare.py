"""Times the library beside its peers and the read floor, in one run, after checking each result.

    python -m benchmarks.compare [SUITE ...] [--json FILE]

A cell's ratio is the fastest peer's time over ours. See deepselect_cupy/_cli/timing.py for the
method, and bundle.py for the peers.
"""

import argparse
import functools
import importlib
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
from deepselect_cupy._bench import scores, timing
from deepselect_cupy._cli import info
from deepselect_cupy._runtime import driver as _cuda
from deepselect_cupy._topk import plan as _plan
from deepselect_cupy._topk import tuning as _planner

from . import adversary, bundle, operations
from .suites import OPERATION_SUITES, SOLO_SUITES, SUITES, Cell


def _scores(cell: Cell) -> Any:
    dtype = getattr(torch, cell.dtype)
    if cell.kind in ("normal", "ragged"):
        columns = cell.length + (cell.option == "unaligned")
        return torch.randn(cell.batch, columns, device="cuda", dtype=dtype)
    if cell.kind in scores.DISTRIBUTIONS:
        x = scores.make(cell.kind, cell.batch, cell.length, cell.dtype)
    else:
        plan = _planner.plan(_plan.Problem(*cell[:4]), _cuda.current_gpu().limits)
        x = scores.make(
            "ascending" if "ascending" in cell.kind else "normal", 2, cell.length, cell.dtype
        )
        x = adversary.mislead(x, plan, "high" if "high" in cell.kind else "low")
    rows = torch.from_numpy(x.view(f"i{x.itemsize}")).cuda().view(dtype)
    return rows[torch.arange(cell.batch, device="cuda") % len(rows)]


def _is_right(x: Any, indices: Any, end: Any, by_rank: bool) -> bool:
    """Some 16 rows, against a stable sort."""
    rows = slice(None, None, max(1, len(x) // 16))
    x = x[rows].float() + 0.0
    if end is not None:
        x[torch.arange(x.shape[1], device="cuda") >= end[rows, None]] = -torch.inf
    want = x.sort(descending=True, stable=True).indices[:, : indices.shape[1]]
    got = indices[rows].long()
    return bool(
        torch.equal(got, want) if by_rank else torch.equal(got.sort().values, want.sort().values)
    )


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
    }
    return {"return_value": False, "indices_type": torch.int32} | options.get(cell.option, {})


def _peer_times(cell: Cell, inputs: list[Any], end: Any) -> dict[str, float]:
    times: dict[str, float] = {}
    by_rank = cell.option == "sorted"
    for name, make in importlib.import_module("benchmarks.peers").SELECTORS.items():
        if select := make(inputs[0], cell.k, by_rank, by_rank, end):
            span = timing.torch_graph_microseconds(
                [functools.partial(select, x) for x in inputs], 5
            )
            peer = name.partition(".")[0]
            times[peer] = min(times.get(peer, np.inf), span)
    return times


def _measure(cell: Cell, with_peers: bool) -> dict[str, Any]:
    x, end = _scores(cell), None
    if cell.kind == "ragged":  # log-uniform lengths
        end = cell.k * (cell.length / cell.k) ** torch.rand(cell.batch, device="cuda")
        end = end.int().clamp(cell.k, cell.length)
    copies = timing.rotation(cupy.from_dlpack(x.view(torch.uint8)))
    inputs = [torch.from_dlpack(copy).view(x.dtype)[:, : cell.length] for copy in copies]
    options = _options(cell)
    calls = [functools.partial(ds.topk, each, cell.k, end=end, **options) for each in inputs]
    reads = [functools.partial(timing.read_all, copy) for copy in copies]
    return cell._asdict() | {
        "right": _is_right(inputs[0], calls[0]().indices, end, cell.option == "sorted"),
        "ours": timing.torch_graph_microseconds(calls),
        "floor": timing.graph_microseconds(reads) if end is None else None,
        "peers": _peer_times(cell, inputs, end) if with_peers else {},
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
    """CPU time to enqueue one eager call, outputs allocated."""
    cell = Cell("bfloat16", 6, 1024, 512)
    x, results = _scores(cell), []
    for name, array in (("torch", x), ("cupy", cupy.from_dlpack(x))):
        call = functools.partial(ds.topk, array, cell.k)
        theirs = functools.partial(torch.topk, x, cell.k, sorted=False)
        results.append(
            cell._replace(option=f"{name} array")._asdict()
            | {
                "right": _is_right(x, torch.from_dlpack(call().indices), None, False),
                "ours": _enqueue_microseconds(call),
                "floor": None,
                "peers": {"torch": _enqueue_microseconds(theirs)},
            }
        )
    return results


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
        torch.cuda.empty_cache()
        cupy.get_default_memory_pool().free_all_blocks()
        time.sleep(freed / 2e10)  # right after gigabytes are freed, a cell runs a fifth slower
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


def main() -> int:
    names = [*SUITES, *OPERATION_SUITES, "host", *SOLO_SUITES]
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawTextHelpFormatter
    )
    parser.add_argument("suites", nargs="*", metavar="SUITE", help=f"default: {' '.join(names)}")
    parser.add_argument("--json", type=Path, help="write every figure here, for report.py")
    arguments = parser.parse_args()
    if unknown := set(arguments.suites) - set(names):
        parser.error(f"no such suite: {', '.join(unknown)}")
    if not bundle.ARCHIVE.exists() and set(arguments.suites or names) - {
        "host",
        "general",
        *SOLO_SUITES,
    }:
        parser.error(f"{bundle.ARCHIVE} is missing: run python -m benchmarks.bundle")
    suites: dict[str, list[dict[str, Any]]] = {}
    for suite in arguments.suites or names:
        suites[suite] = _run(suite)
        _show(suite, suites[suite])
        if arguments.json:
            head = {
                "gpu": torch.cuda.get_device_name(),
                "versions": info.versions() | bundle.WHEELS,
            }
            arguments.json.write_text(json.dumps(head | {"suites": suites}))
    return 0 if all(r["right"] for results in suites.values() for r in results) else 1


if __name__ == "__main__":
    raise SystemExit(main())
